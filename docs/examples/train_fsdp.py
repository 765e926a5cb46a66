"""A sharded model that saves in the background and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 train_fsdp.py runs/fsdp 20
torchrun --standalone --nproc-per-node 3 train_fsdp.py runs/fsdp 40
"""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

out, total = sys.argv[1], int(sys.argv[2])
world = dt_dist.init()
dt_rand.seed_everything(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.GELU(), torch.nn.Linear(256, 16)).to(world.device)
fully_shard(model, mesh=init_device_mesh(world.device.type, (world.world_size,)))
optimizer = torch.optim.AdamW(model.parameters())  # after sharding
data, meters = torch.randn(600, 16), dt_log.MetricLogger()
state = {"model": model, "optimizer": optimizer, "meters": meters}

with dt_ckpt.Checkpointer(out, state, keep_last=2, background=True) as ckpt:
    start = ckpt.resume()
    loader = dt_rand.step_loader(data, 24, seed=0, start_step=start)
    for step, batch in meters.track(loader, start=start, total=total, every=10, sync=True):
        batch = batch.to(world.device)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        meters.update(loss=loss)
        if (step + 1) % 10 == 0 or step + 1 == total:
            ckpt.save(step + 1)
