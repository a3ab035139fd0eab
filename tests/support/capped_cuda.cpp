// A limit to the byte on CUDA's caching allocator, whose own limit counts segments of 2 and 20 MiB.
// Past it, the allocation throws torch.OutOfMemoryError, also for a workspace of cuDNN.
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);

constexpr size_t kHead = 2, kMethods = 128;  // entries before a vtable's methods, and at most after
std::atomic<int64_t> capacity{INT64_MAX}, failures{0};
Allocate real_allocate;

c10::DataPtr allocate(c10::Allocator* self, size_t size) {
  const auto bytes = static_cast<int64_t>(size);
  if (bytes && capacity != INT64_MAX) {
    const auto held = caching::getDeviceStats(c10::cuda::current_device()).allocated_bytes[0].current;
    if (held + bytes > capacity) {
      ++failures;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", bytes,
                       " bytes. GPU 0 has a total capacity of ", capacity.load(), " bytes of which ",
                       std::max<int64_t>(0, capacity - held), " bytes is free.");
    }
  }
  return real_allocate(self, size);
}

}  // namespace

extern "C" {
// The allocator's class is private to torch, so the object gets a vtable with one entry replaced.
void capped_install() {
  static void* table[kHead + kMethods];
  auto*& methods = *reinterpret_cast<void***>(static_cast<c10::Allocator*>(caching::get()));
  std::copy_n(methods - kHead, kHead + kMethods, table);
  const auto member = &c10::Allocator::allocate;
  uintptr_t offset;  // in the vtable, plus 1
  std::memcpy(&offset, &member, sizeof offset);
  auto& entry = table[kHead + (offset - 1) / sizeof(void*)];
  real_allocate = reinterpret_cast<Allocate>(entry);
  entry = reinterpret_cast<void*>(&allocate);
  methods = table + kHead;
}
void capped_set_capacity(int64_t bytes) { capacity = bytes; }
int64_t capped_failures() { return failures; }
}
