"""A run that is killed, and resumed at another world size each time."""

import os
import signal

import torch
from torch import nn

import dt_ckpt
import dt_dist
import dt_rand

from ..dt_dist.test_accumulate import Net, hash_of
from ..ranks import device


class Sentences:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randint(11, (2 + index % 4,))


def pad_and_mask(samples):
    tokens = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return tokens * (torch.rand(tokens.shape) > 0.1)


def _train(rank, out, killed_at, workers):
    dt_rand.seed_everything(0)
    model = Net().to(device())
    optimizer = torch.optim.AdamW(model.parameters())
    mixture = dt_rand.Mixture({"a": Sentences(), "b": Sentences()}, {0: {"a": 1, "b": 2}, 5: {"a": 1, "b": 0}})
    loader = dt_rand.step_loader(
        mixture, {0: 14, 4: 21}, seed=0, microbatches=7, collate_fn=pad_and_mask, num_workers=workers
    )
    with dt_ckpt.Checkpointer(out, {"model": model, "optimizer": optimizer, "loader": loader}) as ckpt:
        for step, parts in zip(range(ckpt.resume(), 12), loader, strict=False):
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            weight = 1 + torch.rand(())  # a draw outside the inner loop
            for tokens in dt_dist.accumulate(model, parts, seed=0, step=step):
                tokens = tokens.to(device())
                (weight * nn.functional.cross_entropy(model(tokens), tokens.flatten())).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            if step % 2:
                ckpt.save(step + 1)
    return hash_of(model, optimizer)


def test_it_ends_with_the_same_bits_and_says_nothing(ranks, tmp_path):
    [unbroken] = ranks.run(1, _train, tmp_path / "unbroken", None, 0)
    for size, killed_at, workers in [(2, 3, 0), (1, 5, 1), (5, 7, 0), (3, 11, 0)]:
        outcomes = ranks.outcomes(ranks.fit(size), _train, tmp_path / "killed", killed_at, workers, until_first=True)
        assert -signal.SIGKILL in [outcome.status for outcome in outcomes], outcomes
        assert not outcomes[0].output
    assert set(ranks.run(ranks.fit(4), _train, tmp_path / "killed", None, 0)) == {unbroken}
