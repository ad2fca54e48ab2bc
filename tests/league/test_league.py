from functools import partial

import numpy as np
import pytest
import torch

import mappo
from tests.support.capture import TapeRecorder, assert_same_training, untimed
from tests.support.contests import Duel, duel
from tests.support.runs import RECURRENT, assert_same_run, newest, resume, train
from tests.support.small_tasks import Churn
from tests.support.stored import rows
from tests.support.trainers import UPDATE, default_trainer, small_trainer, steps, tiny, trained
from tests.support.updates import collect, run, weights

LEAGUE = {"league.past": 0.5, "league.every_steps": 1, "league.size": 3}
SIDES = {"league.sides": {"red": ["scout_0", "scout_1", "tank_0"], "blue": ["scout_2", "tank_1"]}}
GAMES, TAG = "tests.support.contests", ("env.id=mappo/tag", "league.past=0.5", "league.size=2")
pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")


def test_the_learner_takes_every_seat_in_turn_in_its_share_of_the_environments():
    inputs = collect(small_trainer(duel(length=2), LEAGUE)).inputs.groups["agent"]
    first, second = [True, False], [False, True]
    assert inputs.acting[:, 0].tolist() == [second, second, first, first] * 2
    assert inputs.acting[:, 1].tolist() == [first, first, second, second] * 2
    assert inputs.acting[:, 2:].all() and inputs.observed.all()
    assert torch.equal(inputs.live, inputs.acting)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_an_opponents_rows_give_no_gradient(memory):
    class Scramble(mappo.Callback):
        def on_rollout(self, trainer, rollout):
            for name, group in rollout.inputs.groups.items():
                theirs, old = group.observed & ~group.live, rollout.decisions[name]
                assert theirs[:, :2].any() and not theirs[:, 2:].any()
                old.log_prob[theirs] = -3.0
                old.action.discrete[theirs] = 1
                rollout.outcomes[name].reward[theirs] = 1e3
                rollout.values[name][:-1][theirs] = -1e3

    found = []
    for callbacks in ([Scramble()], []):
        settings = (LEAGUE, SIDES, {"model.memory": memory})
        with small_trainer(Churn, *settings, callbacks=callbacks) as trainer:
            trainer.step()
        found.append(weights(trainer.networks))
    assert torch.equal(*found)


def test_the_environment_gets_the_opponents_actions_and_only_the_learners_return_is_logged():
    """The first snapshot always plays 0, and the learner, from then on, always plays 2."""
    trainer = small_trainer(Duel, LEAGUE, {"league.past": 1, "league.every_steps": 10**6})
    bias = trainer.networks.players["agent"].actor.head.bias
    bias.data = torch.tensor([50.0, 0, 0])
    (even,) = run(trainer, 1)
    bias.data = torch.tensor([0, 0, 50.0])
    *_, metrics = run(trainer, 17)
    assert (even["league/score"], even["league/rating"]) == (0.5, pytest.approx(0, abs=0.1))
    assert metrics["return/agent"] == metrics["league/return/agent_1"] == 1
    assert metrics["league/score"] == 1 and metrics["league/rating"] > 400


def test_a_snapshot_never_changes_and_has_the_actor_as_it_was():
    trainer, taken = small_trainer(Churn, LEAGUE, SIDES), {}
    pool = trainer.loop.league.snapshots
    for _ in range(7):
        actor = trainer.networks.players["tank"]
        taken[trainer.loop.env_steps] = {k: x.clone() for k, x in actor.state_dict().items()}
        run(trainer, 1)
        for place in np.flatnonzero(pool.steps >= 0):
            kept = {name: x[place] for name, x in pool.weights["tank"].items()}
            torch.testing.assert_close(kept, taken[pool.steps[place]], rtol=0, atol=0)
    assert len(pool.steps) == 3 and {0, 6 * 32} < set(pool.steps)


def test_an_opponent_never_changes_in_the_middle_of_an_episode():
    """Every version plays one number, and episodes of up to 12 steps span several rollouts."""

    class Noted(Duel):
        def pay(self, actions):
            self.length = 3 + 3 * torch.arange(self.num_envs)
            played.append((self.episode.long(), actions["agent"].clone()))
            return super().pay(actions)

    played, settings = [], {"league.past": 1, "league.size": 2, "rollout.length": 4}
    trainer = small_trainer(Noted, LEAGUE, settings)
    played.clear()
    for update in range(24):
        trainer.networks.players["agent"].actor.head.bias.data = 50 * torch.eye(3)[update % 3]
        run(trainer, 1)
    moves = {}
    for episodes, actions in played:
        for env, episode in enumerate(episodes.tolist()):
            moves.setdefault((env, episode), set()).add(actions[env, (env + episode) % 2].item())
    assert all(len(numbers) == 1 for numbers in moves.values())
    assert set.union(*moves.values()) == {0, 1, 2}


def test_an_opponent_has_a_memory_of_its_own():
    """While the weights stand still, a snapshot must remember just what the learner does."""
    memory = {"model.memory": "gru", "model.previous_reward": True, "ppo.lr": 1e-30}
    still = {"model.normalize_observations": False, "league.past": 1}
    trainer = small_trainer(duel(length=20), LEAGUE, memory, still)
    head = trainer.networks.players["agent"].actor.head
    head.bias.data = torch.tensor([50.0, 0, 0])
    run(trainer, 1)
    opponents, envs = trainer.loop.league.opponents, torch.arange(4)
    theirs = torch.stack([x.states["agent"].memory for x in opponents.playing])[
        opponents.which, envs
    ]
    alone = small_trainer(duel(length=20), memory, still, {"league.past": 0})
    alone.networks.players["agent"].actor.head.bias.data = head.bias.data
    run(alone, 1)
    expected = alone.loop.collector.states["agent"].memory[envs, opponents.side]
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(theirs[envs, opponents.side], expected)


def test_under_the_defaults_the_rating_rises_and_picks_the_best_checkpoint():
    settings = {"league.past": 0.5, "steps": 384 * 10, "checkpoint.every_seconds": 0}
    history = list(trainer := default_trainer(Duel, settings))
    ratings = [metrics["league/rating"] for metrics in history]
    assert ratings[-1] > ratings[0] + 100
    assert trainer.counters.best == pytest.approx(max(ratings))


@pytest.mark.parametrize(("sampling", "share"), [("uniform", 1 / 3), ("hard", 0.0)])
def test_hard_sampling_leaves_out_whom_the_learner_beats(sampling, share):
    others = {"league.others": {"low": f"{GAMES}:lowest", "high": f"{GAMES}:highest"}}
    settings = {"league.sampling": sampling, "league.size": 1, "league.past": 1, "ppo.lr": 1e-30}
    trainer = small_trainer(Duel, LEAGUE, others, settings)
    trainer.networks.players["agent"].actor.head.bias.data = torch.tensor([0, 50.0, 0])
    *_, metrics = run(trainer, 8)
    assert (metrics["league/score/low"], metrics["league/score/high"]) == (1, 0)
    random = np.random.default_rng(0)
    draws = [trainer.loop.league._draw(random) for _ in range(600)]
    assert draws.count(1) / 600 == pytest.approx(share, abs=0.06)


def test_another_run_in_the_pool_is_kept_in_the_checkpoints(tmp_path):
    trained("env.id=mappo/tag", *RECURRENT, steps(1), "run_dir=rival")
    words = (*TAG, "league.others.rival=rival", "league.others.dice=random", "schedule_steps=224")
    trained(*words, "env.kwargs.max_cycles=5", steps(8), "run_dir=whole")
    trained(*words, "env.kwargs.max_cycles=5", steps(4))
    (tmp_path / "rival").rename(tmp_path / "gone")
    assert resume(steps(8)) == 0
    assert_same_run("run", "whole")
    assert {"league/score/rival", "league/score/dice"} <= rows()[-1].keys()
    assert mappo.evaluate("run", episodes=1).scores
    with pytest.raises(mappo.UsageError, match=r"league.others.x=run: .*every side in turn"):
        small_trainer(Duel, LEAGUE, "league.others.x=run")


def test_with_turns_in_a_python_environment(capsys):
    pytest.importorskip("pyspiel")
    words = ("env.id=open_spiel/kuhn_poker", "league.past=0.5", "rollout.workers=0")
    assert train(*words) == 0
    shown = capsys.readouterr().out
    assert "'player_0', 'player_1', told apart by their turns" in shown
    assert "mappo eval run" in shown and "tournament run random --pool" in shown
    assert "against the pool" in shown and newest().shared["league/steps"].max() == 3 * UPDATE


@pytest.mark.tapes
@pytest.mark.parametrize("cycles", [4, 5], ids=["one tape", "a tape per step"])
def test_tapes_play_a_league_to_the_same_bits(cycles):
    settings = ("mappo/tag", LEAGUE, {"env.kwargs.max_cycles": cycles, "rollout.length": 4})
    taped, plain = (small_trainer(*settings, {"cpu_tapes": x}) for x in (True, False))
    assert untimed(run(taped, 5)) == untimed(run(plain, 5))


def test_a_graph_plays_a_league_as_eager_calls_do():
    settings = ("mappo/tag", LEAGUE, {"env.kwargs.max_cycles": 6, "ppo.magnet": 1, "steps": 500})
    replayed, eager = (small_trainer(*settings, {"ppo.magnet_every": 2}) for _ in range(2))
    replayed.loop.replay_graphs(recorder := TapeRecorder())
    assert_same_training(replayed, eager, updates=6)
    assert recorder.graphs == 2


def test_no_tensor_of_a_league_is_made_on_another_device():
    settings = ("mappo/tag", LEAGUE, {"env.kwargs.max_cycles": 3, "ppo.magnet": 1})
    moved, plain = (small_trainer(*settings) for _ in range(2))
    with torch.device("meta"):
        history = run(moved, 2)
    assert untimed(history) == untimed(run(plain, 2))


def test_a_fixed_side_stays_with_its_player():
    sides = {"league.sides": {"a": ["scout_0"], "b": ["scout_1", "scout_2"], "c": ["tank*"]}}
    trainer = small_trainer(Churn, LEAGUE, sides, "fixed.tank=random")
    rollout = collect(trainer)
    scouts, tanks = (rollout.inputs.groups[name] for name in ("scout", "tank"))
    assert torch.equal(tanks.live, tanks.observed) and not torch.equal(scouts.live, scouts.observed)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], r"cannot be told apart.*league.sides=\{red.*set league.past=0"),
        (["env.id=mappo/speaker_listener"], "rise and fall together.*set league.past=0"),
        (["env.id=mappo/reference"], "rise and fall together.*name them in league.sides"),
        ([TAG[0], "league.sides={a: [adversary_0], b: [agent_0]}"], "'adversary_1' matches noth"),
        ([TAG[0], "league.sides={a: [a*]}"], "names only the side 'a'"),
        (["env.id=CartPole-v1", "rollout.workers=0"], "is the only agent.*set league.past=0"),
        ([TAG[0], "fixed.agent=random"], "Only the side 'adversary' is trained"),
        ([TAG[0], "env.reward=team"], r"shares rewards between.*env.teams=\{adversary"),
        ([TAG[0], "league.others.x=nowhere"], "league.others.x=nowhere: there is no such run"),
        ([TAG[0], "league.others.x=random", "league.past=0"], "Add league.past=0.5"),
    ],
)
def test_a_league_that_cannot_work_says_what_to_set(words, message):
    enough = ("rollout.envs=128", "rollout.length=25")
    with pytest.raises(mappo.UsageError, match=message):
        mappo.Trainer(tiny("league.past=0.5", *enough, *words)).step()


class Shared(Duel):
    """From episode `start` on, both get one random number, and `stake` times the duel's pay."""

    start, stake = 0, 0

    def pay(self, actions):
        paid = self.random(1) + self.stake * super().pay(actions)["agent"]
        return {"agent": paid * (self.episode >= self.start)[:, None]}


def test_a_cooperative_task_that_pays_late_gets_a_warning_then():
    trainer = small_trainer(partial(Shared, start=48), LEAGUE)
    run(trainer, 6)
    with pytest.warns(mappo.MappoWarning, match="rise and fall together.*league.past=0"):
        run(trainer, 1)


@pytest.mark.parametrize("key", ["league.sides", "env.teams"])
def test_sides_that_a_key_names_may_share_a_part_of_their_returns(key):
    settings = (LEAGUE, {key: {"a": ["agent_0"], "b": ["agent_1"]}, "rollout.envs": 16})
    with pytest.warns(mappo.MappoWarning, match="rise and fall together"):
        run(small_trainer(partial(Shared, stake=0.1), *settings), 1)
    with pytest.raises(mappo.UsageError, match="rise and fall together"):
        run(small_trainer(Shared, *settings), 1)


def test_a_key_of_the_league_says_that_it_needs_one():
    with pytest.warns(mappo.MappoWarning, match="league.sampling has no effect.*league.past=0.5"):
        small_trainer(Duel, "league.sampling=hard")
    small_trainer(Duel, "league.sampling=hard", "league.past=0")
