"""PufferLib's PPO with one shared policy on mpe2's simple_spread, with the work of PYTHON.

It has no centralized critic. Arguments, if given: workers, environments per batch, and threads.
"""

import json
import sys
import tempfile
from time import perf_counter
from typing import Any

import pufferlib.emulation
import pufferlib.vector
import torch
from pufferlib import pufferl
from torch import Tensor, nn

ENVS, LENGTH, AGENTS = 128, 25, 3
BATCH = ENVS * LENGTH * AGENTS  # PufferLib counts agent steps
WARM_UP, TIMED = 1, 3

SETTINGS = {
    "env": "simple_spread",
    "seed": 0,
    "device": "cpu",
    "precision": "float32",
    "torch_deterministic": False,
    "cpu_offload": False,
    "compile": False,
    "use_rnn": False,
    "total_timesteps": 1000 * BATCH,
    "checkpoint_interval": 1000,
    "batch_size": BATCH,
    "bptt_horizon": LENGTH,
    "minibatch_size": BATCH,
    "max_minibatch_size": BATCH,
    "update_epochs": 10,
    "optimizer": "adam",
    "learning_rate": 3e-4,
    "anneal_lr": False,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_eps": 1e-5,
    "max_grad_norm": 10.0,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_coef": 0.2,
    "vf_clip_coef": 0.2,
    "vf_coef": 1.0,
    "ent_coef": 0.01,
    "vtrace_rho_clip": 1.0,
    "vtrace_c_clip": 1.0,
    "prio_alpha": 0.0,
    "prio_beta0": 1.0,
}


class ActorCritic(nn.Module):
    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = network(features, actions), network(features, 1)

    def forward(self, observations: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        return self.actor(observations), self.critic(observations)

    def forward_eval(self, observations: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        return self(observations, state)


def network(features: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def spread(buf: Any = None, seed: int = 0) -> Any:
    from mpe2 import simple_spread_v4

    return pufferlib.emulation.PettingZooPufferEnv(simple_spread_v4.parallel_env(), buf=buf)


@torch.no_grad()
def advantages(
    values: Tensor, rewards: Tensor, ended: Tensor, ratio: Tensor, out: Tensor, *numbers: float
) -> Tensor:
    """GAE with V-trace's weights, over [rows, T]. A step's reward is stored with the next step.

    It stands in for PufferLib's kernel, whose wheel loads only with CUDA.
    """
    gamma, gae_lambda, most_rho, most_c = numbers
    discount, ratio = gamma * (1 - ended[:, 1:]), ratio[:, :-1]
    errors = ratio.clamp(max=most_rho) * (
        rewards[:, 1:] + discount * values[:, 1:] - values[:, :-1]
    )
    traces = discount * gae_lambda * ratio.clamp(max=most_c)
    out[:, -1] = 0
    for t in reversed(range(errors.shape[1])):
        out[:, t] = torch.addcmul(errors[:, t], traces[:, t], out[:, t + 1])
    return out


def main(workers: int = 2, batch: int = ENVS // 2, threads: int = 1) -> None:
    began = perf_counter()
    torch.set_num_threads(threads)
    pufferl.compute_puff_advantage = advantages
    processes = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True}
    backend = processes | {"batch_size": batch} if workers else {"backend": "Serial"}
    envs = pufferlib.vector.make(spread, num_envs=ENVS, **backend)
    policy = ActorCritic(envs.single_observation_space.shape[0], envs.single_action_space.n)
    times = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = pufferl.PuffeRL(SETTINGS | {"data_dir": folder}, envs, policy)
        try:
            for _ in range(WARM_UP + TIMED):
                trainer.evaluate()
                trainer.train()
                times.append(perf_counter())
        finally:
            trainer.close()
    warm = times[WARM_UP - 1]
    speed = ENVS * LENGTH * TIMED / (times[-1] - warm)
    print("\n" + json.dumps({"steps_per_second": speed, "warm_up_seconds": warm - began}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
