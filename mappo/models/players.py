"""Whoever chooses a group's actions: its trained policy, or a fixed stand-in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import log
from typing import Any

import torch
from torch import Tensor, nn

from mappo.config.keys import ModelConfig
from mappo.errors import UsageError
from mappo.groups import is_padded
from mappo.joining import Places
from mappo.models.action_distribution import ActionDistribution, in_space
from mappo.models.actions import ActionCodec
from mappo.models.agent_ids import id_table
from mappo.models.bounds import ActionRange
from mappo.models.changes import layer_list
from mappo.models.distribution import ILLEGAL, Action, Distribution, Noise
from mappo.models.features import Featurizer
from mappo.models.inputs import ActorSpec, Inputs
from mappo.models.parts import AgentByAgent, PartByPart
from mappo.models.replayable import replayable
from mappo.spec import GroupSpec, Slots
from mappo.transforms import real_entries
from mappo.trees import Path, Tree, tree_map

LOG_STD_RANGE = (-5.0, 2.0)


@replayable
@dataclass(frozen=True)
class ActorState:
    """All that a group carries from one step to the next."""

    memory: Tree = None  # [B, A, ...]
    previous_action: Tensor | None = None  # [B, A, outputs]
    previous_reward: Tensor | None = None  # [B, A] summed since the slot last acted

    def add_reward(self, reward: Tensor) -> "ActorState":
        if self.previous_reward is None:
            return self
        return replace(self, previous_reward=self.previous_reward + reward)


@replayable
@dataclass(frozen=True)
class Decisions:
    """What one group chose, as in `rollout.decisions[GROUP]`."""

    action: Action
    """`[T, B, A, ...]`: the action as it was sampled, before clipping to the space."""
    log_prob: Tensor
    """`[T, B, A]`: the log-probability of the whole action."""
    outputs: Tensor | None
    """`[T, B, A, outputs]`: what the actor returned, if the KL penalty can use it."""


@replayable
@dataclass(frozen=True)
class PolicyStep:
    """What one group saw and chose at one step."""

    inputs: Inputs  # [1, B, A, ...]
    action: Tree  # [B, A, ...] for the environment
    state: ActorState  # to carry on with, if the action is taken
    decisions: Decisions | None = None  # if it was sampled from a trained policy


def call_model(
    model: Callable[..., Any], inputs: Any, memory: Tree, bfloat16: bool = False
) -> tuple[Any, Tree]:
    """A model with no memory may return its outputs alone."""
    if bfloat16:
        with torch.autocast(inputs.first.device.type, torch.bfloat16, cache_enabled=False):
            result = call_model(model, inputs, memory)
        return tree_map(lambda x: x.float() if x.dtype == torch.bfloat16 else x, result)
    result = model(inputs, memory)
    return result if isinstance(result, tuple) else (result, None)


def _without_memory(function: Callable[[Inputs], Any], inputs: Inputs, _: None) -> tuple[Any, None]:
    return function(inputs), None


def chooses_parts(actor: nn.Module) -> bool:
    """Whether the actor chooses its action part by part, in a method of that name."""
    return hasattr(actor, "choose_parts")


def chooses_in_turn(actor: nn.Module) -> bool:
    """Whether its `choose_parts` reads what the agents in earlier slots have chosen."""
    return getattr(actor, "in_turn", False) is True


def communicates(actor: nn.Module) -> bool:
    """Whether the actor, or a module in it, declares that its agents exchange messages."""
    declared = (getattr(module, "communicates", False) is True for module in actor.modules())
    return chooses_in_turn(actor) or any(declared)


def initial_memory(model: Any, batch: int, device: torch.device) -> Tree:
    memory = model.initial_memory(batch) if hasattr(model, "initial_memory") else None
    if isinstance(memory, list):
        raise UsageError("initial_memory(batch) gave a list. Give a tensor, or a tuple of them.")
    return tree_map(lambda x: x.detach().to(device).clone(), memory)


def _places(group: GroupSpec) -> list[Places]:
    assert group.transforms is not None
    return group.transforms.places_of(group.agents, group.action_space)


def _real_observations(group: GroupSpec) -> dict[Path, Tensor]:
    """`[A, ...]` by leaf."""
    assert group.transforms is not None
    frames = group.transforms.frames(group.mask_key)
    each = [real_entries(places, frames) for places in _places(group)]
    return {path: torch.stack([torch.tensor(x[path]) for x in each]) for path in each[0]}


@replayable
class Player(nn.Module):
    """Reads a group's observations and writes its actions. It holds no state of play."""

    keeps_state = False  # whether it remembers in Python objects, which no checkpoint holds
    real: Tensor | None  # its own group's `real_entries`, under `env.pad`

    def __init__(self, group: GroupSpec, normalize: bool, action_range: ActionRange = None) -> None:
        super().__init__()
        self.group = group
        self.codec = ActionCodec(group.action_space, action_range)
        self.featurizer = Featurizer(group.observation_space, normalize, group.layouts)
        real = self.real_entries(group) if is_padded(group) else None
        self.register_buffer("real", real, persistent=False)
        if real is not None:
            self.featurizer.leave_out_padding(_real_observations(group), len(group.agents))
        self.spec = ActorSpec(
            group.agents,
            group.observation_space,
            group.action_space,
            self.featurizer.width,
            self.codec.width,
        )
        # Whether any model reads `Inputs.observation`. Ours do only for grids and lists.
        self.reads_tree = self.featurizer.reads_tree
        self.own_code = False  # whether any of the user's code takes part
        self.frozen = False  # whether its weights and its statistics stay as they are

    def anew(self) -> "Player":
        """The same player, for other environments."""
        return self

    def real_entries(self, group: GroupSpec) -> Tensor:
        """`[A, numbers + means]` for some group with these spaces: which of the observation's
        standardised numbers, and which of the action's, are no padding.
        """
        numbers, means = len(self.featurizer.moments.shift), self.codec.means
        if not is_padded(group):
            return torch.ones(len(group.agents), numbers + means, dtype=torch.bool)
        boxes = [x.path for x in self.codec.leaves if not x.choices]
        each = _places(group)
        actions = [
            torch.tensor([x.action[path].real.ravel().tolist() for x in each]) for path in boxes
        ]
        seen = self.featurizer.real_numbers(_real_observations(group), len(each))
        return torch.cat([seen, *actions], 1)

    def preprocess(self, slots: Slots, all_observed: bool = False) -> Inputs:
        """The slots as a sequence of one step. With `all_observed`, there is nothing to blank."""
        tree, observed = tree_map(lambda x: x[None], slots.observation), slots.observed[None]
        blanks = self.reads_tree and not all_observed
        real, numbers, box_mask = self.real if slots.real is None else slots.real, None, None
        if real is not None:
            numbers, box_mask = real.split(
                [real.shape[-1] - self.codec.means, self.codec.means], -1
            )
            box_mask = box_mask.expand(*observed.shape, -1) if self.codec.means else None
        return Inputs(
            self.featurizer.blank_absent(tree, observed) if blanks else tree,
            self.featurizer(tree, observed, not all_observed, numbers),
            slots.live[None],
            observed,
            slots.acting[None],
            slots.first[None],
            None if slots.action_mask is None else slots.action_mask[None],
            box_mask=box_mask,
        )

    def initial_state(self, batch: int) -> ActorState:
        return ActorState()

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        """Choose actions: sampled with `generator`, or greedily without one."""
        raise NotImplementedError

    def peek(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        """As `step`, for a view that nobody will act on."""
        return self.step(slots, state, generator)


@replayable
class GroupPolicy(Player):
    """One actor, shared by a group's agents."""

    # Whether it has left the training, whose features were then made with other statistics.
    stands_alone = False
    ids: Tensor  # [A, width]

    def __init__(
        self,
        group: GroupSpec,
        config: ModelConfig,
        make_actor: Callable[["GroupPolicy"], nn.Module],
    ) -> None:
        super().__init__(group, config.normalize_observations, config.action_range)
        self.register_buffer("ids", id_table(len(group.agents), config.agent_id), persistent=False)
        self.config, self.agent_id = config, self.ids.shape[1] > 0
        self.autocast = False  # to bfloat16 while training, never once deployed
        self.actor = make_actor(self)
        lacks_numbers = (
            self.real is not None
            and not self.real[:, self.real.shape[1] - self.codec.means :].all()
        )
        if lacks_numbers and chooses_parts(self.actor):
            raise UsageError(
                "env.pad: these agents have Box actions of unlike sizes, whose padding an actor "
                "with choose_parts cannot leave out. Drop env.pad, or return all outputs at once."
            )
        low, high = LOG_STD_RANGE
        share = min(max((config.log_std - low) / (high - low), 0.01), 0.99)
        start = torch.full((self.codec.means,), log(share / (1 - share)))
        self.spread = nn.Parameter(start) if self.codec.means else None
        self.built_layers = layer_list(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Called for every copy, whose statistics then part from the original's."""
        super().__setstate__(state | {"stands_alone": True})

    def log_std(self) -> Tensor | None:
        """Bounded smoothly, since a clamped one could never come back from its bound."""
        low, high = LOG_STD_RANGE
        return None if self.spread is None else low + (high - low) * self.spread.sigmoid()

    def with_agent_id(self, inputs: Inputs) -> Inputs:
        if not self.agent_id or inputs.agent_id is not None:
            return inputs
        ids, slots = self.ids, inputs.first.shape[2]
        if slots > len(ids):  # a larger team that exchanges messages takes the ids in turn
            ids = ids[torch.arange(slots, device=ids.device) % len(ids)]
        return replace(inputs, agent_id=ids.expand(*inputs.first.shape, -1))

    def encoded(self, inputs: Inputs) -> Inputs:
        """With the `encoding` that our actor would make of them."""
        actor: Any = self.actor
        encode = partial(_without_memory, actor.encode)
        encoding, _ = call_model(encode, self.with_agent_id(inputs), None, self.autocast)
        return replace(inputs, encoding=encoding)

    def forward(
        self, inputs: Inputs, memory: Tree, own_inputs: bool = False
    ) -> tuple[Distribution | PartByPart, Tree]:
        """`own_inputs` says that this very module has made them, and not a student of it."""
        if self.stands_alone and not own_inputs:
            inputs = self._read_anew(inputs)
        inputs = self.with_agent_id(inputs)
        outputs, memory = call_model(self.actor, inputs, memory, self.autocast)
        return self.distribution(outputs, inputs), memory

    def distribution(self, outputs: Tree, inputs: Inputs) -> Distribution | PartByPart:
        """Over the action, from what the actor returned for these inputs."""
        actor: Any = self.actor
        mask, log_std = inputs.action_mask, self.log_std()
        if chooses_parts(actor):
            kind = AgentByAgent if chooses_in_turn(actor) else PartByPart
            return kind(actor.choose_parts, outputs, inputs, self.codec, log_std)
        if self.own_code:  # whose logit of -inf would make the entropy NaN
            outputs = outputs.clamp(min=ILLEGAL)
        return Distribution(outputs, mask, self.codec.runs, log_std, inputs.box_mask)

    def comparable(self, outputs: Tree, inputs: Inputs) -> Tensor:
        """One tensor `[T, B, A, ...]` that changes whenever the distribution does."""
        distribution = self.distribution(outputs, inputs)
        return distribution.greedy_outputs() if isinstance(distribution, PartByPart) else outputs

    def initial_state(self, batch: int) -> ActorState:
        device, axes = self.codec.starts.device, (batch, len(self.group.agents))
        return ActorState(
            initial_memory(self.actor, batch, device),
            torch.zeros(*axes, self.codec.width, device=device)
            if self.config.previous_action
            else None,
            torch.zeros(axes, device=device) if self.config.previous_reward else None,
        )

    def noise(self, slots: Slots, generator: torch.Generator) -> Noise:
        """What `step` would draw from the generator. It can stand in the generator's place."""
        return self.codec.noise((1, *slots.live.shape), generator)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | Noise | None
    ) -> PolicyStep:
        return self._step(slots, state, generator)[0]

    def play(
        self,
        slots: Slots,
        state: ActorState,
        generator: torch.Generator | None,
        all_observed: bool = False,
    ) -> PolicyStep:
        """As `step`, without the `decisions` that only learning needs."""
        return self._step(slots, state, generator, all_observed, for_learning=False)[0]

    def step_with_distribution(
        self, slots: Slots, state: ActorState, generator: torch.Generator | Noise | None
    ) -> tuple[PolicyStep, ActionDistribution]:
        """Also what the actions were chosen from, as `[B, A, ...]`."""
        step, distribution, chosen = self._step(slots, state, generator)
        return step, in_space(tree_map(lambda x: x[0], distribution.parameters(chosen)), self.codec)

    def _read_anew(self, inputs: Inputs) -> Inputs:
        """Another model's inputs, with this one's statistics and only the extras that it takes."""
        extras: dict[str, Any] = {}
        for name in ("previous_action", "previous_reward"):
            extras[name] = getattr(inputs, name) if getattr(self.config, name) else None
            if getattr(self.config, name) and extras[name] is None:
                raise UsageError(
                    f"This policy was trained with model.{name}, which these inputs lack. Set that "
                    "key in the run that they come from."
                )
        real = None if self.real is None else self.real[:, : len(self.featurizer.moments.shift)]
        features = self.featurizer(inputs.observation, inputs.observed, real=real)
        return replace(inputs, stored_features=features, agent_id=None, encoding=None, **extras)

    def _step(
        self,
        slots: Slots,
        state: ActorState,
        generator: torch.Generator | Noise | None,
        all_observed: bool = False,
        for_learning: bool = True,
    ) -> tuple[PolicyStep, Distribution | PartByPart, Action]:
        inputs = self.preprocess(slots, all_observed)
        last_action, last_reward = state.previous_action, state.previous_reward
        if last_action is not None:
            last_action = torch.where(slots.first[..., None], 0.0, last_action)
            inputs = replace(inputs, previous_action=last_action[None])
        if last_reward is not None:
            last_reward = torch.where(slots.first | ~slots.live, 0.0, last_reward)
            inputs = replace(inputs, previous_reward=last_reward[None])

        distribution, memory = self(inputs, state.memory, own_inputs=True)
        if generator is None:
            chosen, decisions = distribution.mode(), None
        elif not for_learning:
            chosen, decisions = distribution.sample(generator), None
        else:
            chosen, log_prob = distribution.sample_with_log_prob(generator)
            outputs = distribution.outputs if isinstance(distribution, Distribution) else None
            decisions = Decisions(chosen, log_prob, outputs)
        action = self.codec.to_space(tree_map(lambda x: x[0], chosen))

        if last_action is not None:
            encoded = self.codec.encode(action, slots.acting)
            last_action = torch.where(slots.acting[..., None], encoded, last_action)
        if last_reward is not None:
            last_reward = torch.where(slots.acting, 0.0, last_reward)
        state = ActorState(memory, last_action, last_reward)
        return PolicyStep(inputs, action, state, decisions), distribution, chosen
