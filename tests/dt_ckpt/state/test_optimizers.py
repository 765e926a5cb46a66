"""Optimizers and schedulers resume to the same bits."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import lr_scheduler

import dt_ckpt
from dt_ckpt import Checkpointer
from dt_ckpt._commands.inspection import differences

from ...ranks import device, needs_fsdp, zero

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def subclasses_in(module, base):
    classes = (value for name, value in vars(module).items() if inspect.isclass(value) and not name.startswith("_"))
    return {kind.__name__: kind for kind in classes if issubclass(kind, base) and kind is not base}


OPTIMIZERS = subclasses_in(optim, optim.Optimizer)
OPTIONS = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}, "RMSprop": {"momentum": 0.5, "centered": True}}
SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda o: [lambda step: 1 / (1 + step)],
    "MultiplicativeLR": lambda o: [lambda step: 0.9],
    "StepLR": lambda o: [2],
    "MultiStepLR": lambda o: [[2, 5]],
    "ConstantLR": lambda o: [0.5, 5],
    "LinearLR": lambda o: [0.5],
    "ExponentialLR": lambda o: [0.9],
    "PolynomialLR": lambda o: [9],
    "CosineAnnealingLR": lambda o: [9],
    "CosineAnnealingWarmRestarts": lambda o: [2, 2],
    "CyclicLR": lambda o: [0.01, 0.1, 3],
    "OneCycleLR": lambda o: [0.1, 20],
    "ReduceLROnPlateau": lambda o: ["max", 0.5, 1],
    "SequentialLR": lambda o: [[lr_scheduler.LinearLR(o, 0.1), lr_scheduler.CosineAnnealingLR(o, 9)], [4]],
}
SCHEDULERS = subclasses_in(lr_scheduler, lr_scheduler.LRScheduler)


def make_scheduler(name, optimizer):
    if name == "ChainedScheduler":
        return lr_scheduler.ChainedScheduler([make_scheduler(part, optimizer) for part in ("LinearLR", "StepLR")])
    return SCHEDULERS[name](optimizer, *SCHEDULER_ARGUMENTS[name](optimizer))


class KeepsFloat32Moments(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("mode", "plain text")
            assert state["mode"] == "plain text"
            state.setdefault("master", parameter.detach().float().clone()).sub_(parameter.grad.float() * 1e-3)
            parameter.detach().copy_(state["master"])
        return loss


def train(folder, stop, dtype, make_optimizer, make_schedule=None, sparse=False, **resume_options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 8, sparse=sparse))
    if not sparse:
        model.append(nn.Linear(8, 4, bias=False))
    state = {"model": model.to(dtype), "optimizer": (optimizer := make_optimizer(model.parameters()))}
    if make_schedule:
        state["schedule"] = make_schedule(optimizer)
    with Checkpointer(folder, state) as ckpt:
        for step in range(ckpt.resume(**resume_options), stop):

            def closure(step=step):
                optimizer.zero_grad()
                loss = (model(torch.tensor([step % 6, 1, 2])) - 1).square().mean()
                loss.backward()
                return loss

            loss = optimizer.step(closure)
            if make_schedule:
                plateau = isinstance(state["schedule"], lr_scheduler.ReduceLROnPlateau)
                state["schedule"].step(*[loss.item()] * plateau)
            ckpt.save(step + 1)


def assert_resumes_exactly(folder, *args, **options):
    train(folder / "unbroken", 8, *args, **options)
    for stop in (1, 3, 8):
        train(folder / "resumed", stop, *args, **options)
    assert differences(*(last(folder / name) for name in ("unbroken", "resumed")))["first"] is None
    assert last(folder / "resumed")["model"]["0.weight"].isfinite().all()


def last(folder):
    return torch.load(dt_ckpt.latest(folder).path, weights_only=True)


@DTYPES
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(tmp_path, name, dtype):
    def make(parameters):
        return OPTIMIZERS[name](parameters, lr=0.05, **OPTIONS.get(name, {}))

    assert_resumes_exactly(tmp_path, dtype, make, sparse=name == "SparseAdam")


@DTYPES
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("keep_settings", [[], ["schedule"]], ids=["plain", "keep_settings"])
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.6's SequentialLR passes it itself
def test_every_scheduler(tmp_path, name, dtype, keep_settings):
    assert_resumes_exactly(tmp_path, dtype, optim.NAdam, lambda o: make_scheduler(name, o), keep_settings=keep_settings)


def test_float32_state_for_bf16_parameters(tmp_path):
    assert_resumes_exactly(tmp_path, torch.bfloat16, lambda parameters: KeepsFloat32Moments(parameters, 0.1))


def test_a_model_that_has_changed_its_dtype_gets_moments_that_fit(tmp_path):
    train(tmp_path, 2, torch.float32, optim.Adam)
    train(tmp_path, 4, torch.bfloat16, optim.Adam)
    assert last(tmp_path)["model"]["0.weight"].dtype == torch.bfloat16
    assert last(tmp_path)["optimizer"]["state"][0]["exp_avg"].dtype == torch.bfloat16


def test_a_tensor_rate_stays_the_users_tensor(tmp_path):
    def build():
        rate = torch.tensor(0.5)
        return rate, optim.Adam([nn.Parameter(torch.ones(1))], lr=rate)

    rate, optimizer = build()
    with Checkpointer(tmp_path, {"optimizer": optimizer}) as ckpt:
        rate.fill_(0.25)
        ckpt.save(1)
    rate, optimizer = build()
    Checkpointer(tmp_path, {"optimizer": optimizer}).resume()
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.25


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_module_and_its_optimizer(tmp_path):
    def run(folder, stop):
        torch.manual_seed(0)
        model = nn.LazyLinear(2)
        optimizer = optim.AdamW(model.parameters())
        with Checkpointer(folder, {"optimizer": optimizer, "model": model}) as ckpt:
            for step in range(ckpt.resume(), stop):
                optimizer.zero_grad()
                model(torch.ones(3) * step).square().sum().backward()
                optimizer.step()
                ckpt.save(step + 1)
        return model.weight.tolist()

    run(tmp_path / "resumed", 2)
    assert run(tmp_path / "resumed", 4) == run(tmp_path / "unbroken", 4)


def _zero(rank, folder, stop, background):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).to(device(), torch.bfloat16)
    model = nn.parallel.DistributedDataParallel(net)
    groups = [{"params": list(net[:2].parameters())}, {"params": list(net[2].parameters()), "lr": 0.02}]
    optimizer = zero(groups, optim.NAdam, lr=0.01)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    with Checkpointer(
        folder, {"model": model, "optimizer": optimizer, "schedule": schedule}, background=background
    ) as ckpt:
        for step in range(ckpt.resume(), stop):
            optimizer.zero_grad()
            model(torch.full((1, 4), step + rank).to(net[0].weight)).square().sum().backward()
            optimizer.step()
            schedule.step()
            ckpt.save(step + 1)
    numbers = {parameter: number for number, parameter in enumerate(net.parameters())}
    own_state = {
        numbers[p]: {key: t.tolist() for key, t in state.items()} for p, state in optimizer.optim.state.items()
    }
    return [parameter.tolist() for parameter in net.parameters()], own_state


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_zero_resumes_exactly_and_loads_on_three_ranks(ranks, tmp_path, background):
    def whole(results):
        assert sum(len(own_state) for _, own_state in results) == 6  # each parameter's state is on one rank only
        return results[0][0], {number: state for _, own_state in results for number, state in own_state.items()}

    unbroken = ranks.run(2, _zero, tmp_path / "a", 5, background)
    ranks.run(2, _zero, tmp_path / "b", 2, background)
    assert ranks.run(2, _zero, tmp_path / "b", 5, background) == unbroken
    assert list(last(tmp_path / "b")["optimizer"]["state"]) == list(range(6))
    assert whole(ranks.run(3, _zero, tmp_path / "b", 5, background)) == whole(unbroken)
    ranks.run(3, _zero, tmp_path / "b", 6, background)


def _mixed_precision(rank, folder, stop):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 3)).to(device())
    options = {
        "mesh": init_device_mesh(device().type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
    }
    for part in (model[0], model):
        fully_shard(part, **options)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    ema = {name: parameter.detach() for name, parameter in model.named_parameters()}
    state = {"nets": {"model": model, "optimizer": optimizer}, "ema": ema}
    with Checkpointer(folder, state, background=True) as ckpt:
        for step in range(ckpt.resume(), stop):
            optimizer.zero_grad()
            model(torch.full((2, 5), step + rank / 3, device=device())).float().square().mean().backward()
            optimizer.step()
            for name, parameter in model.named_parameters():
                ema[name] = 0.9 * ema[name] + 0.1 * parameter.detach()
            ckpt.save(step + 1)
    return [tensor.full_tensor().tolist() for tensor in (*model.parameters(), *ema.values())]


def test_fsdp_with_mixed_precision_and_an_ema_that_starts_as_its_weights(ranks, tmp_path):
    needs_fsdp(ranks)
    size = ranks.fit(2)
    unbroken = ranks.run(size, _mixed_precision, tmp_path / "a", 5)
    ranks.run(size, _mixed_precision, tmp_path / "b", 3)
    assert ranks.run(size, _mixed_precision, tmp_path / "b", 5) == unbroken
