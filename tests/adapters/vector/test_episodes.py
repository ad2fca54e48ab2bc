"""Who is there, who moves and what stood before a reset, against numbers worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo.test.example_envs import generated_agents_parallel_v0

from mappo.errors import MappoWarning, RunError, UsageError
from mappo.spaces import flatten
from tests.support import small_envs as envs
from tests.support.playing import opened, play, row, run, source_of

T, F = True, False


def test_final_holds_what_stood_before_the_reset():
    *earlier, last = run(envs.Counting, 5)
    assert all(step.final is None and not step.view.first.any() for step in earlier)
    assert row(last.outcomes, "truncated") == [T, T]
    assert row(last.final.groups, "observation") == [5, 5]
    assert row(last.final.groups, "acting") == [T, T]
    assert (last.final.state.item(), last.final.first.item()) == (5, F)
    assert (last.view.state.item(), last.view.first.item()) == (0, T)
    assert row(last.view.groups, "first") == [T, T]


def test_final_is_the_view_in_environments_that_go_on():
    lengths = iter([9, 2, 3])
    step = run(lambda: envs.Counting(length=next(lengths)), 3, envs=2)[-1]
    assert step.view.first.tolist() == [F, T]
    assert step.final.state.flatten().tolist() == [1, 3]


def test_agents_die_one_by_one_and_their_last_rewards_count():
    steps = run(envs.Dying, 6)
    assert np.sum([row(x.outcomes, "reward") for x in steps], 0).tolist() == [2, 8, 18]
    assert np.argmax([row(x.outcomes, "terminated") for x in steps], 0).tolist() == [1, 3, 5]
    assert row(steps[3].view.groups, "acting") == [F, F, T]
    assert [step.view.first.item() for step in steps] == [F] * 5 + [T]


def test_joining_and_coming_back_start_a_new_life():
    steps = run(lambda: envs.Scheduled([[0], [0, 1], [0], [0, 1], [0, 1]]), 3)
    assert [row(x.view.groups, "first") for x in steps] == [[F, T], [F, F], [F, T]]
    assert row(steps[0].outcomes, "reward") == [1, 2]


def test_an_agent_that_joins_finished_is_paid_but_never_live():
    last = run(lambda: envs.Scheduled([[0], [0, 1]]), 1)[0]
    assert row(last.outcomes, "reward") == [1, 2]
    assert row(last.outcomes, "truncated") == row(last.final.groups, "live") == [T, F]


def test_termination_wins_over_truncation():
    last = run(lambda: envs.Scheduled([[0, 1], [1]]), 1)[0]
    assert row(last.outcomes, "terminated") == [T, F]
    assert row(last.outcomes, "truncated") == row(last.final.groups, "live") == [F, T]


def test_max_steps_cuts_the_survivors_and_lets_a_death_stand():
    last = run(envs.Dying, 2, max_steps=2)[-1]
    assert row(last.outcomes, "terminated") == [T, F, F]
    assert row(last.outcomes, "truncated") == [F, T, T]
    assert last.view.first.item()


def test_a_missing_final_observation_falls_back_to_the_last_with_one_warning():
    class Silent(envs.Counting):
        def observe(self, agent):
            return None if (self.t, agent) == (5, "agent_1") else envs.number(self.t)

    with pytest.warns(MappoWarning, match="agent 'agent_1' was truncated") as caught:
        last = run(Silent, 10, envs=2)[-1]
    assert len(caught) == 1
    assert row(last.final.groups, "observation") == [5, 4]
    assert row(last.final.groups, "observed") == [T, T]


def test_one_tick_is_one_move_and_everyone_is_paid_on_it():
    steps = run(envs.Duel, 4)
    assert [row(x.outcomes, "reward") for x in steps] == [[1, -10], [-20, 2], [3, -30], [1, -10]]
    assert [row(x.outcomes, "waits") for x in steps[:3]] == [[T, F], [F, T], [F, F]]
    assert row(steps[2].outcomes, "terminated") == row(steps[2].view.groups, "first") == [T, T]


def test_a_game_can_end_before_a_player_moves():
    step = run(envs.Duel, 1, kwargs={"moves": 1})[0]
    assert row(step.outcomes, "reward") == [1, -10]
    assert row(step.outcomes, "terminated") == [T, T]


@pytest.mark.parametrize("keys", [{"kwargs": {"truncate": T}}, {"max_steps": 3}])
def test_at_a_time_limit_only_the_next_player_would_act(keys):
    last = run(envs.Duel, 3, **keys)[-1]
    assert row(last.final.groups, "acting") == [F, T]
    assert row(last.outcomes, "waits") == [T, F]
    assert row(last.final.groups, "observation") == [3, 3]


def test_aec_dead_steps_are_no_ticks():
    from pettingzoo.utils import parallel_to_aec

    def make():
        env = envs.Dying()
        env.metadata, env.render_mode = {}, None
        return parallel_to_aec(env)

    steps = run(make, 12)  # two rounds of three players, two of two and two of one
    assert [step.view.first.item() for step in steps] == [F] * 11 + [T]
    assert np.sum([row(x.outcomes, "reward") for x in steps], 0).tolist() == [2, 8, 18]


def test_rllib_agents_are_found_from_dict_spaces_alone():
    source = source_of(envs.Reach)
    assert source.api.startswith("RLlib") and not source.turn_based
    assert source.spec.groups["agent"].agents == ("0", "65537")
    assert list(source.spec.groups["agent"].observation_space) == ["current_pos", "target"]


def test_rllib_both_all_flags_at_a_time_limit_are_a_truncation():
    last = run(envs.Several, 3, kwargs={"id": "Pendulum-v1", "limit": 3})[-1]
    assert row(last.outcomes, "truncated") == row(last.final.groups, "acting") == [T, T]


def test_rllib_all_ends_the_player_that_was_waiting():
    with opened(envs.GuessTheNumber) as batch, pytest.warns(MappoWarning, match="agent 0 "):
        assert row(batch.reset(0).groups, "acting") == [T, F]
        for _ in range(4):
            step = batch.step({"agent": torch.tensor([[0, 1]])})
    assert row(step.outcomes, "reward") == [1, -1]
    assert row(step.outcomes, "truncated") == [T, T]
    assert row(step.outcomes, "waits") == [T, F]
    assert row(step.final.groups, "observation") == [3, 1]


def test_rllib_steps_that_observe_nobody_are_folded_into_the_tick():
    class Slow(envs.RockPaperScissors):
        def step(self, actions):
            seen = {} if actions else {"player1": 0, "player2": 0}
            return seen, {"player1": 1, "__all__": 9}, {"__all__": False}, {}, {}

    step = run(Slow, 1)[0]
    assert row(step.outcomes, "reward") == [2, 0]
    assert row(step.view.groups, "acting") == [T, T]


def test_list_flags_end_each_agent_once():
    steps = run(envs.Lists, 3)
    assert [row(x.outcomes, "terminated") for x in steps] == [[T, F], [F, F], [F, F]]
    assert row(steps[-1].outcomes, "truncated") == [F, T]


@pytest.mark.parametrize(
    "space",
    [
        Tuple([Discrete(2), Discrete(3, start=-1)]),
        Dict(a=Box(-1, 1, ()), b=Box(0, 9, (2, 1), np.uint16)),
        Tuple([Dict(x=MultiDiscrete([[2, 3]], start=[[5, -2]]), y=MultiBinary((2, 2)))] * 3),
        Box(-1, 1, (3, 3, 5), np.float64),
    ],
    ids=str,
)
def test_a_single_agents_nested_actions_arrive_whole(space):
    with opened(lambda: envs.Echo(space), envs=2) as batch:
        _, steps, actions = play(batch, 3)
    assert batch.spec.groups["agent"].agents == ("agent_0",)
    for step, sent in zip(steps, actions, strict=True):
        seen = step.view.groups["agent"].observation
        assert torch.equal(flatten(space, seen), flatten(space, sent["agent"]))


def test_capacity_hands_a_freed_slot_to_the_next_arrival():
    def make():
        return envs.Scheduled([[0, 1], [1], [1, 2], [1, 2], [1, 2]], listed=False)

    assert source_of(make, capacity=2).spec.groups["agent"].anonymous
    steps = run(make, 2, capacity=2)
    assert row(steps[1].view.groups, "first") == [T, F]
    assert row(steps[1].outcomes, "reward") == [3, 2]
    with pytest.raises(RunError, match=r"'agent_1' joined environment 0.*env.capacity"):
        run(make, 2, capacity=1)


def test_kinds_whose_spaces_change_between_episodes_are_refused():
    with pytest.raises(UsageError, match="must stay the same"):
        source_of(generated_agents_parallel_v0.parallel_env, capacity=30)


def test_metrics_are_averaged_over_agents_and_nan_where_unreported():
    class Reporting(envs.Counting):
        def info(self, agent):
            return {"pay": self.reward(agent), "text": "hi"} if self.t == 5 else {}

    steps = run(Reporting, 5, metrics=["pay"])
    assert steps[3].metrics["pay"].isnan().all() and steps[4].metrics["pay"].item() == 1.5
    with pytest.raises(UsageError, match=r"infos\['text'\]"):
        run(Reporting, 5, metrics=["text"])
    for step in run(envs.RockPaperScissors, 5, metrics=["win"]):
        assert step.metrics["win"].item() == row(step.outcomes, "reward")[0]


def test_state_is_not_called_unless_asked_for():
    calls = []

    class Watched(envs.Counting):
        def state(self):
            calls.append(self.t)
            return {"clock": self.t, "map": np.zeros((2, 3))}

    assert source_of(Watched).spec.state_space["map"].shape == (2, 3)
    with opened(Watched, state=False) as batch:
        calls.clear()
        assert play(batch, 6)[0].state is None
    assert not calls


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("nan", RunError, "agent 'agent_1', observation: .*step 7 of environment 1 returned NaN"),
        ("reward", RunError, "agent 'agent_1', reward: .*step 7 of environment 1 returned inf"),
        ("state", RunError, r"state\(\): .*step 7 of environment 1 returned NaN"),
        ("mask", RunError, "agent 'agent_1', action_mask: .*step 7 of environment 1 .*all zero"),
        ("shape", UsageError, r"'agent_1', observation: .*\(1,\).*step 7 of environment 1.*\(3,\)"),
        ("rewards", UsageError, "'agent_1', reward: .*step 7 of environment 1"),
        ("absent", UsageError, "'agent_1', observation: .*step 7 of environment 1"),
        ("late mask", UsageError, "action_mask: .*step 7 of environment 1.*from reset"),
        ("raise", KeyError, "the seventh step"),
    ],
)
def test_a_fault_is_named_at_its_source(how, kind, words):
    ways = iter([how, "none", how])  # the probe, and environments 0 and 1
    with pytest.raises(kind, match=words):
        run(lambda: envs.Breaking(next(ways)), 7, envs=2)


def test_a_mask_that_starts_after_the_reset_is_heeded_and_ignored_at_the_end():
    class Late(envs.Counting):
        def info(self, agent):
            return {"action_mask": np.array([0, self.t < 5, 0], np.float32)} if self.t else {}

    steps = run(Late, 5)
    assert row(steps[0].view.groups, "action_mask") == [F, T, F] * 2
    assert row(steps[4].view.groups, "action_mask") == [T] * 6
    assert row(steps[4].final.groups, "action_mask") == [T] * 6


def test_a_mask_that_starts_much_later_has_a_key():
    class Later(envs.Counting):
        def info(self, agent):
            return {"action_mask": np.array([0, 1, 0])} if self.t == 5 else {}

    with pytest.raises(UsageError, match="late_masks=true"):
        run(lambda: Later(length=9), 6)
    steps = run(lambda: Later(length=9), 6, late_masks=True)
    assert row(steps[3].view.groups, "action_mask") == [T] * 6
    assert row(steps[4].view.groups, "action_mask") == [F, T, F] * 2


def test_environments_get_distinct_python_seeds():
    made = []
    with opened(lambda: made.append(envs.Counting()) or made[-1], envs=50) as batch:
        batch.reset(np.int64(2**62))
    seeds = [env.seed for env in made[1:]]
    assert len(set(seeds)) == 50 and {type(seed) for seed in seeds} == {int}
