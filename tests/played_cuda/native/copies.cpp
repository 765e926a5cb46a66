// Copies between the host and a device. A non-blocking one with pinned memory happens as late as CUDA would allow.
#include <ATen/ops/empty_like.h>

#include "played.h"

namespace played {

struct Copy {
  Tensor target;
  Tensor source;
};

struct Queue {
  std::mutex mutex;
  std::vector<Copy> uploads;    // they read the host's memory only when something on the device needs them
  std::vector<Copy> downloads;  // they write the host's memory only when the host waits
};

static auto& queues = *new std::array<Queue, kDevices>;  // never destroyed, since its tensors may outlive Python
static std::atomic<int64_t> host_reads = 0;

static void finish(Queue& queue, std::vector<Copy>& copies) {
  std::vector<Copy> done;  // freed after the lock, since freeing a tensor can take Python's
  std::lock_guard lock(queue.mutex);
  c10::AutoGradMode no_grad(false);
  for (Copy& copy : copies) host_view(copy.target).copy_(copy.source);
  done.swap(copies);
}

static void enqueue(Queue& queue, std::vector<Copy>& copies, Copy copy) {
  std::lock_guard lock(queue.mutex);
  copies.push_back(std::move(copy));
}

void finish_uploads(DeviceIndex device) { finish(queues[device], queues[device].uploads); }

void wait_for(DeviceIndex device) {
  check_not_capturing();
  finish_uploads(device);
  finish(queues[device], queues[device].downloads);
}

static bool can_be_delayed(const Tensor& on_host, bool non_blocking) {
  return non_blocking && is_pinned(on_host.storage().data());
}

static void upload(const Tensor& target, const Tensor& source, bool non_blocking) {
  Queue& queue = queues[target.device().index()];
  if (can_be_delayed(source, non_blocking)) {
    enqueue(queue, queue.uploads, {target.tensor_data(), source.tensor_data()});
  } else {
    wait_for(target.device().index());
    host_view(target).copy_(source);
  }
}

static void download(const Tensor& target, const Tensor& source, bool non_blocking) {
  DeviceIndex device = source.device().index();
  ++host_reads;
  if (can_be_delayed(target, non_blocking)) {
    finish_uploads(device);
    enqueue(queues[device], queues[device].downloads, {target.tensor_data(), host_view(source).clone()});
  } else {
    wait_for(device);
    target.copy_(host_view(source));
  }
}

static Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  use_cuda();
  if (target.numel() == 0) return target;
  if (source.is_cpu()) {
    upload(target, source, non_blocking);
  } else if (target.is_cpu()) {
    download(target, source, non_blocking);
  } else {
    finish_uploads(source.device().index());
    finish_uploads(target.device().index());
    host_view(target).copy_(host_view(source));
  }
  return target;
}

static at::Scalar item(const Tensor& tensor) {
  Tensor on_host = at::empty_like(tensor, tensor.options().device(at::kCPU));
  return copy(on_host, tensor, false).item();
}

// An operation whose result the host needs at once, such as the size of `nonzero`, is a read too.
void read_result(DeviceIndex device) {
  ++host_reads;
  wait_for(device);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  library.impl("_local_scalar_dense", item);
}

TORCH_LIBRARY_FRAGMENT(played_copies, library) {
  library.def("host_reads", [] { return host_reads.load(); });
  library.def("wait_for", [](int64_t device) { wait_for(device); });
}

}  // namespace played
