"""dt-log, dt-ckpt and dt-rand under a group, a model and an optimizer that Hugging Face Accelerate made."""

import pytest
import torch

import dt_ckpt
import dt_log
import dt_rand


def _train(rank, folder, total, backend):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=backend == "gloo")
    dt_rand.seed_everything(0)
    net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    meters = dt_log.MetricLogger()
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}, per_rank={"meters": meters}) as ckpt:
        start = ckpt.resume()
        loader = dt_rand.step_loader(torch.arange(20.0)[:, None], 4, seed=0, start_step=start)
        for step, batch in meters.track(loader, start=start, total=total, every=3, sync=True):
            dt_rand.seed_step(0, step)
            loss = model(batch.to(accelerator.device)).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            meters.update(loss=loss)
            ckpt.save(step + 1)
    return meters.reduce(), [parameter.tolist() for parameter in net.parameters()], dt_rand.seed_everything(None)


def test_exact_resume(ranks, tmp_path):
    unbroken, _, resumed = (
        ranks.run(2, _train, tmp_path / name, total, ranks.backend, group=False)
        for name, total in [("a", 8), ("b", 3), ("b", 8)]
    )
    assert resumed[0] == resumed[1]
    assert resumed[0][:2] == unbroken[0][:2]
    assert list(torch.load(tmp_path / "b" / "step-00000008.pt")["model"]) == [
        "0.weight",
        "0.bias",
        "2.weight",
        "2.bias",
    ]


def _rates(rank, folder, stop, lr, keep_settings):
    from accelerate import Accelerator

    net = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, schedule = Accelerator(cpu=True).prepare(net, optimizer, schedule)
    rates = []
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer, "schedule": schedule}) as ckpt:
        for step in range(ckpt.resume(keep_settings=keep_settings), stop):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
            ckpt.save(step + 1)
    return rates


@pytest.mark.parametrize("name", ["optimizer", "schedule"])
def test_a_new_learning_rate_for_a_prepared_optimizer_and_scheduler(ranks, tmp_path, name):
    def train(*arguments):
        return ranks.over_gloo().outcomes(1, _rates, tmp_path, *arguments, group=False)[0]

    assert train(2, 1.0, []).value == [1, 0.5]
    assert "keep_settings=['optimizer']" in train(4, 8.0, []).error
    assert train(4, 8.0, [name]).value == [2, 1]
    assert train(5, 8.0, [name]).value == [0.5]
