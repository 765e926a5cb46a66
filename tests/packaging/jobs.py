"""The core job of each package, as a program. It runs in an empty folder, and uses the package under its usual name."""

import sys
from typing import NamedTuple


class Job(NamedTuple):
    package: str
    folders: list[str]  # beside _core
    program: str


JOBS = {
    "`seed_everything`, `StackedRandomGenerator`": Job(
        "dt_rand",
        [],
        """
        import torch
        dt_rand.seed_everything(0)
        first = torch.rand(1)
        dt_rand.seed_everything(0)
        assert torch.rand(1) == first
        rows = dt_rand.StackedRandomGenerator("cpu", [3, 4]).randn((2, 5))
        assert torch.equal(rows[1], torch.randn(5, generator=torch.Generator().manual_seed(4)))
        """,
    ),
    "`init`, `barrier`, `broadcast_tensors`": Job(
        "dt_dist",
        [],
        """
        import torch
        tensor = torch.full((3,), dt_dist.init("gloo").rank + 1)
        dt_dist.barrier()
        dt_dist.broadcast_tensors([tensor])
        assert tensor.tolist() == [1, 1, 1]
        """,
    ),
    "`route_print`, `Tee`, `MetricLogger`, `TensorBoardWriter`": Job(
        "dt_log",
        [],
        """
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        with dt_log.route_print(), dt_log.Tee("log.txt"), dt_log.TensorBoardWriter("events") as board:
            meters = dt_log.MetricLogger()
            meters.add_writer(board)
            for step, loss in meters.track([1.0, 3.0], sync=True):
                meters.update(loss=loss)
        with open("log.txt") as log:
            assert "step 2/2  loss 2" in log.read()
        assert [event.value for event in EventAccumulator("events").Reload().Scalars("loss")] == [2]
        """,
    ),
    "`download`, `file_hash`, `latest`": Job(
        "dt_ckpt",
        ["_download"],
        """
        import hashlib
        from tests.server import Server
        with Server(b"weights") as server:
            dt_ckpt.download(server.url, "models/model_7.pt")
        step, path = dt_ckpt.latest("models")
        assert (step, dt_ckpt.file_hash(path)) == (7, hashlib.sha256(b"weights").hexdigest())
        """,
    ),
    "`Checkpointer` on one file": Job(
        "dt_ckpt",
        ["_checkpointer", "_torch_files"],
        """
        import torch
        for start in range(2):
            model = torch.nn.Linear(1, 1)
            with dt_ckpt.Checkpointer("run", {"model": model}, background=True, keep_last=1) as ckpt:
                assert ckpt.resume() == start
                assert (model.bias.item() == 5) == (start == 1)
                model.bias.data.fill_(5)
                ckpt.save(start + 1)
        """,
    ),
}


def loaded_files(package):
    return {module.__file__ for name, module in sys.modules.items() if f"{name}.".startswith(f"{package.__name__}.")}
