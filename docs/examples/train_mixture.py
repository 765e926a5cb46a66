"""A small language model on a mixture of token files: python train_mixture.py runs/mixture, or under torchrun.

The tokens are the bytes of Python's own standard library: its code, and the help texts in pydoc_data.
"""

import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

SEED, STEPS, CONTEXT = 0, 200, 32
BATCH_SIZE = {0: 12, 50: 24}
WEIGHTS = {0: {"code": 3, "prose": 1}, 120: {"code": 1, "prose": 1}}
FILES = {"code": "[a-c]*.py", "prose": "pydoc_data/topics.py"}


def write_token_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, pattern in FILES.items():
        text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob(pattern)))
        np.frombuffer(text, np.uint8).astype(np.uint16).tofile(folder / f"{name}.bin")


class Windows:
    """A token file, cut into pieces that overlap by one token."""

    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, mode="r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1].astype(np.int64))


class LanguageModel(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.token, self.place = nn.Embedding(256, width), nn.Parameter(torch.zeros(CONTEXT, width))
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        logits: Tensor = self.head(self.layer(self.token(tokens) + self.place, mask, is_causal=True))
        return logits


def main(out: Path) -> None:
    dt_rand.seed_everything(SEED, deterministic=True)
    device = dt_dist.init().device
    dt_dist.run_on_main(write_token_files, out / "tokens")
    mixture = dt_rand.Mixture({name: Windows(out / "tokens" / f"{name}.bin") for name in FILES}, WEIGHTS)
    model = dt_dist.ddp(LanguageModel().to(device))
    optimizer, meters = torch.optim.AdamW(model.parameters(), lr=3e-3), dt_log.MetricLogger()
    state = {"model": model, "optimizer": optimizer, "meters": meters}

    with dt_ckpt.Checkpointer(out, state, keep_last=2) as ckpt:
        start = ckpt.resume()
        loader = dt_rand.step_loader(mixture, BATCH_SIZE, seed=SEED, start_step=start)
        for step, batch in meters.track(loader, start=start, total=STEPS, every=50, sync=True):
            dt_rand.seed_step(SEED, step)
            tokens = batch.to(device)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            meters.update(loss=loss)
            if (step + 1) % 20 == 0:
                ckpt.save(step + 1)
    dt_log.print0(f"windows seen: {mixture.counts(STEPS, BATCH_SIZE)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
