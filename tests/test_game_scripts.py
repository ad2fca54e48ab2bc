"""The scripts that measure a policy in OpenSpiel's games."""

import re

import numpy as np
import pyspiel
import pytest
from open_spiel.python.algorithms.exploitability import exploitability as exact
from open_spiel.python.policy import TabularPolicy

import mappo
from scripts import against_mcts
from scripts.exploitability import exploitability

SMALL = ("steps=1", "rollout.envs=2", "rollout.length=9", "rollout.workers=0", "cpu_tapes=false")
KUHN = ("poker", "env.id=open_spiel/kuhn_poker", *SMALL)


def test_uniform_play_in_kuhn_poker_can_be_exploited_for_11_in_24():
    config = mappo.Config.load(*KUHN, "model.head_gain=1e-9")
    with mappo.Trainer(config) as trainer:
        assert exploitability(config, trainer.policy) == pytest.approx(11 / 24, abs=1e-5)


def test_the_exploitability_of_a_matrix_game_is_that_of_its_turn_based_form():
    config = mappo.Config.load(
        *KUHN, "env.id=open_spiel/matrix_brps", "model.head_gain=2", "seed=0"
    )
    game = pyspiel.load_game_as_turn_based("matrix_brps")
    table, logits = TabularPolicy(game), []
    with mappo.Trainer(config) as trainer:
        policy = trainer.policy
    found = exploitability(config, policy)
    policy.modules["player"].actor.register_forward_hook(lambda *x: logits.append(x[2][0]))
    state = pyspiel.load_game("matrix_brps").new_initial_state()
    for seat in (0, 1):
        seen = np.array(state.information_state_tensor(seat))
        policy.act({f"player_{seat}": {"observation": seen, "action_mask": np.ones(3)}})
        table.action_probability_array[seat] = logits[-1].flatten(0, -2)[seat].double().softmax(-1)
    assert found == pytest.approx(exact(game, table), abs=1e-4)
    assert found != pytest.approx(25 / 3, abs=0.1)  # which is uniform play's


def test_the_exploitability_is_that_of_the_logits_with_which_the_policy_acts():
    config = mappo.Config.load(*KUHN, "model.head_gain=5", "seed=0")
    policy, game = mappo.Trainer(config).train(progress=False), pyspiel.load_game("kuhn_poker")
    found, table, logits = exploitability(config, policy), TabularPolicy(game), []
    policy.modules["player"].actor.register_forward_hook(lambda *x: logits.append(x[2][0]))
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        seat, seen = state.current_player(), np.array(state.information_state_tensor())
        policy.act({f"player_{seat}": {"observation": seen, "action_mask": np.ones(2)}})
        row[:] = logits[-1][0, 0, seat].double().softmax(0)
    assert found == pytest.approx(exact(game, table), abs=1e-5)
    assert table.action_probability_array.std() > 0.1  # far from uniform play


def test_a_policy_with_memory_has_no_exact_exploitability():
    config = mappo.Config.load(*KUHN, "model.memory=gru")
    with mappo.Trainer(config) as trainer, pytest.raises(SystemExit, match="has a memory"):
        exploitability(config, trainer.policy)


def test_a_search_that_solves_tic_tac_toe_never_loses_in_either_seat(capsys):
    config = mappo.Config.load("env.id=open_spiel/tic_tac_toe", *SMALL, "run_dir=run", "seed=0")
    mappo.Trainer(config).train(progress=False)
    against_mcts.main("run", "2000", "6")
    said = re.search(r"run: 0 wins, (\d) draws and (\d) losses.\n$", capsys.readouterr().out)
    assert int(said[1]) + int(said[2]) == 6 > 2 * int(said[1])
