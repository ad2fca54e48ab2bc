import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from mappo import Config, Trainer
from mappo.cli import main
from mappo.trees import path_name, tree_items
from mappo_envs.recall import Recall
from tests.support.games import HERE, Counting

MODULE = "tests.diagnostics.test_inspect"


@pytest.fixture
def inspected(capsys, monkeypatch):
    """The output with single spaces, once it is known to fit 100 columns."""
    monkeypatch.setattr("mappo.diagnostics.random_play.STEPS", 30)

    def inspected(*words, status=0):
        assert main(["inspect", *words]) == status
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 100
        return re.sub(r"\s+", " ", text)

    return inspected


def test_the_default_preset_is_described_and_nothing_is_written(inspected):
    text = inspected("model.hidden=[64,64]")
    assert "API tensor task; all agents act at once" in text
    assert f"{19 * 64 + 65 * 64 + 65 * 5:,} parameters" in text
    assert "critic.input state the environment has a state()" in text
    assert "inputs.state [T, B, 54] float32" in text
    assert "30 random steps, 4 whole episodes It keeps to its declared spaces." in text
    assert not list(Path().iterdir())


def test_a_game_with_turns_masks_and_a_fixed_agent(inspected):
    text = inspected("env.id=classic/tictactoe-v3", "fixed.player_2=random")
    assert "PettingZoo AEC; agents take turns" in text
    assert "inputs.observation['observation'] [T, B, A, 3, 3, 2] int8" in text
    assert "plays as random" in text
    assert "Actor of group 'player_2'" not in text


def test_it_shows_the_tensors_that_training_then_hands_over(inspected):
    words = [f"env.id={HERE}:Hybrid", "model.memory=lstm", "model.chunk=5", "critic.actions=true"]
    words += ["rollout.envs=3", "rollout.length=13", "rollout.workers=0", "ppo.minibatches=2"]
    text = inspected(*words)
    assert "9 of 5 steps; 3 per environment, the last of each padded by 2" in text
    assert "T = 5 (a chunk), B = 5 chunks" in text
    assert "memory [B, A, 128] float32" in text

    calls = {}
    with Trainer(Config.load(*words, "ppo.epochs=1", "device=cpu")) as trainer:
        actor, critic = trainer.networks.players["scout"].actor, trainer.networks.critic
        actor.register_forward_pre_hook(lambda _, args: calls.update({"": args[0]}))
        critic.register_forward_pre_hook(
            lambda _, args: calls.update({".groups['scout']": args[0].groups["scout"]})
        )
        trainer.step()
    assert len(calls) == 2
    for owner, inputs in calls.items():
        read = {k: getattr(inputs, k) for k in (k.removeprefix("stored_") for k in vars(inputs))}
        for (field, *path), x in tree_items(read):
            assert x.shape[:3] == (5, 5, 3)
            if field not in ("live", "observed", "acting", "first"):
                axes = ", ".join([*"TBA", *map(str, x.shape[3:])])
                name = path_name(f"inputs{owner}.{field}", path)
                assert f"{name} [{axes}] {str(x.dtype).removeprefix('torch.')}" in text


class Sloppy(Counting):
    """Keeps to its nested space except at step 7."""

    def __init__(self, fault):
        super().__init__(length=9)
        self.fault = fault

    def observation_space(self, agent):
        return Dict(at=Tuple([Box(-1, 1, (2,)), Discrete(3)]))

    def observe(self):
        fine = np.zeros(2, np.float32)
        faults = {
            "bounds": {"at": (fine + 4, 0)},
            "dtype": {"at": (np.zeros(2), 0)},
            "key": {"at": (fine, 0), "secret": 1},
            "choice": {"at": (fine, 3)},
            "shape": {"at": (np.zeros(3, np.float32), 0)},
            "nan": {"at": (fine + np.nan, 0)},
            "missing": {"at": (fine,)},
        }
        return dict.fromkeys(self.agents, faults[self.fault] if self.t == 7 else {"at": (fine, 2)})


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("bounds", 0, "['at'][0] the space declares -1 to 1, but got 4."),
        ("dtype", 0, "['at'][0] the space declares float32, but got float64."),
        ("key", 0, "['secret'] the space has no such part."),
        ("choice", 2, "['at'][1] the space declares 0 to 2, but got 3."),
        ("shape", 2, "['at'][0] the space declares shape (2,), but got (3,)."),
        ("nan", 2, "['at'][0] every number must be finite, but got NaN."),
        ("missing", 2, "['at'][1] the space declares this part"),
    ],
)
def test_a_broken_declaration_is_named(inspected, fault, status, words):
    text = inspected(f"env.id={MODULE}:Sloppy", f"env.kwargs.fault='{fault}'", status=status)
    assert f"{'error' if status else 'note'} agent 'a_0', observation{words}" in text
    assert "Seen 9 times, first at step 7." in text


class Loud(Recall):
    def step(self, actions):
        step = super().step(actions)
        step.view.groups["agent"].observation[0, 0, 0] = 5
        return step


def test_a_tensor_task_is_checked_against_its_bounds(inspected):
    text = inspected(f"env.id={MODULE}:Loud")
    assert "note group 'agent', observation the space declares 0 to 1, but got 5." in text


UNIT = Dict(at=Box(-1, 1, (2,)), to=Box(-1, 1, (2,)), guns=Tuple([Discrete(3)] * 4))


class Army(Counting):
    def observation_space(self, agent):
        return Dict({f"unit_{n}": UNIT for n in range(12)} | {"unit_5": Discrete(2)})

    def observe(self):
        unit = {"at": np.zeros(2), "to": np.zeros(2, np.float32), "guns": (0,) * 4}
        return dict.fromkeys(self.agents, {f"unit_{n}": unit for n in range(12)} | {"unit_5": 0})


def test_equal_parts_stand_once_and_the_odd_one_keeps_its_row(inspected):
    text = inspected(f"env.id={MODULE}:Army")
    keys = "'unit_0' to 'unit_4', 'unit_6' to 'unit_11'"
    assert text.count(f"observation[*] 11 alike: {keys}") == 5  # 2 spaces, 2 actors, a critic
    assert "['guns'][*] 4 alike: 0 to 3 observation[*]['guns'][*] Discrete(3)" in text
    assert "inputs.observation[*]['to'] [T, B, A, 2] float32" in text
    assert "observation['unit_5'] Discrete(2)" in text and "unit_7" not in text
    assert text.count("but got float64") == 1
    assert f"That counts every observation[*]['at'], where [*] is {keys}." in text
