// Collectives on device tensors. They are checked as nccl would check them, and gloo then sends the same bytes.
#include <set>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "played.h"

namespace played {

// Each rank of a group needs a GPU of its own. The first to use one writes its name on it, in the group's store.
static void claim(c10d::ProcessGroup& group, DeviceIndex device) {
  static std::mutex mutex;
  static std::set<std::pair<c10d::ProcessGroup*, DeviceIndex>> claimed;
  std::lock_guard lock(mutex);
  if (claimed.contains({&group, device})) return;
  std::string rank = std::to_string(group.getRank());
  std::string owner = group.getStore()->compareSet("played/gpu/" + visible_devices().at(device), "", rank);
  TORCH_CHECK(owner == rank, "NCCL error: Duplicate GPU detected : rank ", rank, " and rank ", owner,
              " both on CUDA device ", int(device));
  claimed.insert({&group, device});
}

// gloo's work, whose future gives the device's tensors and not their views. DDP's hooks compute with them.
struct DeviceWork : c10d::Work {
  c10::intrusive_ptr<c10d::Work> on_host;
  c10::IValue results;

  DeviceWork(c10::intrusive_ptr<c10d::Work> on_host, c10::IValue results) : on_host(on_host), results(results) {}
  bool isCompleted() override { return on_host->isCompleted(); }
  bool wait(std::chrono::milliseconds timeout) override { return on_host->wait(timeout); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto give_results = [results = results](c10::ivalue::Future& done) {
      done.value();  // it throws if the collective has failed
      return results;
    };
    return on_host->getFuture()->then(give_results, c10::ListType::ofTensors());
  }
};

static void communicate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::vector<Tensor> on_device;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  const auto& parameters = op.schema().arguments();
  for (size_t index = 0; index < parameters.size(); ++index) {
    c10::IValue& argument = torch::jit::peek(stack, index, parameters.size());
    if (parameters[index].name() == "process_group") group = argument.toCustomClass<c10d::ProcessGroup>();
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) on_device.push_back(tensor);
      return host_view(tensor);
    });
  }
  bool is_nccl = group->getBackendType() == c10d::ProcessGroup::BackendType::NCCL;
  for (const Tensor& tensor : on_device) {
    use_cuda();
    finish_uploads(tensor.device().index());
    if (is_nccl && op.schema().name() != "c10d::barrier") {
      TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
      claim(*group, tensor.device().index());
    }
  }
  // The keys are those of the tensors as they came, so torch itself refuses a CPU tensor in a group without gloo.
  c10::DispatchKeySet later_keys(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & later_keys, stack);
  if (!on_device.empty() && op.schema().name() == "c10d::allreduce_") {
    auto on_host = stack->back().toCustomClass<c10d::Work>();
    stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<DeviceWork>(on_host, on_device));
  }
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name :
       {"allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "allreduce_",
        "allreduce_coalesced_", "alltoall_", "alltoall_base_", "barrier", "broadcast_", "gather_", "recv_", "reduce_",
        "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_", "send"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<communicate>());
  }
}

}  // namespace played
