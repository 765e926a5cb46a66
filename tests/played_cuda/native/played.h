// What the parts of the played CUDA share. docs/contributing.md says what is played, and what is not.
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

// An argument or a result, with `change` applied to each tensor in it.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, map_tensors(list.get(index), change));
  return list;
}

}  // namespace played
