// Replaces PyTorch's CUDA kernels by its CPU kernels, run on the card's own memory. Everything above
// the kernels is the real thing: dispatch, autocast, autograd's threads, the caching allocator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <atomic>
#include <ctime>
#include <map>
#include <set>
#include <thread>

extern "C" void card_note_sync(int card, void* stream);
extern "C" bool card_stream_may_use(int card, void* stream, const void* data, bool writes);
extern "C" bool card_driver_takes(int card, int64_t bytes);
extern "C" void card_driver_lets_go();
extern "C" int64_t card_limit();

namespace {

using at::Tensor;
using c10::IValue;

std::atomic<int64_t> launches{0}, kernel_ns{0}, refusals{0}, copied{0};
std::atomic<int64_t> requests{0}, doomed{-1};  // the request with the number `doomed` fails whatever its size
const c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

bool among(const std::string& name, std::initializer_list<const char*> starts) {
  return std::any_of(starts.begin(), starts.end(), [&](auto* start) { return name.starts_with(start); });
}

int64_t thread_ns() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// A limit to the byte, for jobs too small for the allocator's 2 and 20 MiB segments.
void check_limit(size_t bytes, std::optional<c10::Device> device) {
  const auto limit = card_limit();
  if (!bytes) return;
  const bool is_doomed = requests++ == doomed;
  if (limit == INT64_MAX && !is_doomed) return;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const int card = device && device->has_index() ? device->index() : c10::cuda::current_device();
  const auto held = c10::cuda::CUDACachingAllocator::getDeviceStats(card).allocated_bytes[0].current;
  if (held + static_cast<int64_t>(bytes) <= limit && !is_doomed) return;
  ++refusals;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", bytes, " bytes. GPU ", card,
                   " has a total capacity of ", limit, " bytes of which ", std::max<int64_t>(0, limit - held), " bytes is free.");
}

size_t item_size(std::optional<at::ScalarType> type) { return c10::elementSize(c10::dtype_or_default(type)); }

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<c10::Layout> layout,
             std::optional<c10::Device> device, std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  check_limit(c10::multiply_integers(size) * item_size(type), device);
  return at::detail::empty_cuda(size, type, layout, device, pin, format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                     std::optional<c10::Layout> layout, std::optional<c10::Device> device, std::optional<bool> pin) {
  check_limit(at::detail::computeStorageNbytes(size, stride, item_size(type)), device);
  return at::detail::empty_strided_cuda(size, stride, type, layout, device, pin);
}

Tensor seen_from_host(const Tensor& tensor) {
  c10::DataPtr data(const_cast<void*>(tensor.storage().data()), c10::Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kCpu, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj()), view._set_neg(tensor.is_neg());
  return view;
}

template <class Change> IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// A draw follows the card's generator (its seed and offset) and leaves the host's alone.
class Draw {
 public:
  explicit Draw(at::Generator source) : guard_(lock()), host_(at::detail::getDefaultCPUGenerator()), saved_(host_.get_state()) {
    auto [seed, offset] = source.get<at::CUDAGeneratorImpl>()->philox_engine_inputs(4);
    host_.set_current_seed((seed * 0x9E3779B97F4A7C15 + offset * 0xC2B2AE3D27D4EB4F) >> 16);
  }
  ~Draw() { host_.set_state(saved_); }

 private:
  static std::mutex& lock() { static std::mutex one; return one; }
  std::lock_guard<std::mutex> guard_;
  at::Generator host_;
  Tensor saved_;
};

// CUDA's dropout goes in rounds of four entries for each thread, and moves the generator on for each.
constexpr int64_t kDropoutRound = 40 * 1024 * 4;

// A real kernel allocates its results first, so when that fails it has neither drawn nor counted.
struct Rollback {
  std::vector<std::pair<Tensor, Tensor>> statistics;
  at::Generator generator;
  uint64_t offset = 0;
  int pending = std::uncaught_exceptions();
  ~Rollback() {
    if (std::uncaught_exceptions() == pending) return;
    for (auto& [tensor, before] : statistics) tensor.copy_(before);
    if (generator.defined()) generator.set_offset(offset);
  }
};

// CUDA loads each kernel at its first use, and each thread makes a cuBLAS handle of its own.
struct Driver {
  std::mutex lock;
  int64_t kernel_bytes = 0, handle_bytes = 0;
  std::set<std::string> loaded;
  std::set<std::thread::id> handles;

  void prepare(const std::string& name, int card) {
    std::lock_guard guard(lock);
    const auto thread = std::this_thread::get_id();
    if (handle_bytes && among(name, {"mm", "addmm", "bmm"}) && !handles.count(thread)) {
      TORCH_CHECK(card_driver_takes(card, handle_bytes), "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`");
      handles.insert(thread);
    }
    if (kernel_bytes && !loaded.count(name)) {
      TORCH_CHECK(card_driver_takes(card, kernel_bytes), "CUDA error: out of memory");
      loaded.insert(name);
    }
  }
} driver;

void use_on_stream(const Tensor& tensor, c10::Device card, bool writes, const std::string& name) {
  if (!tensor.numel()) return;
  const auto stream = c10::cuda::getCurrentCUDAStream(card.index());
  TORCH_CHECK(card_stream_may_use(stream.device_index(), stream.stream(), tensor.storage().data(), writes),
              "the simulated card found a missing wait: ", name, " uses memory that another stream may still be using");
}

bool is_pinned(const Tensor& tensor) {
  cudaPointerAttributes found;
  cudaPointerGetAttributes(&found, tensor.const_data_ptr());
  return found.type == cudaMemoryTypeHost;
}

// Returns whether the host waits for it. Only pinned memory can be written while the host goes on.
bool copy_with_host(const Tensor& to, const Tensor& from, bool non_blocking) {
  const auto& near = to.is_cuda() ? from : to;
  const auto card = (to.is_cuda() ? to : from).device();
  if (!non_blocking || !near.numel()) return !non_blocking;
  if (!is_pinned(near)) return from.is_cuda();
  use_on_stream(near, card, /*writes=*/from.is_cuda(), "copy_");
  const auto stream = c10::cuda::getCurrentCUDAStream(card.index()).unwrap();
  at::getHostAllocator(at::kCUDA)->record_event(near.data_ptr(), near.storage().data_ptr().get_context(), stream);
  return false;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto name = schema.name().substr(schema.name().find("::") + 2);
  const auto given = torch::jit::pop(*stack, schema.arguments().size());
  const bool is_copy = name == "copy_";
  const bool may_mix = is_copy || among(name, {"index", "_index_put", "_ctc_loss", "_foreach_addc", "_fused_"});
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::optional<c10::Device> card, stranger;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, Tensor>> written;
  std::vector<std::pair<Tensor, bool>> used;  // and whether it is written
  bool waits = among(name, {"nonzero", "masked_select", "_unique", "unique_", "equal", "bincount"}) ||
               (name == "repeat_interleave" && given.back().isNone());

  torch::jit::Stack host;
  for (size_t i = 0; i < given.size(); ++i) {
    const auto* alias = schema.arguments()[i].alias_info();
    if (given[i].isDevice()) {
      card = given[i].toDevice(), host.emplace_back(c10::Device(c10::kCPU));
    } else if (given[i].isGenerator()) {
      generator = given[i].toGenerator(), host.emplace_back();
    } else {
      host.push_back(map_tensors(given[i], [&](const Tensor& tensor) {
        waits |= given[i].isOptionalTensorList() && tensor.scalar_type() == at::kBool;
        if (!tensor.is_cuda() || (card && *card != tensor.device())) {
          if (tensor.is_cuda() || tensor.dim() || is_copy) stranger = tensor.device();
          if (!tensor.is_cuda()) return tensor;
        }
        card = card.value_or(tensor.device());
        auto view = seen_from_host(tensor);
        used.emplace_back(tensor, alias && alias->isWrite());
        if (alias && alias->isWrite()) written.emplace_back(tensor, view);
        return view;
      }));
    }
  }
  TORCH_CHECK(!stranger || may_mix, "Expected all tensors to be on the same device, but found at least two devices, ",
              *card, " and ", *stranger, "! (in ", name, ")");
  if (is_copy && stranger) copied += given[0].toTensor().nbytes();
  if (!(is_copy && stranger)) {  // a copy between devices needs no kernel
    driver.prepare(name, card->index());
    C10_CUDA_KERNEL_LAUNCH_CHECK();  // which raises what an earlier call of the runtime left unread
  }

  ++launches;
  const auto start = thread_ns();
  for (auto& [tensor, writes] : used) use_on_stream(tensor, tensor.device(), writes, name);
  if (is_copy && stranger && stranger->is_cpu()) waits = copy_with_host(given[0].toTensor(), given[1].toTensor(), given[2].toBool());
  if (waits) card_note_sync(card->index(), c10::cuda::getCurrentCUDAStream(card->index()).stream());
  Rollback rollback;
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_statistic = schema.arguments()[i].name().starts_with("running_") && name.find("batch_norm") != name.npos && host[i].isTensor();
    if (is_statistic && host[i].toTensor().defined()) rollback.statistics.emplace_back(host[i].toTensor(), host[i].toTensor().clone());
  }
  std::optional<Draw> draw;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    TORCH_CHECK(!generator || generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    rollback.generator = generator.value_or(at::cuda::detail::getDefaultCUDAGenerator(card->index()));
    rollback.offset = rollback.generator.get_offset();
    draw.emplace(rollback.generator);
  }
  // Only CUDA's softmax reads float16 and writes float32, and its backward the other way round.
  std::optional<at::ScalarType> narrowed;
  if ((name == "_softmax" || name == "_log_softmax") && host[2].toBool()) {
    host[0] = host[0].toTensor().to(at::kFloat), host[2] = false;
  } else if (name.ends_with("softmax_backward_data") && host[3].toScalarType() != host[0].toTensor().scalar_type()) {
    narrowed = host[3].toScalarType(), host[3] = host[0].toTensor().scalar_type();
  } else if (written.empty() && among(name, {"convolution", "_convolution", "mm", "addmm", "bmm"}) &&
             host[0].toTensor().element_size() == 2) {
    // Tensor cores add up in float32, and the CPU's 16-bit kernels are many times slower.
    narrowed = host[0].toTensor().scalar_type();
    for (auto& value : host) value = map_tensors(value, [](const Tensor& tensor) { return tensor.to(at::kFloat); });
  }
  if (name == "native_dropout" && host[0].toTensor().is_non_overlapping_and_dense() && host[0].toTensor().numel() > kDropoutRound) {
    const auto whole = host[0].toTensor();
    std::vector<Tensor> results, masks;
    for (const auto& part : whole.as_strided({whole.numel()}, {1}).split(kDropoutRound)) {  // in the order of the memory
      if (!masks.empty()) draw.emplace(rollback.generator);
      torch::jit::Stack round{part, host[1], host[2]};
      op.redispatchBoxed(kCpu, &round);
      results.push_back(round[0].toTensor()), masks.push_back(round[1].toTensor());
    }
    host = {at::cat(results).as_strided(whole.sizes(), whole.strides()), at::cat(masks).as_strided(whole.sizes(), whole.strides())};
  } else {
    op.redispatchBoxed(kCpu, &host);
  }
  if (narrowed) {
    for (auto& value : host) value = map_tensors(value, [&](const Tensor& tensor) { return tensor.to(*narrowed); });
  }
  draw.reset();

  for (auto& [tensor, view] : written) {
    if (view.sizes() != tensor.sizes() || view.const_data_ptr() != tensor.const_data_ptr()) {
      seen_from_host(tensor.resize_(view.sizes())).copy_(view);
    }
    if (name.starts_with("_foreach") && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  for (size_t i = 0; i < host.size(); ++i) {
    const auto* alias = schema.returns()[i].alias_info();
    auto same = [&](const c10::Argument& argument) { return argument.alias_info() && *argument.alias_info() == *alias; };
    if (alias) {
      stack->push_back(given[std::find_if(schema.arguments().begin(), schema.arguments().end(), same) - schema.arguments().begin()]);
      continue;
    }
    stack->push_back(map_tensors(host[i], [&](const Tensor& result) {
      const auto dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      auto made = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(*card));
      use_on_stream(made, made.device(), /*writes=*/true, name);
      seen_from_host(made).copy_(dense);
      return made;
    }));
  }
  kernel_ns += thread_ns() - start;
}

torch::Library& library(const std::string& space) {
  static std::map<std::string, torch::Library*> all;
  auto*& one = all[space];
  return *(one = one ? one : new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__));
}

}  // namespace

extern "C" {
void card_replace(const char* space, const char* name) {
  library(space).impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
void card_replace_allocation() { library("aten").impl("empty.memory_format", &empty).impl("empty_strided", &empty_strided); }
void card_set_work(int64_t count, int64_t ns) { launches = count, kernel_ns = ns; }
void card_set_driver_costs(int64_t kernel, int64_t handle) {
  std::lock_guard guard(driver.lock);
  driver.kernel_bytes = kernel, driver.handle_bytes = handle;
  driver.loaded.clear(), driver.handles.clear();
  card_driver_lets_go();
}
void card_fail_at(int64_t request) { doomed = request; }
int64_t card_requests() { return requests; }
bool card_rnn_is_due_a_seed(int card) {  // once after each time that the generator's state was set
  auto generator = at::cuda::detail::getDefaultCUDAGenerator(card);
  return generator.get<at::CUDAGeneratorImpl>()->reset_rnn_state();
}
void card_try_workspace(int64_t bytes) {
  try {
    c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  } catch (const c10::OutOfMemoryError&) {
  }
}
int64_t card_refusals() { return refusals; }
int64_t card_launches() { return launches; }
int64_t card_kernel_ns() { return kernel_ns; }
int64_t card_copied() { return copied; }
}
