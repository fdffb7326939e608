// An accelerator for torch that computes with the CPU's kernels, and is as unforgiving as a GPU:
//
// - an operation on tensors of two devices raises, and the host cannot read through a device pointer;
// - a copy on a stream lands only when later work on that stream needs it, and in host memory only once the host waits;
// - pinned memory that changes before its copy has been awaited raises;
// - new memory holds NaN.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Lock = std::lock_guard<std::mutex>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr uintptr_t kUnreadable = uintptr_t{1} << 55;  // set in every device pointer
constexpr size_t kHeapBytes = size_t{16} << 30;
constexpr int kMostDevices = 8;

int device_count = 1;
size_t device_bytes = 0;
std::atomic<int> contexts = 0;  // a bit for each device that was ever selected or used
std::atomic<int> host_waits = 0;
std::atomic<c10::StreamId> last_stream = 0;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kMostDevices] = {};

char* readable(const void* pointer) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointer) & ~kUnreadable);
}

Device resolved(Device device) {
  return Device(kType, device.has_index() ? device.index() : current_device);
}

Stream current_stream(Device device) {
  return Stream(Stream::UNSAFE, resolved(device), current_streams[resolved(device).index()]);
}

// Memory

// One nameless file, so that another process can map it.
struct Heap {
  std::mutex mutex;
  int descriptor = memfd_create("simulated", MFD_CLOEXEC);
  char* start = nullptr;
  size_t used = 0;
  std::multimap<size_t, char*> free_blocks;
  int64_t allocated[kMostDevices] = {}, peak[kMostDevices] = {};

  Heap() {
    TORCH_CHECK(ftruncate(descriptor, kHeapBytes) == 0);
    start = static_cast<char*>(mmap(nullptr, kHeapBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
  }
};

std::atomic<pid_t> started_in = 0;

Heap& heap() {
  static Heap* made = (started_in = getpid(), new Heap());
  TORCH_CHECK(started_in == getpid(), "a forked process cannot use the accelerator that its parent has started");
  return *made;
}

struct Block {
  char* start;
  size_t bytes;
  DeviceIndex device;
};

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    Device device(kType, current_device);
    contexts |= 1 << current_device;
    if (!wanted) return c10::DataPtr(nullptr, device);
    auto& all = heap();
    Lock lock(all.mutex);
    auto block = new Block{all.start + all.used, (wanted + 511) / 512 * 512, current_device};
    TORCH_CHECK_WITH(OutOfMemoryError, all.allocated[current_device] + block->bytes <= device_bytes, "out of memory");
    if (auto found = all.free_blocks.find(block->bytes); found != all.free_blocks.end()) {
      block->start = found->second;
      all.free_blocks.erase(found);
    } else {
      all.used += block->bytes;
    }
    std::memset(block->start, 0xff, block->bytes);
    all.allocated[current_device] += block->bytes;
    all.peak[current_device] = std::max(all.peak[current_device], all.allocated[current_device]);
    return c10::DataPtr(block->start + kUnreadable, block, &release, device);
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (started_in != getpid()) return;
    Lock lock(heap().mutex);
    heap().free_blocks.emplace(block->bytes, block->start);
    heap().allocated[block->device] -= block->bytes;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = heap().allocated[device];
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = heap().peak[device];
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {device_bytes - heap().allocated[device], device_bytes};
  }

  void resetPeakStats(DeviceIndex device) override { heap().peak[device] = heap().allocated[device]; }
  void copy_data(void* into, const void* from, size_t bytes) const override {
    std::memcpy(readable(into), readable(from), bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
};

DeviceAllocator* const device_allocator = new DeviceAllocator();
REGISTER_ALLOCATOR(kType, device_allocator)

std::mutex pinned_mutex;
auto& pinned_ranges = *new std::map<const char*, size_t>();

void pin(const void* start, size_t bytes) {
  Lock lock(pinned_mutex);
  pinned_ranges[static_cast<const char*>(start)] = bytes;
}

void unpin(const void* start) {
  Lock lock(pinned_mutex);
  pinned_ranges.erase(static_cast<const char*>(start));
}

bool is_pinned(const void* pointer) {
  Lock lock(pinned_mutex);
  auto after = pinned_ranges.upper_bound(static_cast<const char*>(pointer));
  return after != pinned_ranges.begin() && pointer < std::prev(after)->first + std::prev(after)->second;
}

// It rounds up to a power of two, as torch's does for CUDA.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t wanted) override {
    size_t bytes = 64;
    while (bytes < wanted) bytes *= 2;
    void* start = std::aligned_alloc(64, bytes);
    pin(start, bytes);
    return c10::DataPtr(start, start, [](void* each) { unpin(each), std::free(each); }, Device(c10::kCPU));
  }
  void copy_data(void* into, const void* from, size_t bytes) const override { std::memcpy(into, from, bytes); }
};

// The same memory as a tensor of the CPU, which keeps it alive.
Tensor on_host(const Tensor& tensor) {
  auto options = at::TensorOptions().dtype(tensor.dtype());
  if (!tensor.numel()) return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), options);
  TORCH_CHECK(tensor.storage().nbytes(), "this tensor's memory has been freed");
  auto keep = [storage = tensor.storage()](void*) {};
  return at::from_blob(readable(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), keep, options);
}

// Streams

struct Place {  // on a stream
  int64_t stream;
  int64_t number;
};

// A copy, or a wait for another stream.
struct Work {
  int64_t number = 0;
  std::optional<Place> after;
  Tensor target, source;
  bool to_host = false;
  Tensor snapshot;  // what is on its way to the host, or what pinned memory held when its copy was queued
};

struct Queue {
  std::deque<Work> waiting, reached;
};

std::mutex queues_mutex;
auto& queues = *new std::map<int64_t, Queue>();
int64_t last_work = 0;

int64_t key_of(const Stream& stream) { return stream.id() * kMostDevices + stream.device_index(); }

Tensor bytes_of(const Tensor& tensor) { return tensor.contiguous().view(-1).view(at::kByte); }

// Holds the lock. Finished work is dropped after it, as freeing a tensor may need the interpreter's.
class Progress {
  std::vector<Work> finished;
  c10::InferenceMode inference;
  c10::impl::ExcludeDispatchKeyGuard no_python{c10::python_ks};
  Lock lock{queues_mutex};

 public:
  void add(const Stream& stream, Work&& work) {
    work.number = ++last_work;
    queues[key_of(stream)].waiting.push_back(std::move(work));
  }

  // The device has come this far. The host has seen nothing of it.
  void reach(Place place) {
    auto& queue = queues[place.stream];
    while (!queue.waiting.empty() && queue.waiting.front().number <= place.number) {
      Work work = std::move(queue.waiting.front());
      queue.waiting.pop_front();
      if (work.after) {
        reach(*work.after);
      } else if (work.to_host) {
        work.snapshot = work.source.clone();
      } else {
        work.target.copy_(work.source);
      }
      if (work.after || work.snapshot.defined()) {
        finished.push_back(Work{.target = std::move(work.to_host ? work.source : work.target)});
        queue.reached.push_back(std::move(work));
      } else {
        finished.push_back(std::move(work));
      }
    }
  }

  void await(Place place) {
    reach(place);
    auto& reached = queues[place.stream].reached;
    while (!reached.empty() && reached.front().number <= place.number) {
      finished.push_back(std::move(reached.front()));
      reached.pop_front();
      if (auto after = finished.back().after) {
        await(*after);
      } else if (auto& work = finished.back(); work.to_host) {
        work.target.copy_(work.snapshot);
      } else {
        TORCH_CHECK(bytes_of(work.source).equal(bytes_of(work.snapshot)),
                    "pinned memory was changed before its copy to the device had been awaited");
      }
    }
  }

  // A stream may read back what it has itself written to the host, with no wait between.
  void await_write(const Stream& stream, const void* address) {
    auto& queue = queues[key_of(stream)];
    int64_t last = 0;
    for (auto* works : {&queue.reached, &queue.waiting})
      for (auto& work : *works)
        if (work.to_host && work.target.const_data_ptr() == address) last = work.number;
    if (last) await({key_of(stream), last});
  }

  Place end_of(const Stream& stream) { return {key_of(stream), last_work}; }

  void reach_all() {
    for (auto& [stream, _] : queues) reach({stream, last_work});
  }

  void await_all(DeviceIndex device) {
    for (auto& [stream, _] : queues)
      if (stream % kMostDevices == device) await({stream, last_work});
  }
};

void await_stream(const Stream& stream) {
  host_waits++;
  Progress progress;
  progress.await(progress.end_of(stream));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(kType, current_device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "there is no device ", device);
    current_device = resolved(device).index();
    contexts |= 1 << current_device;
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  // As for CUDA, returning to a device opens no context there.
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, resolved(device), ++last_stream);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Place();
    *static_cast<Place*>(*event) = Progress().end_of(stream);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) Progress().add(stream, Work{.after = *static_cast<Place*>(event)});
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Place*>(event); }

  void synchronizeEvent(void* event) const override {
    host_waits++;
    if (event) Progress().await(*static_cast<Place*>(event));
  }
  void synchronizeStream(const Stream& stream) const override { await_stream(stream); }
  void synchronizeDevice(DeviceIndex device) const override {
    host_waits++;
    Progress().await_all(device < 0 ? current_device : device);
  }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const Stream& stream) const override { return await_stream(stream), true; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

void resize_storage(const c10::Storage& storage, size_t bytes) {
  Progress().reach_all();  // an allocator orders a block's reuse after the work on it
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = device_allocator->allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) device_allocator->copy_data(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return contexts >> device & 1; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto allocator = new PinnedAllocator();
    return allocator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Operations

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1), kCpuKeys(c10::DispatchKey::CPU);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(resolved(*device));
  return at::detail::empty_generic(size, device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(resolved(*device));
  return at::detail::empty_strided_generic(size, stride, device_allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  Device device = source.is_cpu() ? target.device() : source.device();
  c10::DeviceGuard guard(device);
  Stream stream = current_stream(device);
  Work work{.target = on_host(target), .source = on_host(source), .to_host = target.is_cpu()};
  if (!source.is_cpu() && !target.is_cpu()) {
    Progress progress;
    Stream other = current_stream(target.device());
    if (other != stream) progress.add(stream, Work{.after = progress.end_of(other)});
    progress.add(stream, std::move(work));
    if (other != stream) progress.add(other, Work{.after = progress.end_of(stream)});
    return target;
  }
  const Tensor &host = source.is_cpu() ? source : target, &there = source.is_cpu() ? target : source;
  if (!there.is_contiguous() || (non_blocking && source.dtype() != target.dtype()))
    device_allocator->allocate(target.numel() * host.itemsize());  // CUDA's temporary counts in the peak
  bool pinned = is_pinned(host.const_data_ptr());
  if (source.is_cpu() && non_blocking) {
    Progress().await_write(stream, source.const_data_ptr());
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
    (pinned ? work.snapshot : work.source) = work.source.clone();  // pageable memory is read at once
  }
  Progress().add(stream, std::move(work));
  if (!non_blocking || (target.is_cpu() && !pinned)) await_stream(stream);
  return target;
}

// Runs one operation with the CPU's kernel, on the same memory.
class HostCall {
  const c10::OperatorHandle& op;
  std::optional<Device> device;
  bool has_host_tensor = false;
  std::vector<std::pair<Tensor, Tensor>> stand_ins;  // each with its original

  c10::IValue lower(const c10::IValue& value, bool may_be_on_host) {
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& each : value.toListRef()) list.push_back(lower(each, may_be_on_host));
      return list;
    }
    if (value.isDevice()) return Device(c10::kCPU);
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) {
      has_host_tensor |= tensor.dim() > 0 && !may_be_on_host;
      return value;
    }
    TORCH_CHECK(!device || device == tensor.device(), op.schema().name(), " got tensors on ", *device, " and ",
                tensor.device());
    device = tensor.device();
    return stand_ins.emplace_back(on_host(tensor), tensor).first;
  }

  c10::IValue raise(const c10::IValue& value) {
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& each : value.toListRef()) list.push_back(raise(each));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [stand_in, original] : stand_ins) {
      if (!stand_in.is_same(result)) continue;
      if (original.sizes() != result.sizes()) on_host(resize(original, result.sizes(), {})).copy_(result);
      return original;
    }
    Tensor moved = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
    on_host(moved).copy_(result);
    return moved;
  }

 public:
  explicit HostCall(const c10::OperatorHandle& op) : op(op) {}

  void run(torch::jit::Stack* stack) {
    const auto& arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    for (size_t at = 0; at < arguments.size(); at++) {
      c10::IValue& argument = (*stack)[first + at];
      argument = lower(argument, arguments[at].name() == "indices" && argument.isList());  // as CUDA allows
    }
    if (!device) device = Device(kType, current_device);
    TORCH_CHECK(!has_host_tensor, op.schema().name(), " got tensors on ", *device, " and on the host");
    {
      Progress progress;
      progress.reach(progress.end_of(current_stream(*device)));
    }
    op.redispatchBoxed(kCpuKeys, stack);
    for (size_t at = first; at < stack->size(); at++) (*stack)[at] = raise((*stack)[at]);
  }
};

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) { HostCall(op).run(stack); }

// For an operation whose answer, or the size of whose result, the host must wait for.
void compute_and_wait(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  await_stream(current_stream(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device()));
  compute(op, stack);
}

void change_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("_copy_from", &copy_from);
  library.impl("record_stream", [](Tensor&, Stream) {});
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&change_view>());
  for (auto name : {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&compute_and_wait>());
}

// Collectives become the CPU's too, and so go over gloo.
TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  for (auto name : {"send", "recv_", "broadcast_", "allreduce_", "allreduce_coalesced_", "allgather_", "_allgather_base_",
                    "allgather_into_tensor_coalesced_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
                    "scatter_", "alltoall_base_", "barrier"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&compute>());
}

extern "C" {
void simulated_install(int devices, size_t bytes) {
  device_count = devices;
  device_bytes = bytes;
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  at::globalContext().lazyInitDevice(kType);
}
bool simulated_started() { return started_in == getpid(); }
int simulated_contexts() { return contexts; }
int simulated_host_waits() { return host_waits; }
int simulated_heap_descriptor() { return heap().descriptor; }
size_t simulated_heap_offset(const void* pointer) { return readable(pointer) - heap().start; }
void* simulated_device_pointer(char* pointer) { return pointer + kUnreadable; }
void simulated_pin(const void* start, size_t bytes) { pin(start, bytes); }
void simulated_unpin(const void* start) { unpin(start); }
size_t simulated_pinned_bytes() {
  Lock lock(pinned_mutex);
  size_t total = 0;
  for (auto& [_, bytes] : pinned_ranges) total += bytes;
  return total;
}
}
