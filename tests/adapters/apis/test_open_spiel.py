"""OpenSpiel's games, against OpenSpiel's own account of the same moves."""

import sys
from collections import Counter

import numpy as np
import pyspiel
import pytest

from mappo.adapters.apis.open_spiel import OpenSpielGame, game_names, load_game
from mappo.errors import UsageError
from tests.support.playing import check_masks, opened, play, same, source_of
from tests.support.trainers import default_trainer

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


@pytest.mark.parametrize(
    "name",
    [
        "kuhn_poker",
        "leduc_poker(players=3)",
        "connect_four",
        "goofspiel(num_cards=4)",
        "laser_tag(horizon=12)",
        "hanabi",
        "python_kuhn_poker",
    ],
)
def test_logged_returns_and_observations_are_those_of_a_plain_loop(name, monkeypatch):
    played, reset = [], OpenSpielGame.reset

    def noting(self, seed):
        report = reset(self, seed)
        played.append(self._state)
        return report

    monkeypatch.setattr(OpenSpielGame, "reset", noting)
    keys = "groups=separate", "rollout.envs=1", "rollout.length=100", "ppo.epochs=1", "replay=off"
    trainer = default_trainer(f"open_spiel/{name}", *keys)
    del played[:-1]
    seen, step = [], trainer.loop.env.step

    def watching(actions):
        slots = trainer.loop.env._view.groups["player"]
        parts = (
            actions["player"],
            slots.observation["action_mask"],
            slots.observation["observation"],
        )
        movers = slots.acting[0].nonzero().flatten().tolist()
        seen.append({player: [x[0, player].tolist() for x in parts] for player in movers})
        return step(actions)

    monkeypatch.setattr(trainer.loop.env, "step", watching)
    metrics = trainer.loop.step()

    game, moves, returns = pyspiel.load_game(name), iter(seen), []
    recalls = game.get_type().provides_information_state_tensor
    for finished in played[:-1]:
        state = game.new_initial_state()
        while not state.is_terminal():
            if state.is_chance_node():
                state.apply_action(finished.history()[len(state.history())])
                continue
            move = next(moves)
            for player, (_, mask, observation) in move.items():
                tensor = state.information_state_tensor if recalls else state.observation_tensor
                assert (observation, mask) == (tensor(player), state.legal_actions_mask(player))
            if state.is_simultaneous_node():
                state.apply_actions([move[player][0] for player in range(game.num_players())])
            else:
                assert list(move) == [state.current_player()]
                state.apply_action(move[state.current_player()][0])
        returns.append(state.returns())
    logged = [metrics[f"return/player_{player}"] for player in range(game.num_players())]
    assert len(returns) > 1
    assert logged == pytest.approx(np.mean(returns, 0))


def test_a_game_pays_at_once_although_it_declares_rewards_only_at_its_end():
    with opened("open_spiel/repeated_leduc_poker", envs=4) as batch:
        steps = play(batch, 12)[1]
    early = [step.outcomes["player"].reward * ~step.view.first[:, None] for step in steps]
    assert sum(x.abs() for x in early).all()


def test_chance_follows_its_probabilities():
    game = OpenSpielGame(load_game("2048"))  # a new tile is a 2 nine times in ten, or else a 4
    boards = (game.reset(seed).observations["player_0"]["observation"] for seed in range(2000))
    tiles = Counter(tile for board in boards for tile in board.tolist() if tile)
    assert tiles[4] / 4000 == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("name", ["leduc_poker", "negotiation"])  # the second deals in secret
def test_the_seed_decides_the_deals_whatever_the_workers(name):
    def run(seed, workers):
        with opened(f"open_spiel/{name}", envs=4, workers=workers) as batch:
            return play(batch, 12, seed)[:2]

    view, steps = run(0, 0)
    assert same(steps, run(0, 1)[1])
    assert not same(steps, run(1, 0)[1])
    assert len(view.groups["player"].observation["observation"].unique(dim=0)) > 1
    for step in steps:
        check_masks(view, step)
        view = step.view


def test_parameters_come_from_the_id_and_from_kwargs():
    source = source_of("open_spiel/goofspiel(num_cards=3)", kwargs={"players": 3})
    group = source.spec.groups["player"]
    assert (group.agents, group.action_space.n) == (("player_0", "player_1", "player_2"), 3)
    assert not source.turn_based
    inner = {"game": "goofspiel(num_cards=3)"}
    assert source_of("open_spiel/turn_based_simultaneous_game", kwargs=inner).turn_based
    assert load_game("go", komi=7, board_size=5).get_parameters()["komi"] == 7.0


def test_a_factory_may_return_a_game():
    assert source_of(lambda: pyspiel.load_game("tic_tac_toe")).api == "OpenSpiel"
    assert "python_tic_tac_toe" in game_names("python_tic_tac_toe")


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [
        ("kuhn_pokr", {}, "Did you mean 'open_spiel/kuhn_poker'"),
        ("kuhn_poker", {"player": 3}, "env.kwargs.player.*mean 'players'"),
        ("kuhn_poker", {"players": "two"}, "env.kwargs.players.*type int"),
        ("kuhn_poker", {"players": 1}, "cannot load kuhn_poker.*'players': 2"),
        ("kuhn_poker(players=3", {}, "cannot load"),
        ("negotiation", {"rng_seed": 3}, "Use the key seed"),
        ("mfg_crowd_modelling", {}, "mean-field"),
        ("coin_game", {}, "no tensor"),
        ("chat_game", {}, "declares 2 actions, but offers action 7"),
        ("nfg_game", {}, "cannot load nfg_game"),
    ],
)
def test_a_mistake_gets_its_cure(name, kwargs, words):
    with pytest.raises(UsageError, match=words):
        source_of(f"open_spiel/{name}", kwargs=kwargs)


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    with pytest.raises(UsageError, match=r"pip install open_spiel$"):
        source_of("open_spiel/kuhn_poker")
