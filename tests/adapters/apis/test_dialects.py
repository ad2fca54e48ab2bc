"""Environments that bend their API, as older and home-made ones do."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from mappo.errors import MappoWarning, UsageError
from tests.support import small_envs as envs
from tests.support.playing import row, run, source_of
from tests.support.small_envs import NUMBER, number

T, F = True, False


class OldGym:
    """Gym before 0.26: `seed()`, a bare observation, and one flag. `pack` makes agents of it."""

    def __init__(self, pack, spaces, timed_out):
        self.pack, self.timed_out = pack, timed_out
        self.observation_space, self.action_space = spaces

    def seed(self, seed):
        self.start = seed % 1000

    def reset(self):
        self.t = 0
        return self.pack(number(self.start))

    def step(self, action):
        self.t += 1
        done = self.t == 2
        info = {"TimeLimit.truncated": self.timed_out} if done else {}
        return self.pack(number(self.t)), self.pack(1.0), self.pack(done), info


@pytest.mark.parametrize("timed_out", [T, F])
@pytest.mark.parametrize(
    ("pack", "spaces", "agents"),
    [
        (lambda x: x, (NUMBER, Discrete(2)), 1),
        (lambda x: [x, x], ([NUMBER] * 2, [Discrete(2)] * 2), 2),
        (lambda x: (x, x), (Tuple([NUMBER] * 2), Tuple([Discrete(2)] * 2)), 2),
        (lambda x: np.array([x, x, x]), (NUMBER, Discrete(2)), 3),
        (lambda x: {"a": x, "b": x}, (NUMBER, Discrete(2)), 2),
    ],
)
def test_the_old_gym_api(pack, spaces, agents, timed_out):
    first, last = run(lambda: OldGym(pack, spaces, timed_out), 2, envs=2)
    assert row(first.outcomes, "reward") == row(last.outcomes, "reward") == [1] * agents
    assert row(last.outcomes, "truncated") == [timed_out] * agents
    assert row(last.outcomes, "terminated") == [not timed_out] * agents
    starts = next(iter(last.view.groups.values())).observation
    assert starts[0, 0] != starts[1, 0]


def test_two_bare_dict_observations_are_not_an_observation_and_an_info():
    spaces = [Dict(x=NUMBER)] * 2, [Discrete(2)] * 2
    assert (
        len(source_of(lambda: Pair(lambda x: [x, x], spaces, F)).spec.groups["agent"].agents) == 2
    )


class Pair(OldGym):
    def reset(self):
        return [{"x": x} for x in super().reset()]

    def step(self, action):
        seen, *rest = super().step(action)
        return [{"x": x} for x in seen], *rest


@pytest.mark.parametrize("flags", [lambda x: x, lambda x: {"__all__": x}])
def test_a_parallel_environment_may_give_one_reward_and_one_flag_for_all(flags):
    class Shared(envs.Counting):
        def step(self, actions):
            self.t += 1
            return {a: self.observe(a) for a in self.agents}, 3, flags(F), flags(self.t == 2), None

    last = run(Shared, 2)[-1]
    assert row(last.outcomes, "reward") == [3, 3]
    assert row(last.outcomes, "truncated") == [T, T]


@pytest.mark.parametrize("repeats_flag", [T, F])
def test_a_dead_agent_that_stays_listed_stays_dead_and_is_given_an_action(repeats_flag):
    class Unpruned(envs.Counting):
        def step(self, actions):
            assert set(actions) == set(self.agents)
            self.t += 1
            told = self.agents if repeats_flag or self.t == 1 else self.agents[1:]
            ended = {a: a == "agent_0" for a in told}
            return {a: self.observe(a) for a in told}, {}, ended, {}, {}

    steps = run(Unpruned, 3)
    assert [row(x.view.groups, "live") for x in steps] == [[F, T]] * 3


def test_an_aec_time_limit_that_empties_agents_is_a_truncation():
    class Abrupt(envs.Duel):
        def step(self, action):
            super().step(action)
            if self.t == self.moves:
                self.agents = []

    last = run(lambda: Abrupt(truncate=True), 3)[-1]
    assert row(last.outcomes, "truncated") == [T, T]
    assert row(last.final.groups, "observation") == [3, 3]


@pytest.mark.parametrize("base", [envs.Counting, envs.Duel])
@pytest.mark.parametrize("names", [["action_space"], ["observation_space", "action_space"]])
def test_pettingzoo_spaces_may_be_attributes(base, names):
    loose = type("Loose", (base,), {name: getattr(base(), name)("a") for name in names})
    assert source_of(loose).api == source_of(base).api
    run(loose, 6)


def test_unlisted_agents_are_found_by_playing():
    source = source_of(lambda: envs.Scheduled([[1]] * 6 + [[1, 0]] * 2, listed=False))
    assert source.spec.groups["agent"].agents == ("agent_0", "agent_1")


def test_unlisted_players_who_take_turns_are_found_by_playing():
    class Turns:
        observation_space, action_space = NUMBER, Discrete(2)

        def reset(self, seed=None):
            self.t = 0
            return {0: number(0)}, {}

        def step(self, actions):
            self.t += 1
            return {self.t % 6: number(0)}, {}, {"__all__": self.t == 9}, {}, {}

    assert row(run(Turns, 5)[-1].view.groups, "acting") == [F] * 5 + [T]


def test_unlisted_agents_that_keep_changing_need_a_capacity():
    class Fresh(envs.Scheduled):
        numbers = itertools.count()

        def reset(self, seed=None, options=None):
            self.schedule = [[next(self.numbers)]] * 2
            return super().reset(seed)

    with pytest.raises(UsageError, match=r"possible_agents.*env.capacity"):
        source_of(lambda: Fresh([[0], [0]], listed=False))


def test_numpy_ids_become_plain_ones():
    class Numbered(envs.Counting):
        def __init__(self):
            super().__init__()
            self.possible_agents = np.arange(2)

        def reward(self, agent):
            return np.array([agent + 1.0])

    assert list(map(type, source_of(Numbered).spec.groups["agent"].agents)) == [int, int]
    assert row(run(Numbered, 1)[0].outcomes, "reward") == [1, 2]


def test_axes_of_one_in_an_observation_are_forgiven():
    class Column(envs.Counting):
        def observation_space(self, agent):
            return Box(0, 9, (2,))

        def observe(self, agent):
            return [[self.t], [7]]

    assert row(run(Column, 1)[0].view.groups, "observation") == [1, 7, 1, 7]


@pytest.mark.parametrize("habit", ["tidy", "stale", "cleared early", "never summed", "running"])
def test_aec_totals_do_not_depend_on_how_rewards_are_kept(habit):
    class Keeper(envs.Duel):
        """Every third move pays a 1 and b 10. The reset pays each 100."""

        def reset(self, seed=None, options=None):
            super().reset(seed)
            if habit != "never summed":
                self._cumulative_rewards = {"a": 100, "b": 100}

        def step(self, action):
            mover = self.agent_selection
            self.t += 1
            self.agent_selection = "b" if mover == "a" else "a"
            if habit != "running":
                self._cumulative_rewards[mover] = 0
            if habit != "stale":
                self._clear_rewards()
            if self.t % 3 == 0:
                self.rewards = {"a": 1, "b": 10}
                if habit != "never summed":
                    self._accumulate_rewards()
            if habit == "cleared early":
                self._clear_rewards()
            self.terminations = dict.fromkeys(self.agents, self.t == 10)

    totals = np.sum([row(x.outcomes, "reward") for x in run(Keeper, 20)], 0) / 2
    assert totals.tolist() == ([3, 30] if habit == "never summed" else [103, 130])


def test_a_category_outside_its_space_warns_once():
    class Overflowing(envs.Dying):
        def observation_space(self, agent):
            return Discrete(3, start=1)

        def observe(self, agent):
            return self.t + 1

    with pytest.warns(MappoWarning, match=r"'agent_1', observation: .* returned 4") as caught:
        run(Overflowing, 5)
    assert len(caught) == 1
