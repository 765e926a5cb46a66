"""Each private name of torch that the package uses still exists."""

import collections

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dt_ckpt._check import torch_internals as of_the_check
from dt_ckpt._checkpointer import torch_internals
from dt_ckpt._torch_files import torch_internals as of_files

from ..programs import python
from ..ranks import device


def test_the_compile_wrapper():
    layer = nn.Linear(1, 1)
    compiled = torch.compile(layer, backend="eager")
    assert of_files.is_compiled(compiled)
    assert not of_files.is_compiled(layer)
    assert of_files.child(compiled, of_files.COMPILED_CHILD) is layer


def test_module_versions():
    versions = of_files.module_versions(nn.BatchNorm1d(1).state_dict())
    assert versions == {"": {"version": 2}}
    other = collections.OrderedDict()
    of_files.set_module_versions(other, versions)
    assert of_files.module_versions(other) == versions


def test_load_hooks():
    layer = nn.Linear(1, 1)
    assert not of_files.has_load_hooks(layer)
    layer.register_load_state_dict_pre_hook(lambda *args: None)
    assert of_files.has_load_hooks(layer)


def test_custom_loading():
    class Custom(nn.Linear):
        def _load_from_state_dict(self, *args):
            calls.append(args)

    calls = []
    layer = Custom(1, 1)
    layer.load_state_dict(layer.state_dict())
    assert len(calls) == 1
    assert of_files.has_custom_loading(layer)
    assert not of_files.has_custom_loading(nn.BatchNorm1d(1))


def test_schedulers():
    schedulers = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9)
    plain = schedulers.CyclicLR(optimizer, 0.1, 0.2)
    with_functions = [schedulers.CyclicLR(optimizer, 0.1, 0.2, scale_fn=abs), schedulers.LambdaLR(optimizer, abs)]
    assert not torch_internals.has_function(plain)
    assert all(map(torch_internals.has_function, with_functions))
    assert torch_internals.inner_schedulers(schedulers.ChainedScheduler([plain])) == [plain]
    assert torch_internals.inner_schedulers(schedulers.SequentialLR(optimizer, [plain], [])) == [plain]


def _with_a_group(rank):
    sharded = DTensor.from_local(torch.zeros(2, device=device()), init_device_mesh(device().type, (1,)), [Shard(0)])
    torch_internals.set_local_shard(sharded, torch.ones(2))
    assert sharded.to_local().tolist() == torch_internals.local_shard(sharded).tolist() == [1, 1]


def test_a_dtensors_shard(ranks):
    ranks.run(1, _with_a_group)


def test_the_entry_to_compiled_code():
    assert of_the_check.is_compiled_call(torch.compile(lambda: 0, backend="eager").__code__)
    assert not of_the_check.is_compiled_call(torch.compiler.disable(lambda: 0).__code__)
    assert not of_the_check.is_compiled_call(test_the_entry_to_compiled_code.__code__)


def test_a_function_that_is_never_compiled():
    seen = []
    note = of_the_check.never_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: (x + 1, note()), backend="eager")(torch.ones(1))
    assert seen == [False]
    assert of_the_check.has_compiled()


def test_module_contents():
    layer = nn.BatchNorm1d(1)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    contents = of_the_check.module_contents(layer)
    assert contents.saved.keys() == layer.state_dict().keys()
    assert list(contents.unsaved_buffers) == ["cache"]
    assert "momentum" in contents.attributes
    assert "training" not in contents.attributes


def test_thread_pools_still_work_in_the_exit_hook():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from dt_ckpt._mirror.python_internals import before_thread_pools_close
        before_thread_pools_close(lambda: ThreadPoolExecutor().submit(print, "ran").result())
    """
    assert python(source) == "ran\n"


def test_flatten():
    assert torch_internals.flatten([torch.ones(1, 2), torch.zeros(())]).tolist() == [1, 1, 0]


def test_a_modules_own_tables():
    layer = nn.Sequential(norm := nn.BatchNorm1d(1))
    norm.register_buffer("cache", None, persistent=False)
    norm.register_forward_hook(print)
    assert of_files.own_children(layer) == {"0": norm}
    assert list(torch_internals.own_parameters(norm)) == ["weight", "bias"]
    assert torch_internals.unsaved_buffer_names(norm) == {"cache"} < torch_internals.own_buffers(norm).keys()
    assert (torch_internals.count_hooks(layer), torch_internals.count_hooks(norm)) == (0, 1)


def test_the_names_that_every_module_and_every_optimizer_has():
    assert all(map(torch_internals.is_modules_own, [*vars(nn.Module()), "state_dict"]))
    own = vars(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert all(torch_internals.is_optimizers_own(name) for name, value in own.items() if type(value) is not bool)
    assert not torch_internals.is_modules_own("sigma") and not torch_internals.is_optimizers_own("sigma")


def test_the_write_count():
    before = torch_internals.write_count(tensor := torch.zeros(1))
    assert torch_internals.write_count(tensor.add_(1)) == before + 1
