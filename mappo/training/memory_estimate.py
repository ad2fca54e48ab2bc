"""The memory that a run takes at its peak, and the refusal of a run that cannot fit.

`scripts/memory.py` compares these estimates with real runs on a CPU.
"""

from dataclasses import dataclass
from typing import Any

import torch

from mappo.algorithm.minibatches import Chunking
from mappo.config import Config
from mappo.config.keys import for_group
from mappo.errors import UsageError
from mappo.replay.choice import switched_off
from mappo.spec import EnvSpec
from mappo.training.sizes import NetworkSize, Sizes

CPU_BYTES = 40 << 20  # that torch takes once its kernels have run
TARGET_BYTES = 96  # per agent step, for advantages, targets and episode totals
VIEWS = 6  # steps beside the rollout: those of the environments, the collector and the checkpoint
GRADIENTS_AT_ONCE = 16  # that threads hand back together
MOST_THREADS = 4  # that play tapes side by side


@dataclass(frozen=True)
class Footprint:
    """Bytes on the training device."""

    kernels: int
    rollout: int
    weights: int
    optimisers: int
    checkpoints: int  # the copies of the weights and the optimisers that wait to be saved
    activations: int
    temporaries: int  # of the gradients, of an optimiser's step or of saving, whichever has most
    replay: int  # what tapes or graphs keep for the optimisers' steps

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def estimate(config: Config, spec: EnvSpec, sizes: Sizes) -> Footprint:
    """For a config with no `auto` left."""
    cpu, cut, networks = config.device == "cpu", _chunking(config), sizes.networks
    threads = _tape_threads(config, sizes)
    graphs = not cpu and config.cuda_graphs and config.replay != "off"
    weights = sum(x.weights for x in networks)
    agents = sum(len(group.agents) for group in spec.groups.values())

    block = -(-cut.minibatch_chunks // cut.blocks) * cut.chunk
    activations = block * max(x.activations for x in networks)
    step = max(_step_bytes(x, config.ppo.optimizer == "muon") for x in networks)
    held = min(GRADIENTS_AT_ONCE, cut.blocks * threads * len(networks)) if threads > 1 else 0
    gradients = held * weights // len(networks) + 2 * max(x.weights for x in networks)
    actors = weights - networks[-1].weights
    copies = actors * (
        (config.league.size + 2) * bool(config.league.past) + bool(config.ppo.magnet)
    )
    state = 3 * weights + copies  # with both moments
    return Footprint(
        kernels=CPU_BYTES * cpu,
        rollout=cut.envs * (cut.length + VIEWS) * (sizes.stored + TARGET_BYTES * agents),
        weights=weights + copies,
        optimisers=5 * weights,  # the gradient, both moments, and a 64-bit index for each weight
        checkpoints=2 * state,  # the newest, and the best one or the next
        # Not all are alive at once. A replay has its own, beside those of the call that it checks.
        activations=int(activations * (1.3 if threads or graphs else 0.8)),
        temporaries=max(step, gradients, 2 * state * cpu),
        replay=step * (threads + graphs),
    )


def require_room(config: Config, spec: EnvSpec, sizes: Sizes, free: int) -> None:
    found = estimate(config, spec, sizes)
    if found.total <= free:
        return
    cut, heaviest = _chunking(config), max(sizes.networks, key=lambda x: x.weights)
    shrink = "Shrink the observations or the actions"
    causes = {
        "the networks and their optimisers": (
            found.total - found.kernels - found.rollout - found.activations,
            heaviest.cure,
        ),
        f"a rollout of {cut.envs:,} environments x {cut.length:,} steps": (
            found.rollout,
            "Lower rollout.envs or rollout.length" if cut.envs * cut.length > 2 else shrink,
        ),
        "the activations of a backward pass": (
            found.activations,
            f"Lower {'ppo.block_steps' if cut.block_steps > cut.chunk else 'model.chunk'}"
            if max(cut.block_steps, cut.chunk) > 1
            else shrink,
        ),
    }
    cause, (_, cure) = max(causes.items(), key=lambda item: item[1][0])
    raise UsageError(
        f"This run needs about {size_text(found.total)} of memory, and {size_text(free)} is free "
        f"on {config.device}. The largest part is for {cause}. {cure}."
    )


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def _tape_threads(config: Config, sizes: Sizes) -> int:
    """How many threads play tapes, each in memory of its own."""
    if config.device != "cpu" or switched_off(config, torch.device("cpu")):
        return 0
    if sizes.own_code and config.replay != "all":
        return 1
    return max(n for n in range(1, MOST_THREADS + 1) if int(config.threads) % n == 0)


def _step_bytes(network: NetworkSize, muon: bool) -> int:
    """The temporaries of one optimiser step."""
    return max(5 * network.weights, 3 * network.weights + 6 * network.hidden_weights * muon)


def _chunking(config: Config) -> Chunking:
    rollout: Any = config.rollout
    models = [config.model, *(for_group(config, name).model for name in config.per_group)]
    recurrent = any(model.memory != "none" for model in models)
    chunk = min(config.model.chunk, rollout.length) if recurrent else 1
    block_steps = int(config.ppo.block_steps)
    return Chunking(rollout.length, rollout.envs, chunk, config.ppo.minibatches, block_steps)
