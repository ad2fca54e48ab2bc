"""A group that is played by the user's own function or class."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from gymnasium import Space

from mappo.adapters.native import native_values, stack_values
from mappo.adapters.transformer import Transformer
from mappo.errors import UsageError
from mappo.models.distribution import Distribution
from mappo.models.players import ActorState, Player, PolicyStep
from mappo.spaces import leaves
from mappo.spec import AgentID, GroupSpec, Slots
from mappo.trees import Tree, tree_get, tree_map

Script = Callable[..., Any]


def check_script(script: Any) -> None:
    is_class = isinstance(script, type)
    if not callable(script) or (is_class and "__call__" not in dir(script)):
        raise UsageError(
            "A script must be a function of the observation, or a class with the method "
            f"__call__(self, observation), and not {script!r}."
        )
    if is_class:
        try:
            inspect.signature(script).bind(**dict.fromkeys(_takes(script, "agent")))
        except TypeError as error:
            raise UsageError(
                f"A script's class is built with no argument but `agent`, and {script.__name__} "
                f"is {error}. Give it a default."
            ) from None


class ScriptedPlayer(Player):
    """`script(observation)` gives an action. It may also take `agent` and `action_mask`.

    If the script is a class, each agent in each environment gets a new instance for every episode,
    and that instance is called. It sees its agent's own spaces, without padding and without earlier
    frames, but a picture comes as `env.resize` has made it.

    No checkpoint holds an instance, so a resumed run begins new episodes.
    """

    def __init__(self, group: GroupSpec, normalize: bool, script: Script) -> None:
        super().__init__(group, normalize)
        self._script, self._normalize = script, normalize
        self.keeps_state = isinstance(script, type)
        self._built_with = _takes(script, "agent") if self.keeps_state else set()
        self._extras: set[str] | None = None  # that a call takes, once there has been one
        self._instances: dict[tuple[int, int], Script] = {}  # by environment and slot
        self._transformers = [Transformer.of(group, agent) for agent in group.agents]

    def anew(self) -> "ScriptedPlayer":
        return ScriptedPlayer(self.group, self._normalize, self._script)

    def step(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        if self.keeps_state:
            for env, slot in slots.first.nonzero().tolist():
                self._instances.pop((env, slot), None)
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

    def peek(
        self, slots: Slots, state: ActorState, generator: torch.Generator | None
    ) -> PolicyStep:
        """Copies of the instances answer, so that the real ones never see this view."""
        real = self._instances
        try:
            self._instances = deepcopy(real)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"The script {self._script!r} is asked about steps that are not played, for the "
                f"critic's inputs, and so it is copied. That failed: {error}. Keep what cannot be "
                "copied outside the instance, or define __deepcopy__."
            ) from None
        try:
            return self.step(slots, state, generator)
        finally:
            self._instances = real

    def _choose(self, slots: Slots) -> Tree:
        acting = slots.acting
        seen = tree_map(lambda x: x[acting], slots.observation)
        observations = native_values(self.group.observation_space, seen)
        masks = None if slots.action_mask is None else slots.action_mask[acting].cpu().numpy()
        chosen = []
        for row, (env, slot) in enumerate(acting.nonzero().tolist()):
            own = self._transformers[slot]
            mask = None if masks is None else own.own_mask(masks[row])
            action = self._ask(env, slot, own.own_observation(observations[row]), mask)
            chosen.append(own.action(_checked(action, own.own_spaces[1], self.group.agents[slot])))
        return stack_values(self.group.action_space, chosen)

    def _ask(self, env: int, slot: int, observation: Any, mask: Any) -> Any:
        script, offered = self._script, {"agent": self.group.agents[slot], "action_mask": mask}
        if self.keeps_state:
            if (env, slot) not in self._instances:
                self._instances[env, slot] = script(**{k: offered[k] for k in self._built_with})
            script = self._instances[env, slot]
        if self._extras is None:
            self._extras = _takes(script, *offered)
        return script(observation, **{name: offered[name] for name in self._extras})


def _checked(action: Any, space: Space, agent: AgentID) -> Any:
    try:
        (typed,) = native_values(space, stack_values(space, [action]))
    except UsageError as error:
        raise UsageError(f"A script must return one {space}. {error}") from None
    if not all(x.space.contains(tree_get(typed, x.path)) for x in leaves(space)):
        raise UsageError(
            f"The script for agent {agent!r} returned {action!r}. Return an action in {space}."
        )
    return typed


def _takes(script: Script, *names: str) -> set[str]:
    """Those of the names that are among its parameters."""
    return set(names) & set(inspect.signature(script).parameters)
