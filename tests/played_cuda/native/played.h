// What the parts of the played CUDA share. `tests/played_cuda/__init__.py` says what is played, and what is not.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <mutex>

namespace played {

using at::Tensor;
using c10::DeviceIndex;

constexpr DeviceIndex kDevices = 4;

// devices.cpp
DeviceIndex current_device();
std::vector<std::string> visible_devices();  // their numbers on the machine, in the order of their indices
void use_cuda();                             // throws in a process that was forked after CUDA had started
void check_not_capturing();

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
Tensor host_view(const Tensor& tensor);  // a CPU tensor on the same bytes, for the stand-in's own use

// copies.cpp
void finish_uploads(DeviceIndex device);  // which anything queued after them can rely on
void wait_for(DeviceIndex device);
void read_result(DeviceIndex device);

// generators.cpp
const at::Generator& default_generator(DeviceIndex device);
at::Generator new_generator(DeviceIndex device);
uint64_t next_seed(at::Generator generator);  // moves the generator on by one kernel

// While one of these lives, the thread is playing a kernel, whose copies and temporaries are not the program's.
struct InKernel {
  static inline thread_local int depth = 0;
  InKernel() { ++depth; }
  ~InKernel() { --depth; }
};

}  // namespace played
