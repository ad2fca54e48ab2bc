"""The memory that a run takes at its peak, and the refusal of a run that cannot fit.

The sizes are measured on the built networks and a rollout of one row. `scripts/memory.py` compares
the estimates with real runs on a CPU.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mappo.algorithm.collector import Collector
from mappo.algorithm.minibatches import Chunking
from mappo.algorithm.rows import learns_by_agent
from mappo.config import Config
from mappo.config.queries import for_group, keeps_outputs, resolved
from mappo.errors import UsageError
from mappo.models.checks.behaviour import example_inputs
from mappo.models.checks.shapes import expendable
from mappo.models.inputs import CriticInputs
from mappo.models.layers import ByGroup
from mappo.models.networks import Networks, OwnModels
from mappo.models.players import GroupPolicy, initial_memory
from mappo.models.random_player import RandomPlayer
from mappo.replay.choice import switched_off
from mappo.run.best import MOST_CANDIDATES
from mappo.spaces import flat_width
from mappo.spec import EnvSpec, Slots, View, agent_count
from mappo.system.torch_state import borrowed_torch_stream
from mappo.trees import Tree, tree_items, tree_map

CPU_BYTES = 40 << 20  # that torch takes once its kernels have run
TARGET_BYTES = 96  # per agent step, for advantages, targets and episode totals
VIEWS = 6  # steps beside the rollout: those of the environments, the collector and the checkpoint
GRADIENTS_AT_ONCE = 16  # that threads hand back together
MOST_THREADS = 4  # that play tapes side by side
FEWEST_COPIES = 16  # of each weight, in the optimisers, the checkpoints and a step's temporaries
_NETWORKS = "the networks and their optimisers"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class NetworkSize:
    """Of one actor, or of the critic."""

    weights: int  # bytes
    largest: tuple[int, ...]  # the shape of its largest weight
    hidden_weights: int  # the bytes outside its head, which Muon would take
    activations: int  # bytes for one environment step in a backward pass


@dataclass(frozen=True)
class Sizes:
    stored: int  # bytes of the rollout for one environment step, with its share of the memories
    memory: int  # bytes of one environment's recurrent memories
    networks: tuple[NetworkSize, ...]  # each trained group's actor, and then the critic
    own_code: bool

    @property
    def working(self) -> int:
        """Bytes of activations for one environment step, in all networks together."""
        return max(1, sum(x.activations for x in self.networks))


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


class WeightLimit(TorchFunctionMode):
    """Inside, layers are refused before they are allocated if a run with them could not fit."""

    def __init__(self, config: Config, spec: EnvSpec, free: int) -> None:
        super().__init__()
        self._config, self._spec, self._free, self._needed = config, spec, free, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and args:  # which is how torch's layers make their weights
            shape = args[0] if isinstance(args[0], Sequence) else args
            self._needed += FEWEST_COPIES * 4 * prod(shape)
            if self._needed > self._free:
                cure = _weight_cure(shape, self._config, self._spec)
                raise _refusal(self._needed, self._free, self._config, _NETWORKS, cure)
        return func(*args, **kwargs or {})


def measure(networks: Networks, config: Config, own: OwnModels) -> Sizes:
    """The networks must be on the CPU. Their state and torch's random stream stay as they are."""
    networks = expendable(networks) if own else networks
    models = [*(networks.players[name] for name in networks.trained), networks.critic]
    with borrowed_torch_stream():
        # The difference leaves out what a call keeps however small its batch is.
        few, more = (example_inputs(networks, (1, n), np.random.default_rng(0)) for n in (2, 4))
        pairs = zip(_kept_by_each(networks, few), _kept_by_each(networks, more), strict=True)
        activations = [max(0, large - small) // 2 for small, large in pairs]
        step, memory = _row_bytes(networks, few, keeps_outputs(config))
    # Where minibatches split a team, each row takes a copy of its agent's id along.
    actors = (networks.players[name] for name in networks.trained)
    step += sum(actor.ids.nbytes for actor in actors if learns_by_agent(actor))
    sizes = tuple(map(_network_size, models, activations))
    return Sizes(step + memory // config.model.chunk, memory, sizes, bool(own))


def estimate(config: Config, spec: EnvSpec, sizes: Sizes) -> Footprint:
    """For a config with no `auto` left."""
    cpu, cut, networks = config.device == "cpu", planned_chunking(config, sizes), sizes.networks
    threads = _tape_threads(config, sizes)
    graphs = not cpu and config.cuda_graphs and config.replay != "off"
    weights = sum(x.weights for x in networks)
    agents = agent_count(spec)

    block = -(-cut.minibatch_chunks // cut.blocks) * cut.chunk
    activations = block * max(x.activations for x in networks)
    step = max(_step_bytes(x, config.ppo.optimizer == "muon") for x in networks)
    held = min(GRADIENTS_AT_ONCE, cut.blocks * threads * len(networks)) if threads > 1 else 0
    gradients = held * weights // len(networks) + 2 * max(x.weights for x in networks)
    actors = weights - networks[-1].weights
    copies = actors * (config.league.size + 2 * config.league.lanes) if config.league.past else 0
    copies += actors if config.ppo.magnet not in (0, "auto") else 0
    state = 3 * weights + copies  # with both moments
    return Footprint(
        kernels=CPU_BYTES if cpu else 0,
        rollout=cut.envs * (cut.length + VIEWS) * (sizes.stored + TARGET_BYTES * agents),
        weights=weights + copies,
        optimisers=3 * weights,  # the gradient and both moments
        # The newest, and those that may turn out to be the best.
        checkpoints=(1 + MOST_CANDIDATES) * (state + cut.envs * sizes.memory),
        # Not all are alive at once. A replay has its own, beside those of the call that it checks.
        activations=int(activations * (1.3 if threads or graphs else 0.8)),
        temporaries=max(step, gradients, 2 * state if cpu else 0),
        replay=step * (threads + graphs),
    )


def require_room(config: Config, spec: EnvSpec, sizes: Sizes, free: int) -> None:
    found = estimate(config, spec, sizes)
    if found.total <= free:
        return
    cut, heaviest = planned_chunking(config, sizes), max(sizes.networks, key=lambda x: x.weights)
    shrink = "Shrink the observations or the actions"
    causes = {
        _NETWORKS: (
            found.total - found.kernels - found.rollout - found.activations,
            _weight_cure(heaviest.largest, config, spec),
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
    raise _refusal(found.total, free, config, cause, cure)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def _tape_threads(config: Config, sizes: Sizes) -> int:
    """How many threads play tapes, each in memory of its own."""
    if config.device != "cpu" or switched_off(config, _CPU):
        return 0
    if sizes.own_code and config.replay != "all":
        return 1
    return max(n for n in range(1, MOST_THREADS + 1) if int(config.threads) % n == 0)


def _step_bytes(network: NetworkSize, muon: bool) -> int:
    """The temporaries of one optimiser step."""
    return max(5 * network.weights, 3 * network.weights + 6 * network.hidden_weights if muon else 0)


def planned_chunking(config: Config, sizes: Sizes) -> Chunking:
    rollout: Any = config.rollout
    chunk = min(config.model.chunk, rollout.length) if sizes.memory else 1
    minibatches, block_steps = resolved(config.ppo.minibatches), resolved(config.ppo.block_steps)
    return Chunking(rollout.length, rollout.envs, chunk, minibatches, block_steps)


def _refusal(needed: int, free: int, config: Config, cause: str, cure: str) -> UsageError:
    return UsageError(
        f"This run needs about {size_text(needed)} of memory, and {size_text(free)} is free "
        f"on {config.device}. The largest part is for {cause}. {cure}."
    )


def _weight_cure(shape: Sequence[int], config: Config, spec: EnvSpec) -> str:
    """What sets the longest side of this weight."""
    side = max(shape, default=0)
    for name, group in spec.groups.items():
        model, inputs = for_group(config, name).model, flat_width(group.observation_space)
        if side in (*model.hidden, *config.model.hidden):
            return "Lower model.hidden"
        if model.memory != "none" and side in (3 * model.memory_size, 4 * model.memory_size):
            return "Lower model.memory_size"
        if side == flat_width(group.action_space):
            return (
                f"The actions of group {name!r} need {side:,} outputs. Use a smaller action space, "
                "such as a MultiDiscrete of a large Discrete's parts"
            )
        if inputs <= side <= inputs + len(group.agents):
            return f"Lower model.hidden, or shrink the observations of group {name!r}"
    return (
        f"One weight has the shape {list(shape)}. Make your own model smaller, shrink the "
        "observations or the state, or use critic.pool=mean for many agents"
    )


def _network_size(model: nn.Module, activations: int) -> NetworkSize:
    weights = [x for x in model.parameters() if not nn.parameter.is_lazy(x)]
    matrices = [x.nbytes for x in weights if x.ndim > 1]
    largest = tuple(max(weights, key=Tensor.numel).shape) if weights else ()
    return NetworkSize(sum(x.nbytes for x in weights), largest, sum(matrices[:-1]), activations)


def _row_bytes(networks: Networks, inputs: CriticInputs, keep_outputs: bool) -> tuple[int, int]:
    """What a rollout stores of one environment: for each step, and for each chunk."""
    stand_in = copy(networks)  # in which no script of the user's is asked about a made-up step
    stand_in._modules = networks._modules | {"players": ByGroup()}
    groups, inputs = {}, tree_map(lambda x: x[0], inputs)
    for name in networks.players:
        player = networks.players[name]
        if name not in networks.trained:
            player = RandomPlayer(player.group, player.featurizer.normalize)
        stand_in.players[name], seen = player, inputs.groups[name]
        groups[name] = Slots.everyone(seen.observation, seen.first, seen.action_mask)
    env: Any = SimpleNamespace(num_envs=len(inputs.first))
    view, generator = View(groups, inputs.first, inputs.state), torch.Generator()
    rollout = Collector(
        env, view, stand_in, generator, length=1, chunk=1, keep_outputs=keep_outputs
    ).rollout
    memory = _bytes((rollout.actor_memory, rollout.critic_memory))
    return (_bytes(rollout) - memory) // env.num_envs, memory // env.num_envs


def _bytes(tree: Tree) -> int:
    return sum(x.nbytes for _, x in tree_items(tree) if isinstance(x, Tensor))


def _kept_by_each(networks: Networks, inputs: CriticInputs) -> list[int]:
    """For each trained group's actor, and then for the critic."""
    batch = inputs.first.shape[1]
    calls: list[Any] = [
        partial(_score, networks.players[name], name, inputs) for name in networks.trained
    ]
    calls.append(partial(networks.values, inputs, initial_memory(networks.critic, batch, _CPU)))
    weights = {x.data_ptr() for x in networks.parameters() if not nn.parameter.is_lazy(x)}
    return [_kept(call, weights) for call in calls]


def _score(policy: GroupPolicy, group: str, inputs: CriticInputs) -> None:
    memory = initial_memory(policy.actor, inputs.first.shape[1], _CPU)
    distribution, _ = policy(replace(inputs.groups[group], action=None), memory)
    distribution.log_prob_and_entropy(distribution.mode())


def _kept(call: Callable[[], Any], weights: set[int]) -> int:
    """The bytes that autograd keeps for a backward pass, and five temporaries as large as any."""
    storages = {}

    def note(x: Tensor) -> Tensor:
        if x.layout == torch.strided and x.untyped_storage().data_ptr() not in weights:
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)
    # Some of torch, such as torch.func, refuses these hooks. What came before it still counts.
    with torch.enable_grad(), hooks, suppress(RuntimeError):
        call()
    sizes = [storage.nbytes() for storage in storages.values()]
    return sum(sizes) + 5 * max(sizes, default=0)
