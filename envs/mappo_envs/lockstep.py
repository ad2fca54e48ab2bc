"""The batched protocol for tasks whose episodes all have the same time limit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from zlib import crc32

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from mappo.algorithm.execution import AS_WRITTEN, Replay
from mappo.errors import UsageError
from mappo.models.replayable import is_replayable, replayable
from mappo.spec import EnvSpec, GroupSpec, Outcome, Slots, TimeStep, View
from mappo.trees import Tree, tree_map
from mappo_envs.arguments import count
from mappo_envs.cohorts import Cohorts
from mappo_envs.device_clock import DeviceClock, PythonClock
from mappo_envs.replayed_rules import ReplayedRules
from mappo_envs.staggered import StaggeredClock


def team(name: str, size: int, observation_space: Space, action_space: Space) -> GroupSpec:
    """The agents `name_0`, `name_1` and so on."""
    return GroupSpec(tuple(f"{name}_{i}" for i in range(size)), observation_space, action_space)


@replayable
class Lockstep(ABC):
    """Keeps the clock, the masks and the random stream, so that a task only has its rules.

    A task writes into tensors that last as long as it does, so the records that point to them are
    built once. The clock is a Python int, so no step has to ask the device whether it is the last.
    Inside a CUDA graph, `DeviceClock` keeps it instead, so our tasks' rules read it through `_at`.

    A task whose episodes can also end early passes `finished`. Its environments then fall out of
    step, and a `StaggeredClock` keeps the time of each.

    A task whose own class body sets `env_axis` lets some of its episodes be cut, and `Cohorts` then
    keep the time. Its rules must use `_at`, and keep all that an episode needs in `variables`.
    """

    all_slots_live = True
    env_axis = -1  # of every variable: 0 or -1

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: int,
        device: torch.device | str,
        *,
        length: int,
        observation: dict[str, Tree],  # [B, A, ...] per group, written by `_observe`
        state: Tree = None,  # [B, ...] written by `_observe`
        variables: dict[str, Tensor],  # all that a resume needs, beside the clock and the stream
        terminates: bool = False,  # whether the last step is the task's true end, or a time limit
        metrics: dict[str, Tensor] | None = None,  # [B] each, written by `_advance`
        finished: Tensor | None = None,  # [B] the episode terminates now, written by `_advance`
    ) -> None:
        self.spec = spec
        self.num_envs = num_envs = count("num_envs", num_envs)
        self.length = length
        self.clock = 0  # steps taken in this episode
        self.cohorts: Cohorts | None = None  # in the place of `clock`, while there are several
        self._device_clock: DeviceClock | None = None  # while that keeps the time
        self._replayed_rules = ReplayedRules(self)
        self._play_rules: Callable[[dict[str, Tree]], None] | None = None  # inside `replaying`
        self._no, self._yes = torch.tensor([False, True], device=device)
        self.generator = torch.Generator(device)
        self.reward = {  # [B, A] per group, written by `_advance`
            name: torch.zeros(num_envs, len(group.agents), dtype=torch.float32, device=device)
            for name, group in spec.groups.items()
        }
        self._variables = variables
        self._terminates = terminates

        def mask(group: str, value: bool) -> Tensor:
            return torch.full_like(self.reward[group], value, dtype=torch.bool)

        def time_step(last: bool) -> TimeStep:
            slots = {g: Slots.everyone(observation[g], mask(g, last)) for g in spec.groups}
            ended, cut = last and terminates, last and not terminates
            outcomes = {
                g: Outcome(self.reward[g], mask(g, ended), mask(g, cut), mask(g, False))
                for g in spec.groups
            }
            first = torch.full((num_envs,), last, device=device)
            return TimeStep(View(slots, first, state), outcomes, metrics=metrics or {})

        self._ordinary, self._last = time_step(last=False), time_step(last=True)
        self.staggered = None if finished is None else StaggeredClock(self, finished)

    @abstractmethod
    def _start(self) -> None:
        """Draw new episodes from `generator`."""

    @abstractmethod
    def _advance(self, actions: dict[str, Tree]) -> None:
        """Apply the actions and write `reward`. The clock already counts this step."""

    @abstractmethod
    def _observe(self) -> None:
        """Write the observations and the state."""

    @abstractmethod
    def render(self) -> np.ndarray:
        """Environment 0 as uint8 `[H, W, 3]`."""

    def reset(self, seed: int) -> View:
        self.generator.manual_seed(int(seed))
        self._restart()
        return self._last.view

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        if self.staggered:
            return self.staggered.step(actions)
        if self._device_clock:
            return self._device_clock.step(actions)
        if self.cohorts:
            return self._step_cohorts(self.cohorts, actions)
        self.clock += 1
        self._run_rules(actions)
        if self.clock < self.length:
            return self._ordinary
        final = None if self._terminates else tree_map(torch.clone, self._ordinary.view)
        self._restart()
        return TimeStep(self._last.view, self._last.outcomes, final, self._last.metrics)

    @property
    def can_cut(self) -> bool:
        """A subclass may read `clock`, or keep more than `variables`, so it has to say so again."""
        return bool(self.staggered) or "env_axis" in vars(type(self))

    @property
    def fixed_length(self) -> int | None:
        return None if self.staggered else self.length

    def cut_episodes(self, envs: Tensor) -> View:
        if self.staggered:
            self.staggered.now.masked_fill_(envs, 0)
        else:
            self._set_clocks(self._each_clock().masked_fill_(envs, 0))
        self._restart_only(envs)
        return self._last.view

    def repeats_after(self, steps: int) -> bool:
        """Whether rollouts of this many steps all run the same Python."""
        whole_episodes = steps % self.length == 0 and self.clock < self.length
        return bool(self.staggered) or (whole_episodes and not self.cohorts)

    def clock_for_replay(
        self, steps: int, replay: Replay = AS_WRITTEN
    ) -> DeviceClock | StaggeredClock | PythonClock:
        """What keeps the time in compiled or captured rollouts of this many steps."""
        if not is_replayable(type(self)):  # its rules may read `clock`
            return PythonClock(self, steps)
        if self.staggered:
            self.staggered.replay = replay
        return self.staggered or DeviceClock(self, steps, replay)

    @contextmanager
    def replaying(self, replay: Replay) -> Iterator[None]:
        """For one rollout, in which the rules go through `replay`."""
        self._play_rules = self._replayed_rules.replayed(replay)
        try:
            yield
        finally:
            self._play_rules = None

    def state_dict(self) -> dict[str, Tensor]:
        saved = {name: tensor.clone() for name, tensor in self._saved().items()}
        clock = self._each_clock() if self.cohorts else torch.tensor(self.clock)
        return saved | {"clock": clock, "generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._saved().items():
            found = tuple(state[name].shape) if name in state else "absent"
            if found != tuple(tensor.shape):
                raise UsageError(
                    f"The saved task's {name} is {found}, but this task's is {tuple(tensor.shape)}."
                    " Build it with the same arguments and number of environments."
                )
        for name, tensor in self._saved().items():
            tensor.copy_(state[name])
        self._set_clocks(state["clock"])
        stream = state["generator"].cpu().clone()
        if stream.shape == self.generator.get_state().shape:
            self.generator.set_state(stream)
        else:  # Saved on another kind of device, whose stream this one cannot continue.
            self.generator.manual_seed(crc32(bytes(stream.tolist())))
        self._observe()

    def close(self) -> None:  # noqa: B027
        """There is nothing to release."""

    def _run_rules(self, actions: dict[str, Tree]) -> None:
        with torch.inference_mode():  # spares each small operation autograd's bookkeeping
            (self._play_rules or self._advance_and_observe)(actions)

    def _advance_and_observe(self, actions: dict[str, Tree]) -> None:
        self._advance(actions)
        self._observe()

    def _at(self, step: int) -> Tensor:
        """Whether this many steps of the episode have been taken: `[B]`, or one flag for all."""
        if self._replayed_rules.now is not None:
            return self._replayed_rules.now == step
        if self.staggered:
            return self.staggered.now == step
        if self._device_clock:
            return self._device_clock.now == step
        if self.cohorts:
            return self._each_clock() == step if step in self.cohorts.clocks else self._no
        return self._yes if self.clock == step else self._no

    def _clocks(self) -> list[int]:
        return self.cohorts.clocks if self.cohorts else [self.clock]

    def _each_clock(self) -> Tensor:
        if self.cohorts:
            return self.cohorts.each_clock()
        return torch.full((self.num_envs,), self.clock, device=self._no.device)

    def _set_clocks(self, each: Tensor) -> None:
        """From `[B]` clocks, or from one for all."""
        clocks, member = each.to(self._no.device).unique(return_inverse=True)
        self.clock = int(clocks[0])
        self.cohorts = Cohorts(clocks.tolist(), member) if len(clocks) > 1 else None

    def _step_cohorts(self, cohorts: Cohorts, actions: dict[str, Tree]) -> TimeStep:
        cohorts.clocks = [clock + 1 for clock in cohorts.clocks]
        self._run_rules(actions)
        if max(cohorts.clocks) < self.length:
            return self._ordinary
        final = None if self._terminates else tree_map(torch.clone, self._ordinary.view)
        over = cohorts.each_clock() >= self.length
        cohorts.clocks = [clock if clock < self.length else 0 for clock in cohorts.clocks]
        self._restart_only(over)
        return self._ending(over, final)

    def _ending(self, over: Tensor, final: View | None) -> TimeStep:
        """The step on which the episodes of `over [B]` end."""

        def either(last: Tensor, ordinary: Tensor) -> Tensor:
            return last if last is ordinary else last.where(_along(over, last, 0), ordinary)

        return replace(tree_map(either, self._last, self._ordinary), final=final)

    def _by_env(self, values: Tensor, variable: Tensor) -> Tensor:
        """`values [B]`, in a shape that broadcasts to the variable's."""
        return _along(values, variable, self.env_axis)

    def _saved(self) -> dict[str, Tensor]:
        return self._variables | ({"clocks": self.staggered.now} if self.staggered else {})

    def _restart(self) -> None:
        self.clock, self.cohorts = 0, None
        if self.staggered:
            self.staggered.now.zero_()
        self._start()
        self._observe()

    def _restart_only(self, envs: Tensor) -> None:
        """`_start` draws for all environments, so the others are put back."""
        kept = tree_map(torch.clone, self._variables)
        self._start()
        for name, x in self._variables.items():
            x.copy_(x.where(self._by_env(envs, x), kept[name]))
        self._observe()


def _along(values: Tensor, like: Tensor, axis: int) -> Tensor:
    shape = [1] * like.ndim
    shape[axis] = -1
    return values.view(shape)
