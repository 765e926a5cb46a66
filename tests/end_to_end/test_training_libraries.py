"""Objects of privacy and reinforcement-learning libraries, and a trainer class, resume exactly as they are."""

import warnings

import numpy as np
import pytest
import requests
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dt_ckpt
import dt_rand

from ..dt_ckpt.state.test_as_they_are import assert_exact, descend, trace
from ..dt_ckpt.state.test_kinds import bytes_in
from ..server import Server

pytestmark = pytest.mark.optin("libraries")


def _opacus(rank, folder, has_schedule):
    from opacus import PrivacyEngine
    from opacus.schedulers import ExponentialNoise

    warnings.simplefilter("ignore")  # that its secure mode is off

    def build():
        engine, model = PrivacyEngine(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        data = DataLoader(TensorDataset(torch.randn(32, 4)), 8, generator=torch.Generator().manual_seed(2))
        model, optimizer, data = engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters()),
            data_loader=data,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            noise_generator=torch.Generator().manual_seed(1),
        )
        loader, schedule = dt_rand.ResumableLoader(data), ExponentialNoise(optimizer, gamma=0.9)

        def endless():
            while True:
                yield from loader

        def step_once(step, batches=endless()):  # noqa: B008
            loss = descend(model, optimizer, next(batches)[0])
            if has_schedule:
                schedule.step()
            return loss, model.state_dict()["_module.0.bias"].tolist(), list(engine.accountant.history)

        return {
            "model": model,
            "optimizer": optimizer,
            "loader": loader,
            "engine": engine,
            "noise": schedule,
        }, step_once

    assert_exact(folder, build, stops=(1, 4, 6, 10))


@pytest.mark.parametrize("has_schedule", [False, True])
def test_opacus_with_its_own_generator(ranks, tmp_path, has_schedule):
    ranks.run(1, _opacus, tmp_path, has_schedule)


def _vec_normalize(rank, folder):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    def build():
        env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2, seed=0), 2))
        env.action_space.seed(0)
        env.reset()

        def step_once(step):
            results = [env.step(np.array([env.action_space.sample() for _ in range(2)])) for _ in range(30)]
            return [(observation.tolist(), reward.tolist(), done.tolist()) for observation, reward, done, _ in results]

        return {"env": env}, step_once

    assert_exact(folder, build)


def test_stable_baselines_vec_normalize(ranks, tmp_path):
    ranks.run(1, _vec_normalize, tmp_path)


def _mujoco(rank, folder):
    import gymnasium as gym
    import mujoco

    def build():
        env = gym.make("HalfCheetah-v5")
        env.reset(seed=0)
        env.action_space.seed(0)
        return {"env": env}, lambda step: [env.step(env.action_space.sample())[0].tolist() for _ in range(20)]

    with pytest.raises(TypeError, match=r"add_safe_globals\(\[mujoco\._structs\.MjData\]\)"):
        trace(folder / "refused", 1, build)
    torch.serialization.add_safe_globals([mujoco._structs.MjData])
    assert_exact(folder, build)


def test_the_advice_for_a_simulator_in_c_works_at_once(ranks, tmp_path):
    ranks.run(1, _mujoco, tmp_path)


class Trainer:
    """Its dataset, its client and its model are attributes, and it is the state's only entry."""

    def __init__(self, token):
        import datasets
        import transformers

        rows = np.random.default_rng(0).integers(50, size=(20_000, 8))
        self.dataset = datasets.Dataset.from_dict({"input_ids": rows}).with_format("torch")
        self.loader = DataLoader(self.dataset, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
        self.client = requests.Session()
        self.client.headers["Authorization"], self.client.trust_env = token, False
        config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1, eos_token_id=0)
        self.model = transformers.GPT2LMHeadModel(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = transformers.get_linear_schedule_with_warmup(self.optimizer, 2, 10)
        self.tokens, self.losses = 0, []

    def step(self, url):
        tokens = next(iter(self.loader))["input_ids"]
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.tokens += tokens.numel()
        self.losses.append(loss.item())
        return self.tokens, list(self.losses), self.client.get(url, timeout=10).status_code


def _trainer(rank, folder, url):
    tokens = iter(f"secret-{number}" for number in range(99))

    def build():
        trainer = Trainer(token := next(tokens))

        def step_once(step):
            assert trainer.client.headers["Authorization"] == token
            return trainer.step(url)

        return {"trainer": trainer}, step_once

    assert_exact(folder, build)
    assert b"secret-" not in bytes_in(folder)
    assert dt_ckpt.latest(folder / "resumed").path.stat().st_size < 20_000 * 8


def test_a_trainer_that_holds_a_dataset_a_client_and_its_model(ranks, tmp_path):
    with Server() as server:
        ranks.run(1, _trainer, tmp_path, server.url)
