"""The bridge to JaxMARL, against plain loops over the package and a game worked out by hand."""

import os
import sys

import numpy as np
import pytest
import torch

import mappo
from mappo.adapters.batched.jaxmarl.loading import import_jaxmarl, make
from mappo.adapters.batched.protocol_checks import ProtocolChecker
from mappo.errors import UsageError
from mappo.system.imports import load_object
from mappo.trees import named_leaves, tree_map
from tests.support.playing import opened, play, source_of
from tests.support.runs import assert_same_run
from tests.support.trainers import default_trainer, steps, tiny, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")

RELAY = "tests.adapters.batched.jax_envs:Relay"


@pytest.fixture(autouse=True)
def jax(capsys):
    before = os.environ.get("PJRT_NPROC"), sys.stdout, sys.stderr
    import_jaxmarl()
    assert (os.environ.get("PJRT_NPROC"), sys.stdout, sys.stderr) == before
    assert not capsys.readouterr().out
    return sys.modules["jax"]


def recorded(env_id, monkeypatch, *keys):
    """One update's metrics, and each step's episodes before it, actions and result."""
    small = "rollout.envs=2", "rollout.length=64", "ppo.epochs=1", "replay=off", "threads=1"
    trainer = default_trainer(env_id, *small, *keys)
    batch, record = trainer.loop.env, []
    step = batch.step

    def noting(actions):
        record.append((batch.episodes, tree_map(torch.clone, actions), step(actions)))
        return record[-1][-1]

    monkeypatch.setattr(batch, "step", noting)
    metrics = trainer.loop.step()
    ProtocolChecker(batch.spec, 2, torch.device("cpu"), env_id).step(record[-1][-1])
    return metrics, record


def plain_loop(jax, env, record):
    """The same starts, keys and actions, in one environment at a time, step by step."""
    step_env = jax.jit(env.step_env)
    for index in range(2):
        over = True
        for episodes, actions, step in record:
            if over:
                key, state = jax.tree.map(lambda x, i=index: np.asarray(x)[i], episodes[:2])
                assert state_of(state).step == 0
            key, now = jax.random.split(key)
            (chosen,) = (x[index].int().numpy() for x in actions.values())
            result = step_env(now, state, dict(zip(env.agents, chosen, strict=True)))
            observations, state, rewards, dones, infos = jax.device_get(result)
            over = bool(dones["__all__"])
            ours = tree_map(lambda x, i=index: x[i], step)
            assert ours.view.first == over
            if shown := ours.final if over else ours.view:
                (slots,) = shown.groups.values()
                expected = np.array([observations[agent] for agent in env.agents])
                np.testing.assert_allclose(slots.observation, expected, atol=1e-3)
            yield index, state, observations, rewards, infos, over, ours


def state_of(state):
    return getattr(state, "state", state)


def mean_return(played):
    totals, returns = [0.0, 0.0], []
    for index, _, _, rewards, _, over, _ in played:
        totals[index] += np.mean([x for agent, x in rewards.items() if agent != "__all__"])
        if over:
            returns.append(totals[index])
            totals[index] = 0.0
    assert len(returns) > 2
    return np.mean(returns)


def test_smax_is_what_a_plain_loop_finds(jax, monkeypatch):
    # Units so frail, on a map so small, that random play sees wins, defeats and time limits.
    settings = {"map_width": 18, "max_steps": 6, "unit_type_health": [8] * 6}
    settings["unit_type_weapon_cooldowns"] = [0.1] * 6
    keys = {"env.kwargs": settings, "rollout.length": 200}
    metrics, record = recorded("smax/3s_vs_5z", monkeypatch, keys)
    env = make("HeuristicEnemySMAX", scenario="3s_vs_5z", **settings)
    played, endings, bereaved = list(plain_loop(jax, env, record)), [], 0
    for _, state, observations, rewards, _, over, ours in played:
        alive, outcome = state.state.unit_alive, ours.outcomes["ally"]
        timed_out = over and alive[:3].any() and alive[3:].any()
        assert outcome.truncated.tolist() == [timed_out] * 3
        assert outcome.terminated.tolist() == [over and not timed_out] * 3
        assert not outcome.waits.any()
        if over:
            endings.append("limit" if timed_out else "won" if rewards["ally_0"] > 1 else "lost")
        if not over or timed_out:
            view = ours.final if over else ours.view
            slots, masks = view.groups["ally"], env.get_avail_actions(state).values()
            assert slots.live.all()
            assert slots.acting.tolist() == slots.observed.tolist() == alive[:3].tolist()
            np.testing.assert_array_equal(slots.action_mask, np.array(list(masks)))
            np.testing.assert_allclose(view.state, observations["world_state"], atol=1e-3)
            bereaved += not alive[:3].all()
    assert set(endings) == {"limit", "won", "lost"} and bereaved
    assert metrics["return/ally"] == pytest.approx(mean_return(played), abs=1e-5)
    assert metrics["final/won"] == pytest.approx(endings.count("won") / len(endings))


def test_hanabi_takes_turns_as_a_plain_loop_does(jax, monkeypatch):
    settings = {"num_colors": 2, "hand_size": 2, "shuffle_player_order": True}
    metrics, record = recorded("jaxmarl/hanabi", monkeypatch, {"env.kwargs": settings})
    env = make("hanabi", **settings)
    played, legal_moves = list(plain_loop(jax, env, record)), jax.jit(env.get_legal_moves)
    for _, state, _, _, _, over, ours in played:
        slots, outcome = ours.view.groups["agent"], ours.outcomes["agent"]
        assert not outcome.truncated.any()
        if not over:
            legal = np.array(list(legal_moves(state).values()))
            np.testing.assert_array_equal(slots.action_mask, legal)
            may_only_pass = (legal[:, -1] == 1).tolist()
            assert outcome.waits.tolist() == (~slots.acting).tolist() == may_only_pass
    assert any(rewards["agent_0"] > 0 for _, _, _, rewards, *_ in played)
    assert metrics["return/agent"] == pytest.approx(mean_return(played))
    assert metrics["entropy_weight"] == 0.05  # as for any game of turns


def test_overcooked_gives_its_shaping_as_a_signal_and_ends_at_a_time_limit(jax, monkeypatch):
    settings = {"layout": "cramped_room", "max_steps": 10, "random_reset": True}
    keys = {"env.kwargs": settings, "env.signals": ["shaped_reward"], "rollout.length": 300}
    metrics, record = recorded("jaxmarl/overcooked", monkeypatch, keys)
    played, shaping = list(plain_loop(jax, make("overcooked", **settings), record)), 0
    for *_, infos, over, ours in played:
        signal = ours.signals["agent"]["shaped_reward"]
        assert signal.tolist() == list(infos["shaped_reward"].values())
        assert ours.outcomes["agent"].truncated.all() == over == (ours.final is not None)
        assert not over or ours.final.groups["agent"].observed.all()
        shaping += signal.sum()
    assert shaping > 0
    assert metrics["return/agent"] == pytest.approx(mean_return(played))
    assert metrics["episode_length/agent"] == 10


def test_a_game_worked_out_by_hand():
    source = source_of(RELAY, metrics=["steps", "cost"], signals=["cost", "steps"], max_steps=3)
    batch = source.open(2, 0, state=True)
    start = batch.reset(0)
    assert list(start.groups) == ["scout", "runner"] and start.first.all()
    assert source.spec.groups["scout"].observation_space["luck"].shape == (2,)

    def step(scout, runner):
        return batch.step(
            {"scout": torch.tensor([[scout]] * 2), "runner": torch.tensor([runner]).T}
        )

    first, second, third = step(2, [0, 2]), step(2, [1, 1]), step(0, [1, 1])
    ProtocolChecker(source.spec, 2, torch.device("cpu"), RELAY).step(third)
    runner, scout = first.outcomes["runner"], second.view.groups["scout"]
    assert (runner.terminated[:, 0].tolist(), first.final) == ([False, True], None)
    assert first.view.groups["runner"].observation["step"][:, 0].tolist() == [1, 0]
    assert scout.live.all() and scout.acting[:, 0].tolist() == [False, True]
    assert scout.action_mask[:, 0].tolist() == [[False, True, True], [True] * 3]
    # The scout that is out was given its first legal action.
    assert third.outcomes["scout"].reward[:, 0].tolist() == [1, 0]
    assert third.outcomes["scout"].truncated[:, 0].tolist() == [True, False]
    assert (third.final.state[:, 0].tolist(), third.view.state[:, 0].tolist()) == ([3, 2], [0, 2])
    assert [third.final.groups[name].observed[0, 0] for name in start.groups] == [False, True]
    assert {key: x.tolist() for key, x in third.metrics.items()} == {
        "steps": [3, 2],
        "cost": [2, 2],
    }
    signals = {key: x.flatten().tolist() for key, x in third.signals["runner"].items()}
    assert signals == {"cost": [3, 3], "steps": [3, 2]}

    # No start comes twice, however the ends of episodes fall.
    rng, lucks = np.random.default_rng(0), start.groups["scout"].observation["luck"].tolist()
    for _ in range(60):
        view = step(1, rng.integers(3, size=2).tolist()).view
        lucks += view.groups["scout"].observation["luck"][view.first].tolist()
    assert len(set(map(str, lucks))) == len(lucks) > 40


def test_a_resume_is_exact_and_evaluation_disturbs_nothing():
    words = f"env.id={RELAY}", "env.metrics=[steps]", "replay=off", steps(3)
    trained(*words, "run_dir=whole")
    with mappo.Trainer(tiny(*words)) as trainer:
        trainer.step()
    result = mappo.evaluate("run", episodes=4, sample=True)
    assert result.final["steps"] == result.scores["scout"].length
    mappo.Trainer.resume("run").train(progress=False)
    assert_same_run("run", "whole")


def test_shards_and_padding_change_no_result_and_a_smaller_batch_compiles_nothing(jax, monkeypatch):
    def played(source, envs):
        batch, draws = source.open(envs, 0, state=False), torch.Generator().manual_seed(0)
        record = [batch.reset(0)]
        for _ in range(6):
            actions = torch.randint(3, (2, envs, 1), generator=draws)
            record.append(batch.step({"scout": actions[0], "runner": actions[1]}))
            if envs > 256:
                batch.load_state_dict(batch.state_dict())
        return named_leaves((*record, batch.state_dict()))

    whole = source_of(RELAY, max_steps=3)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    shared = source_of(RELAY, max_steps=3)
    torch.testing.assert_close(played(shared, 257), played(whole, 257), rtol=0, atol=0)
    expected = played(whole, 5)
    with jax.no_tracing():
        torch.testing.assert_close(played(shared, 5), expected, rtol=0, atol=0)


def test_a_mask_in_the_observation_is_obeyed_or_warned_of():
    name = RELAY.replace("Relay", "MaskInObservation")
    source = source_of(name)
    assert source.spec.groups["scout"].masked and not source.doubts
    batch = source.open(2, 0, state=False)
    start, step = (
        batch.reset(0),
        batch.step(dict.fromkeys(source.spec.groups, torch.ones(2, 1).long())),
    )
    for view in (start, step.view):
        assert view.groups["scout"].action_mask.tolist() == [[[False, True, False]]] * 2

    def with_method():
        env = load_object(name)("avail_actions")
        env.get_legal_moves = None
        return env

    doubts = source_of(with_method).doubts
    assert [x.split()[0] for x in doubts] == ["env.get_legal_moves", "observation['avail_actions']"]


def test_the_banner_says_which_endings_are_time_limits():
    assert "at step 4" in source_of(RELAY).readings[0]
    assert "env.max_steps=N" in source_of("jaxmarl/coin_game").readings[0]
    assert not source_of(RELAY, max_steps=3).readings


@pytest.mark.parametrize(
    ("env", "length"), [("jaxmarl/MPE_simple_v3", 5), (RELAY, 4)], ids=["a step late", "on time"]
)
def test_the_banner_names_the_step_at_which_episodes_really_end(env, length):
    source = source_of(env, kwargs={"max_steps": 4})
    batch = source.open(1, 0, state=False)
    actions = {k: torch.zeros_like(x.live).long() for k, x in batch.reset(0).groups.items()}
    outcomes = [next(iter(batch.step(actions).outcomes.values())) for _ in range(length)]
    assert [bool(x.truncated.any()) for x in outcomes] == [False] * (length - 1) + [True]
    assert f"at step {length}," in source.readings[0]


def test_a_dot_reaches_into_nested_infos():
    class Nested(load_object(RELAY)):
        def step_env(self, key, state, actions):
            *rest, infos = super().step_env(key, state, actions)
            return *rest, {"kpi": infos}

    with opened(Nested, metrics=["kpi.cost"], signals=["kpi.cost"]) as batch:
        (step,) = play(batch, 1)[1]
    assert step.metrics["kpi.cost"].tolist() == [2]
    assert step.signals["runner"]["kpi.cost"].tolist() == [[3]]


def test_storm_is_given_its_actions_by_position():
    from mappo.adapters.batched.jaxmarl.games import as_game

    game = as_game(make("storm_2p"))
    first, second = game.joint_action(["left", "right"])  # as its step unpacks them
    assert (first, second) == ("left", "right")


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        ("smax/2s3", {}, "Did you mean 'smax/2s3z'"),
        ("jaxmarl/Hanabi", {}, "Did you mean 'jaxmarl/hanabi'"),
        ("smax/3m", {"kwargs": {"num_allies": 4}}, "num_allies is set by the map"),
        ("smax/3m", {"kwargs": {"max_step": 4}}, "env.kwargs.max_step.*mean 'max_steps'"),
        ("jaxmarl/overcooked", {"kwargs": {"layout": "cramped"}}, "mean 'cramped_room'"),
        ("jaxmarl/MPE_simple_v3", {"kwargs": {"dampin": 1}}, "dampin.*mean 'damping'"),
        ("jaxmarl/ant_4x2", {}, r"jaxmarl\[mabrax\]"),
        ("jaxmarl/LearnedPolicyEnemySMAX", {}, "function of your own"),
        (RELAY, {"capacity": 3}, "env.capacity"),
        (RELAY, {"metrics": ["step"]}, "no 'step'. Their keys are 'steps', 'cost', 'map'"),
        (RELAY, {"signals": ["map"]}, r"infos\['map'\] as one number.*\(3, 3\)"),
        (RELAY, {"kwargs": {"mask_width": 2}}, r"'scout' has 3 choices.*\(2,\)"),
        (RELAY.replace("Relay", "Positional"), {}, "rewards as one number"),
    ],
)
def test_a_mistake_gets_its_cure(env, keys, words):
    with pytest.raises(UsageError, match=words):
        source_of(env, **keys)


def test_a_wrapper_that_would_be_skipped_is_refused():
    from tests.adapters.batched.jax_envs import Relay

    class Wrapper:
        def __getattr__(self, name):
            return getattr(Relay(), name)

    with pytest.raises(UsageError, match="Wrapper, which has no step_env"):
        source_of(Wrapper)


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxmarl", None)
    with pytest.raises(UsageError, match=r"pip install jaxmarl$"):
        source_of("smax/3m")
