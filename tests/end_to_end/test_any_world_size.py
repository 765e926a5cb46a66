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
            for tokens in dt_dist.accumulate(model, parts, seed=0, step=step, merge={"mean": "first"}):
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


class Trainer:
    def __init__(self):
        self.model = nn.Linear(1, 1)

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def _two_runs(rank, out):
    """Only the first uses accumulate. Each gives the draw that follows its resume."""
    draws = []
    for name in ("accumulated", "plain"):
        torch.manual_seed(0)
        trainer = Trainer()
        with dt_ckpt.Checkpointer(out / name, {"trainer": trainer}) as ckpt:
            step = ckpt.resume()
            draws.append(torch.rand(()).item())
            for x in dt_dist.accumulate(trainer.model, [torch.ones(1)], seed=0, step=step) if name != "plain" else ():
                trainer.model(x).backward()
            trainer.model.zero_grad()
            ckpt.save(step + 1)
    return draws


def test_only_the_run_that_uses_accumulate_counts_as_one_for_any_world_size(ranks, tmp_path):
    ranks.run(1, _two_runs, tmp_path)
    first, second = ranks.outcomes(2, _two_runs, tmp_path)
    assert [a == b for a, b in zip(first.value, second.value, strict=True)] == [True, False]
    assert first.output.count("world size 1 -> 2") == 1
