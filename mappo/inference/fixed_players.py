"""Players that are not trained, and the words that name them: random, a run or a script."""

import os
from dataclasses import dataclass, replace

import torch

from mappo.errors import UsageError
from mappo.inference.scripted_player import Script, ScriptedPlayer, check_script
from mappo.models.networks import OwnModels
from mappo.models.players import ActorState, Player, PolicyStep
from mappo.models.random_player import RandomPlayer
from mappo.models.slot_mapping import SlotMapping
from mappo.policy import Policy
from mappo.run import policy_file
from mappo.run.policy_file import Mode, SavedPolicy
from mappo.spec import GroupSpec, Slots
from mappo.system.imports import load_object
from mappo.system.torch_state import borrowed_torch_stream


@dataclass(frozen=True)
class PlayerSource:
    """Makes a player for any group that it fits. With no policy and no script, a random one."""

    policy: Policy | None = None
    saved: SavedPolicy | None = None  # that the policy was built from
    mode: Mode | None = None  # in which the policy plays
    script: Script | None = None

    @classmethod
    def read(cls, word: str, device: torch.device, trust: bool) -> "PlayerSource":
        if word.lower() == "random":
            return cls()
        if os.path.exists(os.path.expanduser(word)):
            return cls.of_policy(policy_file.read(word), device, trust)
        if ":" not in word:
            raise UsageError(
                "there is no such run. Give a run folder, a policy file, a checkpoint, "
                "module:script, file.py:script or random."
            )
        with borrowed_torch_stream():  # a network in the script's file is the same in every run
            torch.default_generator.manual_seed(0)
            script = load_object(word)
        check_script(script)
        return cls(script=script)

    @classmethod
    def of_policy(cls, saved: SavedPolicy, device: torch.device, trust: bool) -> "PlayerSource":
        policy = Policy(*policy_file.build(saved, OwnModels(), trust)).to(device)
        return cls(policy, saved, policy.mode)

    def in_mode(self, sample: bool | None) -> "PlayerSource":
        """With the mode that the user has chosen, if any, in place of its policy's own."""
        return replace(self, mode=mode_of(self.policy, sample)) if self.policy else self

    def player(self, group: GroupSpec, normalize: bool) -> Player:
        """`normalize` is for the critic, which sees the group's observations through the player."""
        if self.policy and self.saved and self.mode:
            actor = ActorInMode(self.policy.actor_for(group), self.mode)
            return EarlierRun(group, normalize, actor, self.saved)
        if self.script is not None:
            return ScriptedPlayer(group, normalize, self.script)
        return RandomPlayer(group, normalize)


def without_advice(error: UsageError) -> str:
    """Why a policy fits no group. The last sentence is advice that suits only a fixed group."""
    return f"{str(error).rpartition('. ')[0]}."


def mode_of(policy: Policy, sample: bool | None) -> Mode:
    """The policy's own, unless the user has chosen one."""
    if sample is None:
        return policy.mode
    return "sampled" if sample else "greedy"


@dataclass(frozen=True)
class ActorInMode:
    """A trained actor that is no longer learning. It samples only if its mode says so."""

    actor: SlotMapping
    mode: Mode

    def initial_state(self, batch: int) -> ActorState:
        return self.actor.initial_state(batch)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        return self.actor.step(slots, state, generator if self.mode == "sampled" else None)


class EarlierRun(Player):
    """Plays a saved policy in a training, with that policy's own normalisers, memory and mode."""

    def __init__(
        self, group: GroupSpec, normalize: bool, actor: ActorInMode, saved: SavedPolicy
    ) -> None:
        super().__init__(group, normalize)
        self.actor = actor  # not a module, so its weights stay out of this run's
        self.saved = saved  # for the run's checkpoints
        # A run that began against samples of a greedy policy goes on against them.
        samples = saved.description.get("samples_in_training")
        self._in_training = replace(actor, mode="sampled") if samples else actor

    def initial_state(self, batch: int) -> ActorState:
        return self.actor.initial_state(batch)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        choice = self._in_training.step(slots, state, generator)
        return PolicyStep(self.preprocess(slots), choice.action, choice.state)
