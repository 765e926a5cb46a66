// Which devices there are, which is current, and what torch asks a CUDA runtime. Each device has one stream.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <sstream>

#include "played.h"

namespace played {

static thread_local DeviceIndex current = 0;
static std::atomic<pid_t> started_in = 0;
static std::atomic<bool> capturing = false;

DeviceIndex current_device() { return current; }

std::vector<std::string> visible_devices() {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> numbers;
  if (chosen == nullptr) {
    for (int number = 0; number < kDevices; ++number) numbers.push_back(std::to_string(number));
    return numbers;
  }
  std::istringstream list(chosen);
  for (std::string number; std::getline(list, number, ',');) numbers.push_back(number);
  return numbers;
}

static DeviceIndex device_count() { return visible_devices().size(); }

static bool is_in_bad_fork() { return started_in != 0 && started_in != getpid(); }

void use_cuda() {
  TORCH_CHECK(!is_in_bad_fork(), "CUDA error: initialization error (CUDA had started before this process was forked)");
  started_in = getpid();
}

void check_not_capturing() { TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing"); }

static void set_device(int64_t index) {
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal");
  if (index >= 0) current = index;
}

static c10::Device resolved(c10::Device device) {
  return device.has_index() ? device : c10::Device(at::kCUDA, current);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return Device(at::kCUDA, current); }
  void setDevice(Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current = resolved(device).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(const DeviceIndex index) const override { wait_for(index < 0 ? current : index); }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool isStreamCapturing(const Stream&) const override { return capturing; }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream.device_index()); }
  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  // An event is the index of the device that it was recorded on.
  void record(void** event, const Stream& stream, const DeviceIndex, const c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new DeviceIndex(stream.device_index());
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<DeviceIndex*>(event); }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) wait_for(*static_cast<DeviceIndex*>(event));
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_FRAGMENT(played_devices, library) {
  library.def("count", [] { return int64_t(device_count()); });
  library.def("current", [] { return int64_t(current); });
  library.def("set_current", set_device);
  library.def("start", use_cuda);
  library.def("is_in_bad_fork", is_in_bad_fork);
  library.def("is_capturing", [] { return capturing.load(); });
  library.def("set_capturing", [](bool is_on) { capturing = is_on; });
}

}  // namespace played

namespace at {

// torch finds this class by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) { c10::SetAllocator(kCUDA, played::device_allocator()); }
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return played::started_in == getpid(); }
  DeviceIndex deviceCount() const override { return played::device_count(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return played::current; }
  bool isPinnedPtr(const void* address) const override { return played::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return played::pinned_allocator(); }
  Allocator* getCUDADeviceAllocator() const override { return played::device_allocator(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return played::default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return played::new_generator(index); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
