"""Players that are not trained, and the words that name them: random, a run or a script."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from mappo.adapters.native import native_values, stack_values
from mappo.errors import UsageError
from mappo.models.distribution import Distribution
from mappo.models.networks import OwnModels
from mappo.models.players import ActorState, Player, PolicyStep
from mappo.models.random_player import RandomPlayer
from mappo.models.slot_mapping import SlotMapping
from mappo.policy import Policy
from mappo.run import policy_file
from mappo.run.policy_file import SavedPolicy
from mappo.spaces import leaves
from mappo.spec import GroupSpec, Slots
from mappo.system.imports import load_object
from mappo.system.torch_state import borrowed_torch_stream
from mappo.trees import Tree, tree_get, tree_map


@dataclass(frozen=True)
class PlayerSource:
    """Makes a player for any group that it fits. With no policy and no script, a random one."""

    policy: Policy | None = None
    saved: SavedPolicy | None = None  # that the policy was built from
    script: Callable[..., Any] | None = None

    @classmethod
    def read(cls, word: str, device: torch.device, trust: bool) -> "PlayerSource":
        if word.lower() == "random":
            return cls()
        if os.path.exists(os.path.expanduser(word)):
            return cls.of_policy(policy_file.read(word), device, trust)
        if ":" not in word:
            raise UsageError(
                "there is no such run. Give a run folder, a policy file, a checkpoint, "
                "module:function, file.py:function or random."
            )
        with borrowed_torch_stream():  # a network in the script's file is the same in every run
            torch.default_generator.manual_seed(0)
            script = load_object(word)
        if not callable(script) or isinstance(script, type):
            raise UsageError(f"A script must be a function of the observation, not {script!r}.")
        return cls(script=script)

    @classmethod
    def of_policy(cls, saved: SavedPolicy, device: torch.device, trust: bool) -> "PlayerSource":
        return cls(Policy(*policy_file.build(saved, OwnModels(), trust)).to(device), saved)

    def player(self, group: GroupSpec, normalize: bool) -> Player:
        """`normalize` is for the critic, which sees the group's observations through the player."""
        if self.policy and self.saved:
            return EarlierRun(group, normalize, self.policy.actor_for(group), self.saved)
        if self.script is not None:
            return ScriptedPlayer(group, normalize, self.script)
        return RandomPlayer(group, normalize)


def without_advice(error: UsageError) -> str:
    """Why a policy fits no group. The last sentence is advice that suits only a fixed group."""
    return f"{str(error).rpartition('. ')[0]}."


class ScriptedPlayer(Player):
    """`script(observation)` gives an action. It may also take `agent` and `action_mask`."""

    def __init__(self, group: GroupSpec, normalize: bool, script: Callable[..., Any]) -> None:
        super().__init__(group, normalize)
        self._script = script
        self._extras = {"agent", "action_mask"} & set(inspect.signature(script).parameters)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        codec, acting = self.codec, slots.acting
        logits = torch.zeros(*acting.shape, codec.width, device=acting.device)
        log_std = logits.new_zeros(codec.means) if codec.means else None
        action = codec.to_space(Distribution(logits, None, codec.runs, log_std).mode())
        if acting.any():
            action = tree_map(
                lambda idle, chosen: idle.index_put((acting,), chosen.to(idle)),
                action,
                self._choose(slots),
            )
        return PolicyStep(self.preprocess(slots), action, state)

    def _choose(self, slots: Slots) -> Tree:
        space, acting = self.group.action_space, slots.acting
        seen = tree_map(lambda x: x[acting], slots.observation)
        observations = native_values(self.group.observation_space, seen)
        agents = [self.group.agents[slot] for slot in acting.nonzero()[:, 1].tolist()]
        masks = None if slots.action_mask is None else slots.action_mask[acting].cpu().numpy()
        chosen = []
        for row, (observation, agent) in enumerate(zip(observations, agents, strict=True)):
            extras = {"agent": agent, "action_mask": None if masks is None else masks[row]}
            chosen.append(self._script(observation, **{k: extras[k] for k in self._extras}))
        try:
            tree = stack_values(space, chosen)
        except UsageError as error:
            raise UsageError(f"A script must return one {space}. {error}") from None
        for agent, action, checked in zip(agents, chosen, native_values(space, tree), strict=True):
            if not all(x.space.contains(tree_get(checked, x.path)) for x in leaves(space)):
                raise UsageError(
                    f"The script for agent {agent!r} returned {action!r}. Return an action in "
                    f"{space}."
                )
        return tree


class EarlierRun(Player):
    """Plays a saved policy, with that policy's own normalisers and memory."""

    def __init__(
        self, group: GroupSpec, normalize: bool, mapping: SlotMapping, saved: SavedPolicy
    ) -> None:
        super().__init__(group, normalize)
        self._mapping = mapping  # not a module, so its weights stay out of this run's
        self.saved = saved  # for the run's checkpoints

    def initial_state(self, batch: int) -> ActorState:
        return self._mapping.initial_state(batch)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        choice = self._mapping.step(slots, state, generator)
        return PolicyStep(self.preprocess(slots), choice.action, choice.state)
