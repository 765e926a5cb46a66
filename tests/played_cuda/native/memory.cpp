// Device memory and pinned memory, and the operations that make, resize and view tensors without computing.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "played.h"

namespace played {

// Device memory is the host's. This bit in its addresses makes them invalid, so that host code which reads one crashes.
constexpr uintptr_t kDeviceBit = uintptr_t(1) << 60;

static void* to_host(const void* address) { return reinterpret_cast<void*>(uintptr_t(address) & ~kDeviceBit); }

struct Usage {
  std::atomic<int64_t> allocated = 0;
  std::atomic<int64_t> peak = 0;
  std::atomic<int64_t> reserved = 0;  // the most ever allocated, since torch's allocator keeps what is freed
};

static std::array<Usage, kDevices> usage;

struct Block {
  void* bytes;
  size_t size;
  DeviceIndex device;

  Block(size_t size) : bytes(c10::alloc_cpu(size)), size(size), device(current_device()) {
    if (size > 0) memset(bytes, 0xFF, size);  // NaN, or -1
    Usage& used = usage[device];
    int64_t allocated = used.allocated += size;
    used.peak = std::max<int64_t>(used.peak, allocated);
    used.reserved = std::max<int64_t>(used.reserved, allocated);
  }
  ~Block() {
    usage[device].allocated -= size;
    c10::free_cpu(bytes);
  }
};

template <class Owner>
static void release(void* owner) {
  delete static_cast<Owner*>(owner);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use_cuda();
    auto* block = new Block(size);
    void* address = size == 0 ? nullptr : reinterpret_cast<void*>(uintptr_t(block->bytes) | kDeviceBit);
    return {address, block, release<Block>, c10::Device(at::kCUDA, block->device)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(to_host(target), to_host(source), size);
  }
};

c10::Allocator* device_allocator() {
  static DeviceAllocator allocator;
  return &allocator;
}

// These two are never destroyed, since tensors are freed until the process is gone.
static auto& pinned_ranges = *new std::map<int64_t, int64_t>;  // sizes by address
static auto& pinned_mutex = *new std::mutex;

static void pin(int64_t address, int64_t size) {
  use_cuda();
  std::lock_guard lock(pinned_mutex);
  pinned_ranges[address] = size;
}

static void unpin(int64_t address) {
  std::lock_guard lock(pinned_mutex);
  TORCH_CHECK(pinned_ranges.erase(address), "CUDA error: pointer does not correspond to a registered memory region");
}

bool is_pinned(const void* address) {
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_ranges.upper_bound(int64_t(address));
  if (after == pinned_ranges.begin()) return false;
  auto [start, size] = *std::prev(after);
  return int64_t(address) < start + size;
}

static int64_t pinned_bytes() {
  std::lock_guard lock(pinned_mutex);
  int64_t total = 0;
  for (auto [address, size] : pinned_ranges) total += size;
  return total;
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size = std::max<size_t>(size, 1);
    void* bytes = c10::alloc_cpu(size);
    memset(bytes, 0xFF, size);
    pin(int64_t(bytes), size);
    auto free = [](void* bytes) {
      unpin(int64_t(bytes));
      c10::free_cpu(bytes);
    };
    return {bytes, bytes, free, at::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
};

c10::Allocator* pinned_allocator() {
  static PinnedAllocator allocator;
  return &allocator;
}

Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr bytes(to_host(owner->data()), owner, release<c10::Storage>, at::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(bytes));
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

static Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, device_allocator(), keys, c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), keys, c10::dtype_or_default(dtype));
}

static void resize_storage(const Tensor& tensor, int64_t size) {
  const c10::Storage& storage = tensor.storage();
  finish_uploads(tensor.device().index());
  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr resized = device_allocator()->allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes())) {
    device_allocator()->copy_data(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(size);
}

static void make_room(const Tensor& tensor) {
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() > 0 && needed > tensor.storage().nbytes()) resize_storage(tensor, needed);
}

static const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;
}

static Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
                           at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on device ",
              tensor.device(), " to a storage on different device ", storage.device());
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides);
  } else {
    impl->set_sizes_contiguous(sizes);
  }
  make_room(tensor);
  return tensor;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", [](Tensor& tensor, c10::Storage storage) -> Tensor& {
    return at::native::set_(tensor, storage);
  });
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
}

TORCH_LIBRARY_FRAGMENT(played_memory, library) {
  library.def("allocated", [](int64_t device) { return usage.at(device).allocated.load(); });
  library.def("peak", [](int64_t device) { return usage.at(device).peak.load(); });
  library.def("reserved", [](int64_t device) { return usage.at(device).reserved.load(); });
  library.def("reset_peak", [](int64_t device) { usage.at(device).peak = usage.at(device).allocated.load(); });
  library.def("resize_storage", resize_storage);
  library.def("pin", pin);
  library.def("unpin", unpin);
  library.def("pinned_bytes", pinned_bytes);
}

}  // namespace played
