"""Workers play the game that the script has set up, although they import its modules afresh."""

import importlib
import sys

import pytest

import mappo

FILES = {
    "house_rules": """
from dataclasses import dataclass

import numpy as np

@dataclass(frozen=True)
class Table:
    stake: int = 1

ROUNDS, TABLE, BONUS, GAMES, STARTED = 5, Table(), {"late": 0}, {}, False
DICE = np.random.default_rng()

def register(game):
    assert game.__name__ not in GAMES
    GAMES[game.__name__] = game
    return game
""",
    "late_rules": "FEE = 0",
    "parlour": """
import gymnasium
import house_rules

@house_rules.register
class Parlour(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    seats = 1

    def __init__(self, bonus=house_rules.BONUS):
        import late_rules

        self.read = house_rules.TABLE.stake, bonus["late"], late_rules.FEE, self.seats
        self.first_in_process, house_rules.STARTED = not house_rules.STARTED, True
        self.throw = house_rules.DICE.random()

    def reset(self, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, 0.0, False, self.age == house_rules.ROUNDS, {}
""",
}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield [importlib.import_module(name) for name in FILES]
    for name in FILES:
        del sys.modules[name]


@pytest.mark.parametrize("keys", [["rollout.workers=2"], ["env.per_process=1"]])
def test_workers_see_the_settings_as_the_script_left_them(modules, keys):
    rules, late_rules, parlour = modules
    rules.ROUNDS, rules.TABLE, rules.BONUS["late"] = 3, rules.Table(stake=7), 8
    late_rules.FEE, parlour.Parlour.seats = 9, 10
    config = mappo.Config.load("rollout.envs=2", "rollout.length=15", "replay=off", *keys)
    with mappo.Trainer(config, env=parlour.Parlour) as trainer:
        assert trainer.step()["episode_length/agent"] == 3
        assert trainer.envs.get_attr("read") == ((7, 8, 9, 10),) * 2
        # Neither what the probe did to the module, nor a generator, is a setting.
        assert trainer.envs.get_attr("first_in_process") == (True, True)
        assert len(set(trainer.envs.get_attr("throw"))) == 2
