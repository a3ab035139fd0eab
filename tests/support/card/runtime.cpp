// Stands in for CUDA's runtime and driver. A card's memory is host memory with a capacity, and
// launching a real kernel is an error: kernels.cpp does the work at once. streams.h keeps the order
// that a real card would have guaranteed.
#include <driver_types.h>
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "streams.h"

namespace {

constexpr int kMostCards = 8, kHost = -1;
struct Region { size_t size; int card; };
struct Event { double ms = 0; Streams::Clock clock; };
struct Machine {
  std::mutex lock;
  std::map<char*, Region> regions;
  Streams streams;
  int64_t used[kMostCards] = {}, most[kMostCards] = {}, taken[kMostCards] = {}, total[kMostCards];
  int64_t taken_by_driver[kMostCards] = {};
  Machine() {
    std::fill_n(total, kMostCards, int64_t{15} << 30);
    // Each kernel makes its result on the host first. Fresh pages for that would double its time.
    mallopt(M_MMAP_THRESHOLD, 32 << 20), mallopt(M_TRIM_THRESHOLD, 256 << 20);
  }
};
Machine& machine() { static auto* one = new Machine; return *one; }  // outlives every tensor

thread_local int current = 0;
thread_local cudaError_t last = cudaSuccess;
std::atomic<int64_t> syncs{0}, mallocs{0}, queries{0}, limit{INT64_MAX};
std::atomic<int64_t> pinned{0}, registered{0}, pinned_limit{INT64_MAX}, early_releases{0};
std::atomic<bool> has_context[kMostCards], capturing{false}, busy{false};

int setting(const char* name, int otherwise) { auto* text = getenv(name); return text ? atoi(text) : otherwise; }
std::atomic<bool> started{false};

// A card's number, from itself or from the start of its UUID. -1 if it is neither.
int number_of(const std::string& name) {
  unsigned number;
  if (sscanf(name.c_str(), "GPU-%2x", &number) == 1) return static_cast<int>(number) - 0xa0;
  return sscanf(name.c_str(), "%u", &number) == 1 ? number : -1;
}

// As CUDA does, reads CUDA_VISIBLE_DEVICES once, when anyone first asks, and up to its first mistake.
const std::vector<int>& visible() {
  static const auto chosen = [] {
    started = true;
    const int installed = setting("CARD_COUNT", 1);
    const char* text = getenv("CUDA_VISIBLE_DEVICES");
    std::vector<int> found;
    std::istringstream list(text ? text : "0,1,2,3,4,5,6,7");
    for (std::string name; std::getline(list, name, ',');) {
      const int number = number_of(name);
      if (number < 0 || number >= installed) break;
      found.push_back(number);
    }
    return found;
  }();
  return chosen;
}
int cards() { return visible().size(); }
int64_t room(int card) {
  auto& m = machine();
  return std::max<int64_t>(0, m.total[card] - m.taken[card] - m.taken_by_driver[card] - m.used[card]);
}
cudaError_t fail(cudaError_t error) { return last = error; }
cudaError_t ok() { return cudaSuccess; }
cudaError_t waited() { ++syncs; return capturing ? fail(cudaErrorStreamCaptureUnsupported) : ok(); }
Streams& streams() { return machine().streams; }
Streams::Id named(void* stream) { return {current, stream}; }
template <class T> cudaError_t give(T* place, T value) { if (place) *place = value; return ok(); }
double now_ms() { return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

bool may_pin(size_t size) { return static_cast<int64_t>(size) <= pinned_limit - pinned; }

cudaError_t map(void** data, size_t size, int card) {
  std::lock_guard guard(machine().lock);
  if (card == kHost && !may_pin(size)) return fail(cudaErrorMemoryAllocation);
  if (card != kHost && static_cast<int64_t>(size) > room(card)) return fail(cudaErrorMemoryAllocation);
  *data = size ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : nullptr;
  if (*data == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (size) machine().regions[static_cast<char*>(*data)] = {size, card};
  if (card == kHost) return pinned += size, ok();
  machine().most[card] = std::max(machine().most[card], machine().used[card] += size);
  has_context[card] = true, ++mallocs;
  return ok();
}

cudaError_t unmap(void* data) {
  std::lock_guard guard(machine().lock);
  auto found = machine().regions.find(static_cast<char*>(data));
  if (found == machine().regions.end()) return data ? fail(cudaErrorInvalidValue) : ok();
  auto [size, card] = found->second;
  machine().regions.erase(found);
  munmap(data, size);
  if (card == kHost) pinned -= size; else machine().used[card] -= size;
  streams().wait_for_card(card == kHost ? current : card);
  return waited();
}

}  // namespace

extern "C" {

void card_set_total(int card, int64_t bytes) { machine().total[card] = bytes; }
void card_set_taken(int card, int64_t bytes) { machine().taken[card] = bytes; }
void card_set_limit(int64_t bytes) { limit = bytes; }  // reported here, enforced in kernels.cpp
void card_set_capturing(bool now) { capturing = now; }
int64_t card_limit() { return limit; }
void card_set_busy(bool now) { busy = now; }
void card_set_pinned_limit(int64_t bytes) { pinned_limit = bytes; }
void card_note_sync(int card, void* stream) { ++syncs, streams().wait_for_stream({card, stream}); }
bool card_stream_may_use(int card, void* stream, const void* data, bool writes) {
  return streams().use({card, stream}, data, writes);
}
bool card_driver_takes(int card, int64_t bytes) {  // memory that torch's allocator does not see
  std::lock_guard guard(machine().lock);
  if (bytes > room(card)) return false;
  machine().taken_by_driver[card] += bytes;
  return true;
}
void card_driver_lets_go() { std::fill_n(machine().taken_by_driver, kMostCards, 0); }
int64_t card_pinned() { return pinned; }
int64_t card_registered() { return registered; }
int64_t card_early_releases() { return early_releases; }
int64_t card_syncs() { return syncs; }
int64_t card_mallocs() { return mallocs; }
int64_t card_queries() { return queries; }
int64_t card_contexts() { return std::count(has_context, has_context + kMostCards, true); }

cudaError_t cudaGetLastError() { auto error = last; last = cudaSuccess; return error; }
cudaError_t cudaPeekAtLastError() { return last; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the simulated card cannot do this";
}
const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorNotSupported";
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, 13000); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, cards()); }
cudaError_t cudaGetDevice(int* card) { return give(card, current); }
cudaError_t cudaSetDevice(int card) {
  if (card < 0 || card >= cards()) return fail(cudaErrorInvalidDevice);
  has_context[current = card] = true;
  return ok();
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int card) {
  *p = {};
  strcpy(p->name, "Simulated card");
  memset(p->uuid.bytes, 0xa0 + visible()[card], sizeof p->uuid.bytes);
  p->major = setting("CARD_SM", 86) / 10, p->minor = setting("CARD_SM", 86) % 10;
  p->totalGlobalMem = machine().total[card];
  p->multiProcessorCount = 40, p->warpSize = 32, p->maxThreadsPerBlock = p->maxThreadsPerMultiProcessor = 1024;
  p->sharedMemPerBlock = p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 1 << 16;
  return ok();
}
cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return give(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }

cudaError_t cudaMalloc(void** data, size_t size) { return map(data, size, current); }
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) { return map(data, size, kHost); }
cudaError_t cudaFree(void* data) { return unmap(data); }
cudaError_t cudaFreeHost(void* data) { return unmap(data); }
cudaError_t cudaHostRegister(void* data, size_t size, unsigned) {
  std::lock_guard guard(machine().lock);
  if (machine().regions.count(static_cast<char*>(data))) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (!may_pin(size)) return fail(cudaErrorMemoryAllocation);
  machine().regions[static_cast<char*>(data)] = {size, kHost};
  pinned += size, registered += size;
  return ok();
}
cudaError_t cudaHostUnregister(void* data) {
  std::lock_guard guard(machine().lock);
  auto found = machine().regions.find(static_cast<char*>(data));
  if (found == machine().regions.end()) return fail(cudaErrorHostMemoryNotRegistered);
  early_releases += streams().is_in_use(data);
  pinned -= found->second.size, registered -= found->second.size;
  machine().regions.erase(found);
  return ok();
}

// For `backend:cudaMallocAsync`: a pool for each card, named by its number, that caches nothing.
cudaError_t cudaMallocAsync(void** data, size_t size, void*) { return map(data, size, current); }
cudaError_t cudaFreeAsync(void* data, void*) { --syncs; return unmap(data); }
cudaError_t cudaDeviceGetDefaultMemPool(intptr_t* pool, int card) { return give<intptr_t>(pool, card); }
cudaError_t cudaMemPoolTrimTo(intptr_t, size_t) { return ok(); }
bool is_peak(int what) { return what == cudaMemPoolAttrReservedMemHigh || what == cudaMemPoolAttrUsedMemHigh; }
cudaError_t cudaMemPoolGetAttribute(intptr_t card, int what, int64_t* value) {
  return give(value, (is_peak(what) ? machine().most : machine().used)[card]);
}
cudaError_t cudaMemPoolSetAttribute(intptr_t card, int what, void*) {
  if (is_peak(what)) machine().most[card] = machine().used[card];
  return ok();
}
cudaError_t cudaDeviceGetGraphMemAttribute(int, int, int64_t* value) { return give<int64_t>(value, 0); }
cudaError_t cudaDeviceSetGraphMemAttribute(int, int, void*) { return ok(); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard guard(machine().lock);
  ++queries, has_context[current] = true;
  *free = std::clamp<int64_t>(limit - machine().used[current], 0, room(current));
  *total = std::min<int64_t>(limit, machine().total[current]);
  return ok();
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* data) {
  std::lock_guard guard(machine().lock);
  *found = {};
  auto after = machine().regions.upper_bound(static_cast<char*>(const_cast<void*>(data)));
  if (after == machine().regions.begin()) return ok();
  auto [start, region] = *--after;
  if (data >= start + region.size) return ok();
  found->type = region.card == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  found->device = std::max(region.card, 0);
  return ok();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, int, void*) { memmove(to, from, size); return ok(); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, int) { memmove(to, from, size); return waited(); }
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, void*) { memset(to, value, size); return ok(); }

cudaError_t cudaDeviceSynchronize() { streams().wait_for_card(current); return waited(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { give(least, 0); return give(most, -3); }
cudaError_t cudaStreamCreateWithPriority(void** stream, unsigned, int) { return give<void*>(stream, new int64_t); }
cudaError_t cudaStreamSynchronize(void* stream) { streams().wait_for_stream(named(stream)); return waited(); }
cudaError_t cudaStreamQuery(void* stream) { streams().wait_for_stream(named(stream)); return ok(); }
cudaError_t cudaStreamWaitEvent(void* stream, Event* event, unsigned) { streams().follow(named(stream), event->clock); return ok(); }
cudaError_t cudaStreamIsCapturing(void*, int* status) { return give<int>(status, capturing); }
cudaError_t cudaStreamGetCaptureInfo(void*, int* status, ...) { return give(status, 0); }
cudaError_t cudaThreadExchangeStreamCaptureMode(int*) { return ok(); }
cudaError_t cudaEventCreateWithFlags(Event** event, unsigned) { return give(event, new Event); }
cudaError_t cudaEventDestroy(Event* event) { delete event; return ok(); }
cudaError_t cudaEventRecord(Event* event, void* stream) { return give(event, {now_ms(), streams().now(named(stream))}); }
cudaError_t cudaEventRecordWithFlags(Event* event, void* stream, unsigned) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(Event* event) {
  if (busy && !streams().has_ended(event->clock)) return fail(cudaErrorNotReady);
  streams().wait_for(event->clock);
  return ok();
}
cudaError_t cudaEventSynchronize(Event* event) { streams().wait_for(event->clock); return waited(); }
cudaError_t cudaEventElapsedTime(float* ms, Event* start, Event* end) { return give<float>(ms, end->ms - start->ms); }

cudaError_t __cudaGetKernel(void** kernel, const void*) { return give<void*>(kernel, &last); }
cudaError_t __cudaLaunchKernel(...) { return fail(cudaErrorNotSupported); }
cudaError_t cudaLaunchKernel(...) { return fail(cudaErrorNotSupported); }
cudaError_t cudaLaunchKernelExC(...) { return fail(cudaErrorNotSupported); }
unsigned __cudaPushCallConfiguration(...) { return 0; }
cudaError_t __cudaPopCallConfiguration(...) { return ok(); }

// The driver's part, found under the name libcuda.so.1.
int cuInit(unsigned) { return cards() ? 0 : cudaErrorNoDevice; }
int cuDeviceGetCount(int* count) { return started ? give(count, cards()) : cudaErrorInitializationError; }
int cuCtxGetCurrent(void** context) { return give<void*>(context, has_context[current] ? has_context + current : nullptr); }
int cuDevicePrimaryCtxGetState(int card, unsigned* flags, int* active) { give(flags, 0u); return give<int>(active, has_context[card]); }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned, unsigned long long, int* status) {
  static int (*refuse)() = [] { return static_cast<int>(cudaErrorNotSupported); };
  *entry = !strcmp(name, "cuDevicePrimaryCtxGetState") ? reinterpret_cast<void*>(cuDevicePrimaryCtxGetState)
         : !strcmp(name, "cuCtxGetCurrent")            ? reinterpret_cast<void*>(cuCtxGetCurrent)
                                                       : reinterpret_cast<void*>(refuse);
  return give(status, 0);
}
}
