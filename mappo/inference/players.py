"""Groups that are not trained: random, scripted, or played by an earlier run."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mappo.adapters.native import native_values, stack_values
from mappo.config.keys import Config, ModelConfig, from_yaml, opponents_named, run_of, was_set
from mappo.errors import UsageError
from mappo.models.distribution import Distribution
from mappo.models.networks import OwnModels
from mappo.models.players import ActorState, Player, PolicyStep
from mappo.models.random_player import RandomPlayer
from mappo.models.slot_mapping import SlotMapping
from mappo.policy import Policy
from mappo.run import checkpoints, policy_file
from mappo.run.policy_file import SavedPolicy
from mappo.spaces import leaves
from mappo.spec import EnvSpec, GroupSpec, Slots
from mappo.system.imports import load_object
from mappo.trees import Tree, tree_get, tree_map


def held_opponents(config: Config) -> dict[str, SavedPolicy]:
    """The opponents as they were when the config's run met them, but for those named anew.

    A fixed one goes by its group, and one of a league by its key.
    """
    run = run_of(config)
    named = {key: how for key, how in opponents_named(config).items() if not was_set(config, key)}
    experiment = checkpoints.newest_experiment(run) if run and named else None
    if experiment is None:
        return {}
    trained = opponents_named(from_yaml(experiment.config))
    kept = (key.removeprefix("fixed.") for key, how in named.items() if trained.get(key) == how)
    return {name: experiment.opponents[name] for name in kept if name in experiment.opponents}


def held_keys(held: Mapping[str, SavedPolicy]) -> set[str]:
    """The keys that name these opponents. The paths in them are not read."""
    return {name if name.startswith("league.others.") else f"fixed.{name}" for name in held}


def fixed_players(
    spec: EnvSpec,
    fixed: Mapping[str, str],
    config: ModelConfig,
    device: torch.device,
    trust: bool,
    held: Mapping[str, SavedPolicy] | None = None,
    key: str | None = None,  # that names them, if it is not `fixed`
) -> dict[str, Player]:
    players: dict[str, Player] = {}
    for name, how in fixed.items():
        group, normalize = spec.groups[name], config.normalize_observations
        if how.lower() == "random":
            players[name] = RandomPlayer(group, normalize)
        elif (saved := (held or {}).get(key or name)) or os.path.exists(os.path.expanduser(how)):
            saved = saved or policy_file.read(how)
            policy = Policy(*policy_file.build(saved, OwnModels(), trust)).to(device)
            try:
                players[name] = EarlierRun(group, normalize, policy.actor_for(group), saved)
            except UsageError as error:
                if key is None:
                    raise
                cause = str(error).rpartition(". ")[0]  # the last sentence is advice for `fixed`
                raise UsageError(
                    f"{key}={how}: {cause}. A member of the pool takes every side in turn, so name "
                    "a run that has trained them all, with the same spaces and groups."
                ) from None
        elif ":" in how:
            players[name] = ScriptedPlayer(group, normalize, load_object(how))
        else:
            raise UsageError(
                f"{key or f'fixed.{name}'}={how}: there is no such run. Give random, a run folder, "
                "or module:callable."
            )
    return players


def league_players(
    config: Config,
    spec: EnvSpec,
    device: torch.device,
    trust: bool,
    held: Mapping[str, SavedPolicy],
) -> dict[str, dict[str, Player]]:
    """For each name under `league.others`, a player for each trained group."""
    trained, found = [name for name in spec.groups if name not in config.fixed], {}
    for name, how in config.league.others.items():
        every, key = dict.fromkeys(trained, how), f"league.others.{name}"
        players = fixed_players(spec, every, config.model, device, trust, held, key)
        found[name] = {group: player.to(device) for group, player in players.items()}
    return found


class ScriptedPlayer(Player):
    """`script(observation)` gives an action. It may also take `agent` and `action_mask`."""

    def __init__(self, group: GroupSpec, normalize: bool, script: Callable[..., Any]) -> None:
        super().__init__(group, normalize)
        if not callable(script) or isinstance(script, type):
            raise UsageError(f"A fixed group needs a function of the observation, not {script!r}.")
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
