"""PPO on CartPole, with the environments in the checkpoint: python train_ppo.py runs/ppo [updates].

A kill in the middle of an episode changes nothing. It needs gymnasium: pip install gymnasium.
"""

import collections
import sys

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import dt_ckpt

ENVS, HORIZON, DISCOUNT, LAMBDA, CLIP = 4, 128, 0.99, 0.95, 0.2


class Actor:
    """The environments, and all else that lasts from one rollout to the next."""

    def __init__(self) -> None:
        self.envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
        self.observation = torch.as_tensor(self.envs.reset(seed=0)[0])
        self.running_returns = torch.zeros(ENVS)
        self.last_returns: collections.deque[float] = collections.deque([0.0], maxlen=20)

    @torch.no_grad()
    def roll_out(self, policy: nn.Module) -> list[Tensor]:
        rows = []
        for _ in range(HORIZON):
            choices = Categorical(logits=policy(self.observation))
            action = choices.sample()
            observation, reward, terminated, truncated, _ = map(_as_tensor, self.envs.step(action.numpy()))
            done = terminated | truncated
            rows.append((self.observation, action, choices.log_prob(action), reward.float(), done))
            self.observation = observation
            self.running_returns += reward
            self.last_returns.extend(self.running_returns[done].tolist())
            self.running_returns[done] = 0
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _as_tensor(part: object) -> Tensor:
    return torch.empty(0) if isinstance(part, dict) else torch.tensor(part)


def advantages_of(rewards: Tensor, done: Tensor, values: Tensor) -> Tensor:
    """Generalized advantage estimation. ``values`` has one more row than the others."""
    advantages = torch.zeros_like(values)
    for time in reversed(range(HORIZON)):
        future = DISCOUNT * (values[time + 1] + LAMBDA * advantages[time + 1])
        advantages[time] = rewards[time] + future * ~done[time] - values[time]
    return advantages[:-1]


def main(out: str, updates: int) -> None:
    torch.manual_seed(0)
    policy, critic = (nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, size)) for size in (2, 1))
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=2e-3)
    actor = Actor()
    state = {"policy": policy, "critic": critic, "optimizer": optimizer, "actor": actor}

    with dt_ckpt.Checkpointer(out, state, keep_last=2) as ckpt:
        for update in range(ckpt.resume(), updates):
            observations, actions, old_log_probs, rewards, done = actor.roll_out(policy)
            values = critic(torch.cat([observations, actor.observation[None]])).detach()[..., 0]
            advantages = advantages_of(rewards, done, values)
            targets, advantages = advantages + values[:-1], (advantages - advantages.mean()) / advantages.std()
            for times in torch.cat([torch.randperm(HORIZON) for _ in range(4)]).split(32):
                log_probs = Categorical(logits=policy(observations[times])).log_prob(actions[times])
                ratio = (log_probs - old_log_probs[times]).exp()
                gain = torch.min(ratio * advantages[times], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[times])
                error = critic(observations[times])[..., 0] - targets[times]
                optimizer.zero_grad()
                (0.5 * error.square().mean() - gain.mean()).backward()
                optimizer.step()
            print(f"update {update + 1}: mean return {sum(actor.last_returns) / len(actor.last_returns):.1f}")
            ckpt.save(update + 1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 60)
