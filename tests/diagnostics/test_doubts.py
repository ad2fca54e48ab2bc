"""What `mappo inspect` and the start of training say of an environment that looks wrong."""

import re
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from mappo.cli import main
from mappo.errors import MappoWarning
from tests.support.habits import LENGTH, Crew, Quiz, Wages
from tests.support.small_envs import Duel, number
from tests.support.trainers import FROZEN, small_trainer

MODULE = "tests.diagnostics.test_doubts"


class Unread(Quiz):
    def action_masks(self):
        return self.each(self.legal)


class Brief(Quiz):
    def step(self, actions):
        self.agents = []
        return super().step(actions)


class Absent(Wages):
    def __init__(self):
        super().__init__()
        self.possible_agents.append("referee")


class Stale(Duel):
    def _accumulate_rewards(self):
        self._cumulative_rewards = dict.fromkeys(self.agents, 7)


class BothFlags(Quiz):
    """As behind SuperSuit's black_death: one step too many, with zeros and both flags."""

    def step(self, actions):
        self.t += 1
        flags = self.each(lambda _: self.t > LENGTH)
        return self.each(lambda _: number(self.t <= LENGTH)), {}, flags, flags, {}


def one_driver():
    return Crew(reward=np.float32(1))


@pytest.fixture
def inspected(capsys, monkeypatch):
    monkeypatch.setattr("mappo.diagnostics.random_play.STEPS", 8)

    def inspected(name, *words):
        assert main(["inspect", f"env.id={MODULE}:{name}", "model.hidden=[8]", *words]) == 0
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 100
        return re.sub(r"\s+", " ", text)

    return inspected


def warned(name, *words):
    """The warnings of three updates."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with small_trainer(f"{MODULE}:{name}", FROZEN, "rollout.length=12", *words) as trainer:
            for _ in range(3):
                trainer.step()
    return [str(x.message) for x in caught if x.category is MappoWarning]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Unread", "env.action_masks looks like an action mask"),
        ("Brief", "episodes so far lasted one step"),
        ("Absent", "Group 'referee' never acted"),
        ("Stale", "Its reward was rewritten to agree with last()"),
        ("BothFlags", "both terminated and truncated"),
        ("one_driver", "env.agents=2 makes them 2 agents"),
    ],
)
def test_both_warn_once(inspected, name, words):
    assert words in inspected(name).partition(" warning ")[2]
    (message,) = warned(name)
    assert words in message


def test_an_orderly_environment_gets_no_warning(inspected):
    assert "warning" not in inspected("Quiz") and not warned("Quiz")
    assert not warned("Brief", "env.time_limit=terminal")


@pytest.mark.parametrize(("name", "step"), [("Wages", LENGTH), ("BothFlags", LENGTH + 1)])
def test_a_termination_that_always_comes_at_one_step_is_noticed(inspected, name, step):
    assert re.search(
        f"terminated at step {step}\\. .* set env.max_steps={LENGTH},", inspected(name)
    )
    assert "warning" not in inspected(name, f"env.max_steps={LENGTH}")
    assert "warning" not in inspected(name, "env.time_limit=terminal")


def test_the_banner_says_what_was_assumed(capsys):
    tiny = ["steps=8", "rollout.envs=1", "rollout.length=8", "rollout.workers=0", "replay=off"]
    assert main(["train", f"env.id={MODULE}:Crew", *tiny]) == 0
    assert re.search("assumed +It has 2 agents.* env.agents=1 makes", capsys.readouterr().out)


class Busy(gymnasium.Env):
    """Nine actions, and an entry whose name sounds like a mask of them."""

    action_space = Discrete(9)

    def __init__(self, place, value):
        self.value, self.in_info = np.array(value), place == "info"
        entry = {} if self.in_info else {"available": Box(0, 8, self.value.shape, np.int64)}
        self.observation_space = Dict({"cue": Discrete(2)} | entry)

    def reset(self, seed=None, options=None):
        entry = {"available": self.value}
        return ({"cue": 0}, entry) if self.in_info else ({"cue": 0} | entry, {})

    def step(self, action):
        seen, info = self.reset()
        return seen, 0.0, False, False, info


@pytest.mark.parametrize(
    ("place", "value", "doubted"),
    [
        ("observation", [1], False),
        ("observation", [3], False),
        ("info", [0, 1], False),
        ("info", [0, 3, 4], True),
        ("observation", [1, 0, 0, 1, 1, 0, 0, 0, 1], True),
    ],
)
def test_only_what_could_mask_the_actions_is_taken_for_a_mask(place, value, doubted):
    assert bool(warned("Busy", f"env.kwargs.place={place}", f"env.kwargs.value={value}")) == doubted
