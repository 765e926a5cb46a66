// Every operation that computes: it is checked as CUDA would check it, and then runs on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/DeviceGuard.h>

#include "played.h"

namespace played {

static std::atomic<int64_t> launches = 0;

static std::vector<Tensor> tensors_in(const c10::IValue& argument) {
  if (argument.isTensorList()) return argument.toTensorVector();
  if (argument.isTensor() && argument.toTensor().defined()) return {argument.toTensor()};
  return {};
}

// The one device of all tensors. A CPU tensor with no dimensions may stand for a number, apart from Adam's steps.
static at::Device device_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<at::Device> found;
  for (size_t index = 0; index < arguments.size(); ++index) {
    for (const Tensor& tensor : tensors_in(arguments[index])) {
      if (tensor.is_cpu() && tensor.dim() == 0 && schema.arguments()[index].name() != "state_steps") continue;
      TORCH_CHECK(!found || *found == tensor.device(), schema.name(),
                  ": Expected all tensors to be on the same device, but found at least two devices, ", *found, " and ",
                  tensor.device(), "!");
      found = tensor.device();
    }
  }
  for (const c10::IValue& argument : arguments) {
    if (!found && argument.isDevice() && argument.toDevice().has_index()) found = argument.toDevice();
  }
  TORCH_CHECK(!found || found->is_cuda(), schema.name(), ": Expected all tensors to be on the same device");
  return found.value_or(at::Device(at::kCUDA, current_device()));
}

// While one of these lives, the CPU's generator draws for a device's.
struct Drawing {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor cpu_state = cpu.get_state();

  Drawing(at::Generator generator) { cpu.set_current_seed(next_seed(generator)); }
  ~Drawing() { cpu.set_state(cpu_state); }
};

static void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  use_cuda();
  size_t count = op.schema().arguments().size();
  at::Device device = device_of(op.schema(), torch::jit::last(stack, count));
  finish_uploads(device.index());
  ++launches;
  bool is_read = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  if (is_read && op.schema().name() != "aten::index") read_result(device.index());

  InKernel in_kernel;
  c10::DeviceGuard guard(device);
  at::Generator generator = default_generator(device.index());
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    if (argument->isGenerator()) {
      generator = std::exchange(*argument, c10::IValue()).toGenerator();
    } else if (argument->isTensor() && argument->toTensor().defined()) {
      *argument = argument->toTensor().to(device);  // the results go to the device of the first tensor
    }
  }
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<launch>()); }

// torch would send these on to their `out=` forms, which warn when they are called from outside.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"mse_loss", "smooth_l1_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}

TORCH_LIBRARY_FRAGMENT(played_kernels, library) {
  library.def("launches", [] { return launches.load(); });
}

}  // namespace played
