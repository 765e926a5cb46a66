"""Pretrain a small language model on text files that it shuffles, tokenises and packs as it goes.

    python train_stream.py runs/stream
    torchrun --standalone --nproc-per-node 3 train_stream.py runs/stream

Kill it and run it again on 1 to 4 ranks: the weights are the same. The text is Python's own standard library.
"""

import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

SEED, STEPS, CONTEXT = 0, 60, 32
END = 256  # the token between two paragraphs. The others are bytes.


def read(file: Path) -> Iterator[Tensor]:
    paragraphs = file.read_bytes().split(b"\n\n")
    random.shuffle(paragraphs)
    tokens: list[int] = []
    for paragraph in paragraphs:
        tokens += [*paragraph, END]
        while len(tokens) > CONTEXT:
            yield torch.tensor(tokens[: CONTEXT + 1])
            del tokens[:CONTEXT]


class LanguageModel(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.token, self.place = nn.Embedding(END + 1, width), nn.Parameter(torch.zeros(CONTEXT, width))
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, END + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        logits: Tensor = self.head(self.layer(self.token(tokens) + self.place, mask, is_causal=True))
        return logits


def main(out: Path) -> None:
    torch.set_num_threads(1)  # sums on a CPU depend on it, and each launcher has its own default
    dt_rand.seed_everything(SEED, deterministic=True)
    device = dt_dist.init().device
    files = sorted(Path(sysconfig.get_path("stdlib"), "email").glob("**/*.py"))
    stream = dt_rand.Stream(files, read, lanes=8)
    loader = dt_rand.step_loader(stream, 32, seed=SEED, microbatches=4, num_workers=1)
    model = LanguageModel().to(device)
    optimizer, meters = torch.optim.AdamW(model.parameters(), lr=3e-3), dt_log.MetricLogger()
    state = {"model": model, "optimizer": optimizer, "loader": loader, "meters": meters}

    with dt_ckpt.Checkpointer(out, state, keep_last=2) as ckpt:
        for step, parts in meters.track(loader, start=ckpt.resume(), total=STEPS, every=20, sync=True):
            for part in dt_dist.accumulate(model, parts, seed=SEED, step=step):
                tokens = part.to(device)
                loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
                loss.backward()
                meters.update(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
            if (step + 1) % 20 == 0:
                ckpt.save(step + 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
