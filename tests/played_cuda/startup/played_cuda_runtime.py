"""Gives `torch.cuda` and `torch.distributed` what their CUDA builds have in C. Their Python code runs unchanged."""

import contextlib
import datetime
import types

import torch
import torch.distributed as dist

devices, memory = torch.ops.played_devices, torch.ops.played_memory


def index_of(device):
    return torch.cuda._get_device_index(device, optional=True)


def start():
    devices.start()
    torch.cuda.default_generators = tuple(map(torch.ops.played_generators.of_device, range(devices.count())))


def set_device(index):
    torch.cuda.init()
    devices.set_current(index)


def exchange_device(index):
    if index < 0:
        return -1
    before = torch.cuda.current_device()
    set_device(index)
    return before


def properties(device=None):
    return types.SimpleNamespace(name="played GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=1)


torch._C._cuda_init = start
torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: devices.count()
torch._C._cuda_getDevice = lambda: devices.current()
torch._C._cuda_setDevice = set_device
torch.cuda._exchange_device = exchange_device
torch.cuda._maybe_exchange_device = lambda index: exchange_device(index)
torch.cuda._is_in_bad_fork = lambda: devices.is_in_bad_fork()
torch.cuda.get_device_properties = properties
torch.cuda._queued_calls.clear()  # checks of the driver


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, device=torch.device("cuda", index_of(device)))


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, device="cuda", **options)


torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = Stream
torch.cuda.Event = Event
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch._C._cuda_synchronize = lambda: torch.ops.played_copies.wait_for(devices.current())
torch._C._cuda_getCurrentRawStream = lambda index: 0
torch.cuda.is_current_stream_capturing = lambda: devices.is_capturing()


def memory_stats(index):
    return {
        "allocated_bytes": {"all": {"current": memory.allocated(index), "peak": memory.peak(index)}},
        "reserved_bytes": {"all": {"current": memory.reserved(index), "peak": memory.reserved(index)}},
    }


def new_storage(cls, *arguments, **options):
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(*arguments or [0], dtype=torch.uint8, **options).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *arguments, **options)


def resize_storage(storage, size):
    if storage.is_cuda:
        memory.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage
    return torch._C.StorageBase.resize_(storage, size)


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    cudaError = types.SimpleNamespace(success=0)

    def cudaHostRegister(self, address, size, flags):
        memory.pin(address, size)
        return self.cudaError.success

    def cudaHostUnregister(self, address):
        memory.unpin(address)
        return self.cudaError.success


torch._C._cuda_memoryStats = memory_stats
torch._C._cuda_resetPeakMemoryStats = lambda index: memory.reset_peak(index)
torch._C._cuda_emptyCache = lambda: None
torch.UntypedStorage.__new__ = new_storage
torch.UntypedStorage.resize_ = resize_storage
torch.cuda._cudart = Runtime()


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """torch has this kernel only for GPUs."""
    gates = sum(term for term in (input_gates, hidden_gates, input_bias, hidden_bias) if term is not None)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
torch.backends.cudnn.enabled = False


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """The checks that make it nccl are in `collectives.cpp`."""

    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


dist.ProcessGroupGloo._Options.__deepcopy__ = lambda options, memo: None  # so a split group gets its parent's
dist.ProcessGroupGloo.perform_nocolor_split = lambda group, device: None
dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
dist.distributed_c10d._NCCL_AVAILABLE = True
dist.distributed_c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
torch._C._nccl_version = lambda: 0
torch._C._nccl_version_suffix = lambda: b"played"
dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer is not in a CPU build
