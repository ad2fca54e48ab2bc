"""Who takes part in a tournament: policies, a league's snapshots, scripts and random play."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mappo.errors import UsageError, listing
from mappo.groups import stem
from mappo.inference.players import ScriptedPlayer
from mappo.models.networks import OwnModels
from mappo.models.players import Player
from mappo.models.random_player import RandomPlayer
from mappo.models.slot_mapping import SlotMapping
from mappo.policy import Policy
from mappo.run import checkpoints, policy_file
from mappo.run.files import unpack
from mappo.run.policy_file import SavedPolicy, actor_prefix
from mappo.spec import AgentID, EnvSpec, GroupSpec
from mappo.system.imports import load_object

STEPS, WEIGHTS = "league/steps", "league/weights/"  # in a checkpoint


@dataclass(frozen=True)
class Entrant:
    """With neither a policy nor a script, it plays at random."""

    name: str  # the user's word
    policy: Policy | None = None
    script: Callable[..., Any] | None = None
    run: Path | None = None  # that the policy lies in

    def to(self, device: torch.device) -> "Entrant":
        return replace(self, policy=self.policy and self.policy.to(device))

    def actors(self, agents: Sequence[AgentID], spec: EnvSpec) -> dict[AgentID, str]:
        """The name of the actor that plays each of these agents. Raises if one has none."""
        homes = {agent: name for name, group in spec.groups.items() for agent in group.agents}
        if self.policy is None:
            return {agent: homes[agent] for agent in agents}
        # Equal spaces do not make a chaser fit to play the prey.
        roles = set(map(stem, self.trained()))
        if roles & set(map(stem, homes)) and not roles >= set(map(stem, agents)):
            raise UsageError(f"It was trained only for {listing(self.trained())}.")
        names = {module: name for name, module in self.policy.modules.items()}
        singles = {agent: replace(spec.groups[homes[agent]], agents=(agent,)) for agent in agents}
        try:
            return {agent: names[self.policy.actor_for(x).policy] for agent, x in singles.items()}
        except UsageError as error:  # whose last sentence is advice for `mappo eval`
            raise UsageError(f"{str(error).rpartition('. ')[0]}.") from None

    def trained(self) -> list[AgentID]:
        groups = self.policy.groups.values() if self.policy else ()
        return [agent for group in groups for agent in group.agents]

    def player(self, actor: str, group: GroupSpec, device: torch.device) -> Player | SlotMapping:
        if self.policy:
            return SlotMapping(self.policy.modules[actor], group.agents)
        if self.script:
            return ScriptedPlayer(group, False, self.script).to(device)
        return RandomPlayer(group, False).to(device)


def read_entrants(words: Sequence[str], pool: bool, trust: bool) -> list[Entrant]:
    """Sorted by name, so that nothing depends on the order of the words."""
    if twice := [word for word in words if words.count(word) > 1]:
        raise UsageError(f"{twice[0]} is given twice. Name it once: it also plays with itself.")
    entrants = [_entrant(word, trust) for word in words]
    if pool:
        snapshots = [x for each in entrants if each.policy for x in _snapshots(each.name, trust)]
        if not snapshots:
            raise UsageError(
                "--pool enters the snapshots of a league, and no entrant has any. Give a run that "
                "was trained with league.past, or one of its checkpoints."
            )
        entrants += snapshots
    if len(entrants) < 2:
        raise UsageError(
            "A tournament needs two entrants or more. Add another run, a checkpoint, a script or "
            "random, or --pool for the snapshots of a league."
        )
    return sorted(entrants, key=lambda entrant: entrant.name)


def _entrant(word: str, trust: bool) -> Entrant:
    if word.lower() == "random":
        return Entrant(word)
    if word and os.path.exists(os.path.expanduser(word)):
        return _trained(word, policy_file.read(word), trust)
    if ":" not in word:
        raise UsageError(
            f"There is no {word!r}. An entrant is a run folder, a policy file, a checkpoint, "
            "module:function, file.py:function or random."
        )
    script = load_object(word)
    if not callable(script) or isinstance(script, type):
        raise UsageError(f"{word} must be a function of the observation, but is {script!r}.")
    return Entrant(word, script=script)


def _trained(name: str, saved: SavedPolicy, trust: bool) -> Entrant:
    try:
        return Entrant(name, Policy(*policy_file.build(saved, OwnModels(), trust)), run=saved.run)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _snapshots(word: str, trust: bool) -> list[Entrant]:
    """Of a checkpoint, or of a run's newest, each named `WORD@STEP`."""
    saved = policy_file.read(word)
    if saved.file.name == policy_file.POLICY:
        checkpoint = (
            checkpoints.newest(saved.run)[0]
            if saved.run and checkpoints.listed(saved.run)
            else None
        )
        shared = checkpoint.shared if checkpoint else {}
    else:
        shared = unpack(saved.file)[1]
    stacks = {}
    for key in (key for key in shared if key.startswith(WEIGHTS)):
        group, _, name = key.removeprefix(WEIGHTS).partition("/")
        stacks[actor_prefix(group) + name] = shared[key]
    found = []
    for place, step in enumerate(shared[STEPS].tolist() if STEPS in shared else ()):
        if step >= 0:
            tensors = saved.tensors | {name: stack[place] for name, stack in stacks.items()}
            found.append(_trained(f"{word}@{step}", replace(saved, tensors=tensors), trust))
    return found
