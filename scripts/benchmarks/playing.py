"""The cost of using a trained policy: `Policy.act`, and evaluation."""

import tempfile
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn

import mappo

EPISODE_STEPS = 25  # of simple_spread
EPISODES = 100  # the default of `mappo eval`


def act(config: mappo.Config, seconds: float) -> dict[str, float]:
    """`Policy.act` on mpe2's observations, in turn with a bare network of the same size.

    The bare network gets ready tensors, is already in inference mode, and draws no action.
    """
    policy, steps = _trained(config), _observations()
    batches = [torch.from_numpy(np.stack(list(step.values()))) for step in steps]
    bare = _bare_network(config, features=batches[0].shape[-1]).to(config.device)
    batches = [batch.to(config.device) for batch in batches]
    policy.mode = "sampled"
    torch.set_num_threads(1)  # more would only slow the bare network down
    acting, calling = list[float](), list[float]()
    began = perf_counter()
    while len(acting) < 5 or perf_counter() - began < seconds:
        policy.reset()
        acting.append(_seconds_each(policy.act, steps))
        with torch.inference_mode():
            calling.append(_seconds_each(bare, batches))
    ours, theirs = median(acting), median(calling)
    return {"act_us": 1e6 * ours, "bare_us": 1e6 * theirs, "ratio": ours / theirs}


def evaluate(config: mappo.Config, seconds: float) -> dict[str, float]:
    """Whole calls of `evaluate`, each of which makes its environments. The first is the warm-up."""
    policy, times = _trained(config), list[float]()
    words = f"env.id={config.env.id}", f"device={config.device}"
    while len(times) < 2 or sum(times[1:]) < seconds:
        began = perf_counter()
        mappo.evaluate(policy, *words, episodes=EPISODES, sample=True)
        times.append(perf_counter() - began)
    speed = EPISODES * EPISODE_STEPS / median(times[1:])
    return {"steps_per_second": speed, "warm_up_seconds": times[0]}


def _trained(config: mappo.Config) -> mappo.Policy:
    with (
        tempfile.TemporaryDirectory() as folder,
        mappo.Trainer(config.replace({"run_dir": folder})) as trainer,
    ):
        trainer.step()
        return trainer.policy


def _observations() -> list[dict[str, Any]]:
    """Those of one episode."""
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    steps = [env.reset(seed=0)[0]]
    while len(steps) < EPISODE_STEPS:
        steps.append(env.step({agent: env.action_space(agent).sample() for agent in env.agents})[0])
    return steps


def _bare_network(config: mappo.Config, features: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width in config.model.hidden:
        layers += nn.Sequential(nn.Linear(features, width), nn.ReLU())
        features = width
    if config.model.memory == "gru":
        layers.append(nn.GRUCell(features, config.model.memory_size))
        features = config.model.memory_size
    return layers.append(nn.Linear(features, 5))


def _seconds_each(function: Callable[[Any], object], arguments: Sequence[Any]) -> float:
    began = perf_counter()
    for argument in arguments:
        function(argument)
    return (perf_counter() - began) / len(arguments)
