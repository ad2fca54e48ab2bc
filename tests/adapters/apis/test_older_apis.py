"""SMAC's getters, the reference MAPPO's lists and the old gym package, against plain loops."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from mappo.adapters.old_gym import as_gymnasium
from mappo.errors import UsageError
from tests.support.habits import Crew, Wages, box, returned
from tests.support.playing import opened, row, run, source_of
from tests.support.trainers import FROZEN, small_trainer

T, F = True, False
LIMIT = 6


class Siege:
    """Units wait (1) or strike (2, 3) until the wall falls. Unit 0 dies at step 2."""

    def __init__(self, units=3, wall=14):
        self.units, self.wall = units, wall

    def begin(self):
        self.t, self.left = 0, self.wall

    def seen(self):
        return [np.float32([self.t, unit, self.left]) for unit in range(self.units)]

    def legal(self):
        dead = [self.t >= 2 and unit == 0 for unit in range(self.units)]
        return [[1, 0, 0, 0] if x else [0, 1, 1, self.t % 2] for x in dead]

    def advance(self, actions):
        assert all(
            type(a) is int and mask[a] for a, mask in zip(actions, self.legal(), strict=True)
        )
        damage = sum(max(action - 1, 0) for action in actions)
        self.t, self.left = self.t + 1, self.left - damage
        return damage + 10.0 * (self.left <= 0), self.left <= 0


class MultiAgentEnv:
    """SMAC and the particle environments each have a base class of RLlib's name."""


class Smac(Siege, MultiAgentEnv):
    def get_env_info(self):
        return {"n_agents": self.units, "n_actions": 4, "episode_limit": LIMIT}

    def get_obs(self):
        return self.seen()

    def get_state(self):
        return np.float32([self.t, self.left])

    def get_avail_agent_actions(self, unit):
        return self.legal()[unit]

    def seed(self):
        return 0

    def reset(self):
        self.begin()

    def step(self, actions):
        reward, won = self.advance(actions)
        return reward, won or self.t == LIMIT, {"battle_won": won}


class SmacLite(Siege, gymnasium.Env):
    """Its last unit declares fewer actions than its mask has, as a healer does."""

    observation_space = Tuple([Box(-99, 99, (3,))] * 3)
    action_space = Tuple([Discrete(4), Discrete(4), Discrete(3)])
    get_obs, get_state, get_avail_actions = Siege.seen, Smac.get_state, Siege.legal

    def reset(self, seed=None, options=None):
        self.begin()
        return tuple(self.seen()), {}

    def step(self, actions):
        reward, won = self.advance(actions)
        return tuple(self.seen()), reward, won, False, {"battle_won": won}


def smaclite():
    return gymnasium.wrappers.TimeLimit(SmacLite(), LIMIT)


class Lists(Siege, MultiAgentEnv):
    """As the reference wraps SMAC: its command line as `args`, and sizes in the place of spaces."""

    def __init__(self, args):
        super().__init__(getattr(args, "units", 3), getattr(args, "wall", 14))
        self.observation_space = [[3, [1, 3]]] * self.units
        self.action_space = [Discrete(4)] * self.units

    def states(self):
        return [[self.t, self.left]] * self.units

    def reset(self):
        self.begin()
        return self.seen(), self.states(), self.legal()

    def step(self, actions):
        reward, won = self.advance(actions)
        dones = [won or self.t == LIMIT or bool(mask[0]) for mask in self.legal()]
        infos = [{"bad_transition": self.t == LIMIT and not won, "battle_won": won}] * self.units
        return self.seen(), self.states(), [[reward]] * self.units, dones, infos, self.legal()


class ListsAndGetters(Lists):
    """The reference's own SMAC has both."""

    get_obs, get_avail_actions = Siege.seen, Siege.legal


class ListsInTuples(Lists):
    def __init__(self, args):
        super().__init__(args)
        self.observation_space = Tuple([Box(-99, 99, (3,))] * 3)
        self.share_observation_space = Tuple([Box(-99, 99, (2,))] * 3)
        self.action_space = Tuple(self.action_space)


class MasksByIndex(Smac):
    get_avail_actions, get_avail_agent_actions = Smac.get_avail_agent_actions, None


def one_rollout(env, keys):
    """The metrics and the joint actions of 40 steps of one environment."""
    with small_trainer(env, FROZEN, {"rollout.envs": 1, "rollout.length": 40}, keys) as trainer:
        metrics = trainer.loop.step()
        return metrics, trainer.loop.collector.rollout.decisions["agent"].action.discrete.flatten(
            1
        ).tolist()


@pytest.mark.parametrize("env", [Smac, MasksByIndex, smaclite, Lists, ListsInTuples])
def test_logged_returns_are_those_of_a_plain_loop(env):
    metrics, actions = one_rollout(env, {"env.metrics": ["battle_won"]})
    game, total, returns, wins = Siege(), 0, [], []
    game.begin()
    for joint in actions:
        reward, won = game.advance([int(action) for action in joint])
        total += reward
        if won or game.t == LIMIT:
            returns, wins, total = [*returns, total], [*wins, won], 0
            game.begin()
    assert len(set(returns)) > 1
    assert metrics["return/agent"] == pytest.approx(np.mean(returns))
    assert metrics["final/battle_won"] == pytest.approx(np.mean(wins))


@pytest.mark.parametrize("env", [Smac, Lists, ListsAndGetters])
def test_the_dead_earn_on_and_only_the_time_limit_is_bootstrapped(env):
    last = run(env, LIMIT, kwargs={"wall": 99})[-1]
    assert row(last.outcomes, "truncated") == [T, T, T]
    assert last.final.state[0, 0] == LIMIT and last.final.state.shape == (1, 2)
    ending = next(x for x in run(env, 20, kwargs={"wall": 1}) if x.view.first)
    assert row(ending.outcomes, "terminated") == [T, T, T]


def test_getters_need_no_masks_and_may_have_box_actions():
    class Plain(Smac):
        def get_avail_agent_actions(self, unit):
            raise NotImplementedError

        def step(self, actions):
            self.t += 1
            return 1.0, self.t == 3, {}

    class Smooth(Plain):
        action_space = (box(2),) * 3

        def get_avail_actions(self):
            return np.ones((3, 2))

    for env, space in ((Plain, Discrete(4)), (Smooth, box(2))):
        assert source_of(env).spec.groups["agent"].action_space == space
        assert returned(env) == 3


def test_one_agent_with_methods_of_those_names_is_no_team():
    getters = {"get_obs": Crew.observe, "get_avail_actions": lambda self: [1, 0]}
    source = source_of(lambda: type("Solo", (Crew,), getters)(box(3), Discrete(2), reward=0))
    assert source.api == "Gymnasium, one agent" and "get_avail_actions" in source.doubts[0]


@pytest.mark.parametrize(
    "getters",
    [
        {"get_obs": lambda self, agent: [0], "get_env_info": lambda self: {"n_agents": 2}},
        {"get_obs": lambda self: np.zeros(5), "get_env_info": lambda self: {"n_agents": 2}},
        {"get_obs": Crew.observe, "get_env_info": lambda self: "a small crew"},
        {"get_obs": Crew.observe, "get_avail_actions": lambda self: [[1], [0]]},
    ],
    ids=["by agent", "the whole world", "other info", "lists of legal actions"],
)
def test_a_tuple_of_agents_may_have_other_methods_of_those_names(getters):
    assert source_of(type("Own", (Crew,), getters)).api == "Gymnasium, a tuple of agents"


def test_a_wrapper_of_getters_changes_the_first_observation_too():
    def make():
        env = SmacLite()
        return gymnasium.wrappers.TransformObservation(env, np.negative, env.observation_space)

    with opened(make) as batch:
        assert row(batch.reset(0).groups, "observation")[:3] == [0, 0, -14]


def test_masks_are_found_past_a_getter_that_is_a_stub():
    class Stub(Smac):
        def get_avail_actions(self):
            raise NotImplementedError

    assert row(run(Stub, 1)[0].view.groups, "action_mask")[:4] == [F, T, T, T]


def test_states_that_differ_by_agent_all_reach_the_critic():
    class Own(Lists):
        def states(self):
            return [[self.t, unit] for unit in range(self.units)]

    assert run(Own, 1, kwargs={"units": 2})[0].view.state.tolist() == [[[1, 0], [1, 1]]]


def test_three_agents_observations_are_not_a_reset_of_three_values():
    class Particles(Siege, MultiAgentEnv):
        observation_space, action_space = [box(3)] * 3, [Discrete(3)] * 3
        discrete_action_input = False

        def reset(self):
            self.begin()
            return self.seen()

        def step(self, actions):
            self.t += 1
            return self.seen(), [[a[0] + a[1] + a[2]] for a in actions], [self.t == 4] * 3, [{}] * 3

    with pytest.raises(TypeError, match=r"env\.one_hot_actions=true"):
        source_of(Particles)
    assert returned(Particles, one_hot_actions=True) == 4


@pytest.fixture
def gym():
    return pytest.importorskip("gym")


def test_old_spaces_are_converted(gym):
    class FirstForm(gym.Space):
        low, high = np.array([0, 1]), np.array([4, 2])

    FirstForm.__name__ = "MultiDiscrete"
    old = gym.spaces
    parts = [old.Discrete(3, start=-1), old.MultiDiscrete([2, 3]), old.MultiBinary(2)]
    space = as_gymnasium(old.Dict(b=old.Box(0, 9, (2,), np.uint8), a=old.Tuple(parts)))
    new = Tuple([Discrete(3, start=-1), MultiDiscrete([2, 3]), MultiBinary(2)])
    assert space == Dict(a=new, b=Box(0, 9, (2,), np.uint8))
    assert as_gymnasium(FirstForm()) == MultiDiscrete([5, 2], start=[0, 1])


def test_old_spaces_by_agent_train(gym):
    def make():
        env = Wages()
        env.observation_space = gym.spaces.Dict(dict.fromkeys(env.ids, gym.spaces.Box(0, 9, (1,))))
        env.action_space = gym.spaces.Discrete(2)
        return env

    assert returned(make) == 8


def test_an_id_in_the_old_registry_returns_what_its_own_make_does(gym, monkeypatch):
    from gym.envs.classic_control import CartPoleEnv

    seeds = []

    class Pole(CartPoleEnv):
        def reset(self, seed=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    spec = gym.envs.registration.EnvSpec("OldPole-v0", Pole, max_episode_steps=15)
    monkeypatch.setitem(gym.envs.registry, spec.id, spec)
    metrics, actions = one_rollout("gym:OldPole-v0", {})
    starts = iter([seed for seed in seeds if seed])  # the first look uses the seed 0
    env, returns = gym.make("OldPole-v0", disable_env_checker=True), [0]
    env.reset(seed=next(starts))
    for (action,) in actions:
        _, reward, terminated, truncated, _ = env.step(int(action))
        returns[-1] += reward
        if terminated or truncated:
            env.reset(seed=next(starts))
            returns.append(0)
    assert 15 in returns
    assert metrics["return/agent"] == pytest.approx(np.mean(returns[:-1]))


def test_a_submodule_that_its_package_does_not_import_is_found(tmp_path):
    (package := tmp_path / "lazy_games").mkdir()
    (package / "__init__.py").touch()
    (package / "quiz_v0.py").write_text("from tests.support.habits import Quiz as parallel_env")
    assert source_of("lazy_games:quiz_v0").api == "PettingZoo parallel"


def test_an_unknown_id_names_the_form_with_a_package():
    with pytest.raises(UsageError, match="name that too: package:Switch9-v0"):
        source_of("Switch9-v0")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ids_work_in_a_pettingzoo_with_no_registry(monkeypatch):
    monkeypatch.delattr("pettingzoo.parallel_registry")
    assert source_of("classic/tictactoe").api == "PettingZoo AEC"
    assert source_of("classic/rps-v2").api == "PettingZoo parallel"
