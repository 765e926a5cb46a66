"""Train a small class-conditional diffusion model on handwritten digits. Kill it at any time and run it again.

    python train_digits.py --out runs/digits
    torchrun --standalone --nproc-per-node 2 train_digits.py --out runs/digits

The weights are the same on any number of ranks, up to the number of microbatches.

The data is the 1,797 images of E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (UCI Machine
Learning Repository, 1998) that ship in scikit-learn.
"""

import argparse
import hashlib
import math
import sys
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dt_ckpt
import dt_cli_parse
import dt_dist
import dt_log
import dt_rand

HELD_OUT = 197


class Digits(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Flat images in [-1, 1] with their labels. The augmentation draws from torch's global RNG, as yours may."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index] + 0.02 * torch.randn(64), self.labels[index]


class Denoiser(nn.Module):
    """A residual MLP that predicts the clean image from a noisy one, the noise level and the label."""

    def __init__(self, dropout: float, width: int = 128) -> None:
        super().__init__()
        self.image, self.level, self.label = nn.Linear(64, width), nn.Linear(8, width), nn.Embedding(10, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Dropout(dropout), nn.Linear(width, width)
            )
            for _ in range(2)
        )
        self.out = nn.Linear(width, 64)

    def forward(self, noisy: Tensor, level: Tensor, labels: Tensor) -> Tensor:
        waves = torch.cos(level * math.pi * torch.arange(1, 9, device=level.device))
        condition = self.level(waves) + self.label(labels)
        hidden = self.image(noisy)
        for block in self.blocks:
            hidden = hidden + block(hidden + condition)
        clean: Tensor = self.out(hidden)
        return clean


def mix(clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    """Level 0 is the image and level 1 pure noise."""
    return torch.cos(level * math.pi / 2) * clean + torch.sin(level * math.pi / 2) * noise


def diffusion_loss(model: nn.Module, images: Tensor, labels: Tensor, ids: Tensor, seed: int, step: int) -> Tensor:
    """The noise depends on (seed, step, sample id), and not on which rank has the sample."""
    level = dt_rand.KeyedNoise(seed, "level").rand(ids, (1,), step=step)
    noise = dt_rand.KeyedNoise(seed, "noise").randn(ids, (64,), step=step)
    return nn.functional.mse_loss(model(mix(images, noise, level), level, labels), images)


@torch.no_grad()
def held_out_loss(model: nn.Module, images: Tensor, labels: Tensor, seed: int) -> float:
    """Exact: every sample counts once, although the ranks' shares are uneven."""
    meters = dt_log.MetricLogger()
    for ids in dt_dist.shard(torch.arange(len(images), device=images.device)).split(64):
        meters.update_weighted(len(ids), loss=diffusion_loss(model, images[ids], labels[ids], ids, seed + 1, 0))
    return meters.reduce()["loss"]


@torch.no_grad()
def sample(model: nn.Module, seeds: list[int], device: torch.device, steps: int = 50) -> Tensor:
    """Images in [0, 1]. Seed s draws the digit s % 10, from the same noise in any batch."""
    generator = dt_rand.StackedRandomGenerator(device, seeds, draw_on_cpu=True)
    labels = torch.tensor([seed % 10 for seed in seeds], device=device)
    clean = torch.zeros(len(seeds), 64, device=device)
    for index in range(steps, 0, -1):
        level = torch.full((len(seeds), 1), index / steps, device=device)
        clean = model(mix(clean, generator.randn_like(clean), level), level, labels).clamp(-1, 1)
    return (clean.view(-1, 1, 8, 8).cpu() + 1) / 2


def save_grid(images: Tensor, path: Path) -> None:
    sheet = Image.new("L", (10 * 10, 10 * math.ceil(len(images) / 10)), 255)
    for index, image in enumerate(images):
        sheet.paste(Image.fromarray((255 - 255 * image[0]).byte().numpy()), (index % 10 * 10 + 1, index // 10 * 10 + 1))
    sheet.resize((sheet.width * 5, sheet.height * 5), Image.Resampling.NEAREST).save(path)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/digits"), help="the run's folder")
    parser.add_argument("--steps", type=dt_cli_parse.parse_count, default="1k", help="raise it to extend a run")
    parser.add_argument("--save-every", type=dt_cli_parse.parse_count, default=200)
    parser.add_argument("--log-every", type=dt_cli_parse.parse_count, default=50)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks")
    parser.add_argument("--microbatches", type=int, default=4, help="per step, over all ranks")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--workers", type=int, default=0, help="loader workers per rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=dt_cli_parse.parse_int_list, default="0-63", help="the samples to draw")
    parser.add_argument("--time-limit", type=dt_cli_parse.optional(dt_cli_parse.parse_duration), help="like 1h30m")
    parser.add_argument("--backend", help="nccl or gloo (default: nccl where there is a GPU)")
    args = parser.parse_args()
    if min(args.steps, args.save_every, args.log_every, len(args.seeds)) < 1:
        parser.error("--steps, --save-every and --log-every must be 1 or more, and --seeds must not be empty")
    return args


def main() -> None:
    args = parse_args()
    dt_log.capture(args.out)  # everything printed also lands in out/rank<N>.log
    torch.set_num_threads(1)  # sums on a CPU depend on it, and each launcher has its own default
    dt_rand.seed_everything(args.seed, deterministic=True)  # the same weights on every rank
    world = dt_dist.init(args.backend)  # python, torchrun, srun or mpirun

    data, targets = load_digits(return_X_y=True)
    images, labels = torch.tensor(data, dtype=torch.float32) / 8 - 1, torch.tensor(targets)
    dataset = Digits(images[:-HELD_OUT], labels[:-HELD_OUT])
    held_out = images[-HELD_OUT:].to(world.device), labels[-HELD_OUT:].to(world.device)

    model = Denoiser(args.dropout).to(world.device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    meters = dt_log.MetricLogger()
    ckpt = dt_ckpt.Checkpointer(
        args.out,
        {"model": model, "ema": ema, "optimizer": optimizer, "schedule": schedule, "meters": meters},
        config={name: getattr(args, name) for name in ("seed", "steps", "batch_size", "microbatches", "dropout")},
        keep_last=3,
        background=True,
    )
    start = ckpt.resume(allow_changed=["steps"], keep_settings=["schedule"])  # 0 on a new run
    dt_log.print0(f"starting at step {start} on {world.world_size} rank(s)")
    board = dt_log.TensorBoardWriter(args.out)
    meters.add_writer(board)
    meters.add_writer(dt_log.JsonlWriter(args.out / "metrics.jsonl"))
    loader = dt_rand.step_loader(
        dataset,
        args.batch_size,
        seed=args.seed,
        start_step=start,
        microbatches=args.microbatches,
        with_index=True,
        num_workers=args.workers,
        worker_init_fn=dt_dist.shield_worker,
    )

    with ckpt, dt_dist.Preemption(time_limit=args.time_limit) as preemption:
        for step, parts in meters.track(loader, start=start, total=args.steps, every=args.log_every, sync=True):
            for ids, batch in dt_dist.accumulate(model, parts, seed=args.seed, step=step):
                x, y, ids = (tensor.to(world.device) for tensor in (*batch, ids))
                loss = diffusion_loss(model, x, y, ids, args.seed, step)
                loss.backward()
                meters.update(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            ema.update_parameters(model)
            meters.update(lr=schedule.get_last_lr()[0])

            due = (step + 1) % args.save_every == 0 or step + 1 == args.steps
            if due:  # before the save, so that a resumed run has no gap here
                board.write(step + 1, {"held_out_loss": held_out_loss(ema, *held_out, args.seed)})
            stop = preemption.should_stop()
            if stop or due:
                ckpt.save(step + 1)
            if stop:
                dt_log.print0(f"stopped at step {step + 1}")
                sys.exit(75)  # not finished: run me again

    dt_log.print0(f"held-out loss: {held_out_loss(ema, *held_out, args.seed):.6f}")
    if dt_dist.is_main():
        samples = sample(ema, args.seeds, world.device)
        board.image(args.steps, "samples", samples)
        save_grid(samples, args.out / "samples.png")
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in (*model.parameters(), *ema.parameters()))
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main()
