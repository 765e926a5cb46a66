"""A classic epoch loop that resumes exactly: python train_epochs.py runs/epochs, or the same under torchrun.

It classifies scikit-learn's copy of E. Alpaydin and C. Kaynak's handwritten digits (UCI Machine Learning Repository).
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

SEED, EPOCHS, PATIENCE = 0, 30, 3


class Noisy(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, labels = self.tensors
        return images[index] + 0.1 * torch.randn(64), labels[index]


def main(out: str) -> None:
    dt_rand.seed_everything(SEED, deterministic=True)
    device = dt_dist.init().device
    data, targets = load_digits(return_X_y=True)
    images, labels = torch.tensor(data, dtype=torch.float32) / 16, torch.tensor(targets)
    train = Noisy(images[:1500], labels[:1500])
    loader = dt_rand.ResumableLoader(DataLoader(train, 50, sampler=DistributedSampler(train)))

    net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)).to(device)
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    model = dt_dist.ddp(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    progress = {"best": float("inf"), "bad_epochs": 0}
    state = {"model": model, "ema": ema, "optimizer": optimizer, "plateau": plateau, "progress": progress}

    with dt_ckpt.Checkpointer(out, state | {"loader": loader}, keep_last=2, keep_best=1) as ckpt:
        step = ckpt.resume()
        for epoch in range(loader.epoch, EPOCHS):
            if progress["bad_epochs"] >= PATIENCE:  # tested first, so that a run which has stopped stays so
                break
            for x, y in loader:  # the rest of this epoch
                nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                ema.update_parameters(net)
                step += 1
                if step % 10 == 0:
                    ckpt.save(step)

            dt_dist.broadcast_tensors(ema)  # BatchNorm's statistics differ by rank, and all must get one loss
            with torch.no_grad():
                loss = nn.functional.cross_entropy(ema(images[1500:].to(device)), labels[1500:].to(device)).item()
            plateau.step(loss)
            progress["bad_epochs"] = 0 if loss < progress["best"] else progress["bad_epochs"] + 1
            progress["best"] = min(loss, progress["best"])
            dt_log.print0(f"epoch {epoch}: held-out loss {loss:.4f}")
            ckpt.save(step, metric=loss)
        dt_log.print0(f"best: {ckpt.best}")


if __name__ == "__main__":
    main(sys.argv[1])
