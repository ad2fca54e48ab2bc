"""`env.signals`: each agent's number of each step, whatever the API and the grouping."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from mappo.adapters.wrappers import EmptySlotRewards, TerminalTimeLimits, regrouped
from mappo.errors import MappoWarning, RunError, UsageError
from mappo.groups import assign_groups
from mappo_envs.speaker_listener import SpeakerListener
from tests.support import small_envs as envs
from tests.support.playing import opened, play, run, source_of

COST = {"signals": ["cost"]}


def costs(steps):
    """Of environment 0: a row per step, across all groups."""
    return [[x for group in s.signals.values() for x in group["cost"][0].tolist()] for s in steps]


def with_infos(base, infos):
    class Informing(base):
        def step(self, actions):
            return *super().step(actions)[:4], infos

    return Informing


class Costly(envs.Dying):
    def info(self, agent):
        return {} if self.t == 3 else {"cost": np.array([10 * self.t + int(agent[-1])])}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_is_from_before_the_reset_and_zero_where_it_is_missing(workers):
    steps = run(lambda: Costly(agents=2), 5, workers=workers, **COST)
    assert costs(steps) == [[10, 11], [20, 21], [0, 0], [0, 41], [10, 11]]
    assert steps[0].signals["agent"]["cost"].dtype == torch.float32


@pytest.mark.parametrize(
    ("base", "infos", "expected"),
    [
        (envs.Echo, {"cost": True}, [1]),
        (envs.Lists, [{"cost": 1}, {"cost": 2}], [1, 2]),
        (envs.Lists, {"cost": [1, 2]}, [1, 2]),
        (envs.Lists, {"cost": 3}, [3, 3]),
        (envs.Counting, {"cost": {"agent_1": 4}}, [0, 4]),
        (envs.Counting, {"agent_0": {"cost": None}, "agent_1": {"cost": np.int8(2)}}, [0, 2]),
        (envs.RockPaperScissors, {"__common__": {"cost": 5}, "player2": {"cost": 6}}, [5, 6]),
        (envs.Nim, {"player1": {"cost": 1}, "player2": {"cost": 2}}, [1, 2]),
    ],
)
def test_every_place_in_the_infos(base, infos, expected):
    assert costs(run(with_infos(base, infos), 1, **COST)) == [expected]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("a new dict", [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0]]),
        ("in place", [[1, 0], [0, 1], [0, 0], [1, 0], [1, 1]]),
        ("everyone's", [[1, 1]] * 5),
    ],
)
def test_an_aec_info_counts_once_though_it_stays(style, expected):
    class Fined(envs.Duel):
        def step(self, action):
            if action is not None and style == "in place":
                self.infos[self.agent_selection]["cost"] = 1
            elif action is not None:
                fined = self.agents if style == "everyone's" else [self.agent_selection]
                self.infos.update({agent: {"cost": 1} for agent in fined})
            super().step(action)

    assert costs(run(lambda: Fined(moves=5), 10, **COST)) == expected * 2


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [("high", UsageError, "'high'"), ([1, 2], UsageError, "one number"), (np.nan, RunError, "NaN")],
)
def test_what_is_not_one_finite_number_is_named(value, kind, words):
    with pytest.raises(kind, match=rf"agent 'agent_1', infos\['cost'\].*{words}") as caught:
        run(with_infos(envs.Counting, {"agent_1": {"cost": value}}), 1, **COST)
    assert "step 1 of environment 0" in str(caught.value)


@pytest.mark.parametrize(("length", "steps"), [(3, 4), (1000, 101)])
def test_a_key_that_never_comes_is_told_once_with_those_that_do(length, steps):
    env = with_infos(envs.Counting, {"agent_0": {"costs": 1}})
    with pytest.warns(MappoWarning, match="'cost' has not come.*'costs'") as caught:
        run(lambda: env(length=length), steps, **COST)
    assert len(caught) == 1


def test_a_key_that_comes_at_the_last_step_is_not_missed():
    class Late(envs.Counting):
        def info(self, agent):
            return {"cost": 1} if self.t == self.length else {}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert costs(run(Late, 7, **COST))[4] == [1, 1]


def test_signals_follow_their_agents_through_the_wrappers():
    with opened(Costly, **COST) as batch:
        spec = assign_groups(batch.spec, {"x": ["agent_2", "agent_0"], "y": ["agent_1"]})
        env = TerminalTimeLimits(EmptySlotRewards(regrouped(batch, spec, torch.device("cpu"))))
        assert costs(play(env, 2)[1]) == [[10, 12, 11], [20, 22, 21]]


def task_that_gives(signals):
    class Signalling(SpeakerListener):
        def step(self, actions):
            return replace(super().step(actions), signals=signals(self.num_envs))

    return Signalling


def test_a_tensor_task_fills_the_field_for_the_groups_that_it_likes():
    task = task_that_gives(lambda envs: {"listener": {"cost": torch.ones(envs, 1)}})
    with opened(task, **COST) as batch:
        spec = assign_groups(batch.spec, {"x": ["speaker*"], "y": ["listener*"]})
        assert costs(play(regrouped(batch, spec, torch.device("cpu")), 1)[1]) == [[0, 1]]
    with pytest.warns(MappoWarning, match="'fuel' has not come.*'cost'"):
        source_of(task, signals=["fuel"])
    with pytest.raises(UsageError, match=r"signals\['listener'\]\['cost'\] must be.*\[B, A\]"):
        source_of(task_that_gives(lambda envs: {"listener": {"cost": torch.ones(envs)}}))


def test_vmas_gives_each_agent_its_own():
    keys = ["pos_rew", "final_rew", "agent_collisions"]
    kwargs = {"n_agents": 2, "shared_rew": False}
    for step in run("vmas/navigation", 3, envs=2, signals=keys, kwargs=kwargs, max_steps=2):
        torch.testing.assert_close(
            sum(step.signals["agent"].values()), step.outcomes["agent"].reward
        )
    with pytest.warns(MappoWarning, match="'cost' has not come.*'pos_rew'"):
        source_of("vmas/navigation", **COST)


@pytest.mark.parametrize(
    ("infos", "signals"),
    [
        ({"agent_0": {"kpi": {"cost": 1}}, "agent_1": {"kpi": {"cost": 3}}}, [1, 3]),
        ({"kpi": {"cost": 2}}, [2, 2]),
        ({"kpi.cost": 2, "kpi": {"cost": 9}}, [2, 2]),
    ],
    ids=["by agent", "for all", "a dot in the name"],
)
def test_a_dot_reaches_into_nested_infos(infos, signals):
    make = with_infos(envs.Dying, infos)
    (step,) = run(lambda: make(agents=2), 1, metrics=["kpi.cost"], signals=["kpi.cost"])
    assert step.metrics["kpi.cost"].tolist() == [2]
    assert step.signals["agent"]["kpi.cost"].tolist() == [signals]


def test_a_dot_reaches_into_the_nested_infos_of_vmas():
    import vmas
    from vmas.scenarios.mpe.simple import Scenario

    class Informing(Scenario):
        def info(self, agent):
            return {"kpi": {"cost": torch.full((self.world.batch_dim,), 2.0)}}

    def make(num_envs, device):
        return vmas.make_env(Informing(), num_envs, device)

    (step,) = run(make, 1, metrics=["kpi.cost"], signals=["kpi.cost"])
    assert step.metrics["kpi.cost"].tolist() == step.signals["agent"]["kpi.cost"][0].tolist() == [2]
    with pytest.raises(UsageError, match=r"as kpi\.NAME"):
        run(make, 1, metrics=["kpi"])
