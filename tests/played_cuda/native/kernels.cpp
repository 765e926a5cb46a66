// Every operation that computes: it is checked as CUDA would check it, and then runs on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "played.h"

namespace played {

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

// A kernel's arguments as the CPU's kernel gets them, and its results as the caller does.
class OnHost {
  struct Lent {
    Tensor on_device;
    Tensor on_host;
  };
  std::vector<Lent> lent;

 public:
  // An empty tensor may be an `out=` that the kernel resizes, which it cannot do to a view.
  Tensor lend(const Tensor& tensor) {
    bool needs_a_view = tensor.numel() > 0 || !tensor.is_cuda();
    lent.push_back({tensor, needs_a_view ? host_view(tensor) : at::empty(tensor.sizes(), tensor.scalar_type())});
    return lent.back().on_host;
  }
  void fill_resized() {
    for (auto& [on_device, on_host] : lent) {
      if (on_device.sizes() != on_host.sizes()) host_view(on_device.resize_(on_host.sizes())).copy_(on_host);
    }
  }
  Tensor result(const Tensor& tensor, at::Device device) {
    for (auto& [on_device, on_host] : lent) {
      if (on_host.is_same(tensor)) return on_device;
    }
    Tensor on_device = at::empty_like(tensor, tensor.options().device(device));
    host_view(on_device).copy_(tensor);
    return on_device;
  }
};

static void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  use_cuda();
  size_t count = op.schema().arguments().size();
  at::Device device = device_of(op.schema(), torch::jit::last(stack, count));
  finish_uploads(device.index());
  bool is_read = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  if (is_read && op.schema().name() != "aten::index") read_result(device.index());

  OnHost on_host;
  at::Generator generator = default_generator(device.index());
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    if (argument->isGenerator()) {
      generator = std::exchange(*argument, c10::IValue()).toGenerator();
    } else if (argument->isDevice()) {
      *argument = at::Device(at::kCPU);
    } else {
      *argument = map_tensors(*argument, [&](const Tensor& tensor) { return on_host.lend(tensor); });
    }
  }
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  on_host.fill_resized();
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, [&](const Tensor& tensor) { return on_host.result(tensor, device); });
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<launch>()); }

// torch would send these on to their `out=` forms, which warn when they are called from outside.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"mse_loss", "smooth_l1_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<launch>());
  }
}

}  // namespace played
