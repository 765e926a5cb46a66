"""A script that saves and resumes in the usual way, and forgets the usual things. It is here for dt-ckpt check."""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
data = torch.randn(1000, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters())
start, best_loss = 0, math.inf

if args.resume:
    checkpoint = torch.load(args.out / "last.pt")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    start = checkpoint["step"]

for step in range(start, 50):
    batch = data[torch.randint(1000, (32,))]
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    best_loss = min(best_loss, loss.item())
    if (step + 1) % 10 == 0:
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(checkpoint, args.out / "last.pt")
