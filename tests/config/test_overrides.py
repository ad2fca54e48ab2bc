"""The command line's words, and the same keys from Python."""

from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from mappo.config import Config, parse_overrides, presets
from mappo.errors import UsageError


@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [
        (["ppo.lr=3e-4"], "ppo.lr", 3e-4),
        (["ppo.lr=1"], "ppo.lr", 1.0),
        (["--ppo.gae-lambda", ".5"], "ppo.gae_lambda", 0.5),
        (["--model.log_std", "-1"], "model.log_std", -1.0),
        (["--steps=2e6"], "steps", 2_000_000),
        (["--steps 1_000"], "steps", 1000),
        (["steps=1", "steps = 010"], "steps", 10),
        (["seed=9223372036854775807"], "seed", 2**63 - 1),
        (["rollout.envs=AUTO"], "rollout.envs", "auto"),
        (["model.memory=GRU"], "model.memory", "gru"),
        (["model.memory=gru", "model.memory=None"], "model.memory", "none"),
        (["model.memory=gru", "model.memory=null"], "model.memory", "none"),
        (["ppo.huber_delta=none"], "ppo.huber_delta", None),
        (["model.layer_norm=Yes"], "model.layer_norm", True),
        (["model.orthogonal=off"], "model.orthogonal", False),
        (["--critic.actions", "steps=5"], "critic.actions", True),
        (["--model.orthogonal", "false"], "model.orthogonal", False),
        (["model.hidden=[32,16]"], "model.hidden", [32, 16]),
        (["model.hidden=[32,", "16]"], "model.hidden", [32, 16]),
        (["model.hidden=32,16"], "model.hidden", [32, 16]),
        (["model.hidden=32"], "model.hidden", [32]),
        (["env.metrics=won"], "env.metrics", ["won"]),
        (["name=007"], "name", "007"),
        (["name=1e3"], "name", "1e3"),
        (["name='null'"], "name", "null"),
        (["--run-dir", "[é] runs/a: lr=1 #2"], "run_dir", "[é] runs/a: lr=1 #2"),
        (["run_dir=C:\\new"], "run_dir", "C:\\new"),
        (["device=CUDA:1"], "device", "cuda:1"),
        (["groups={a: [0, 65537], b: red_*}"], "groups", {"a": ["0", "65537"], "b": ["red_*"]}),
        (["groups.Red-team=*_0,*_1"], "groups", {"Red-team": ["*_0", "*_1"]}),
        (["fixed.prey=random", "fixed.b=7"], "fixed", {"prey": "random", "b": "7"}),
        (["env.kwargs.a.b=1", "env.kwargs.a.c=2"], "env.kwargs", {"a": {"b": 1, "c": 2}}),
        (["env.kwargs.N=1", "--env.kwargs.max-cycles=2"], "env.kwargs", {"N": 1, "max_cycles": 2}),
        (["env.kwargs.N=1", "env.kwargs={M: 2}"], "env.kwargs", {"M": 2}),
    ],
)
def test_words_give_the_natural_value(words, key, expected):
    for config in (Config.load(*words), Config().replace(parse_overrides(words))):
        assert repr(reduce(getattr, key.split("."), config)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("5", 5), ("2e6", 2_000_000), ("5.0", 5.0), ("3e-4", 3e-4), ("-inf", -float("inf"))],
        *[("False", False), ("no", False), ("None", None), ("none", "none"), ("007", "007")],
        *[("'5'", "5"), ("12:30", "12:30"), ("2024-01-02", "2024-01-02"), ("(3,4)", (3, 4))],
        *[("[1e-2, a]", [0.01, "a"]), ("{0: on, no: 1}", {0: True, "no": 1})],
    ],
)
def test_environment_arguments_get_natural_types(text, expected):
    assert repr(Config.load(f"env.kwargs.x={text}").env.kwargs["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("steps=true", "steps must be a whole number >= 1, but is true"),
        ("steps=1.5", "but is 1.5"),
        ("steps=1e999", "but is 1e999"),
        ("steps=", "but is empty"),
        ("ppo.lr=nan", "a number > 0"),
        ("ppo.lr=inf", "a number > 0"),
        ("ppo.gamma=0,9", ">= 0 and <= 1, or auto, but is 0,9"),
        ("rollout.envs=0", "a whole number >= 1, or auto"),
        ("model.memory=gur", "none, gru or lstm, but is gur. Did you mean gru?"),
        ("model.hidden=[]", "a list of 1 or more"),
        ("model.hidden=[64", "model.hidden: this is not valid YAML"),
        ("groups=shard", "Did you mean shared?"),
        ("device=gpu", "auto, cpu, cuda or cuda:N"),
        ("ppo.entrpy=0", "Did you mean ppo.entropy?"),
        ("lr=1", "Did you mean ppo.lr?"),
        ("gama=1", "Did you mean ppo.gamma?"),
        ("checkpoint.every=3", "Did you mean checkpoint.every_seconds?"),
        ("env.N=5", "under env.kwargs"),
        ("env=mappo/tag", "such as env.id"),
        ("env.kwargs={N:5}", "a colon and a space"),
        ("steps.x=1", "steps takes a whole number"),
        ("num_sgd_iter=3", "RLlib's key; here use ppo.epochs"),
        ("model.custom_model_config.width=8", "a function that passes the arguments"),
        ("model.max_seq_len=3", "model.chunk"),
        ("--use_ReLU", "the reference MAPPO's key; here use model.activation"),
        ("--steps", "--steps needs a value"),
        ("sprad", "Did you mean spread?"),
        ("spread.yaml", "There is no file spread.yaml. Did you mean spread?"),
        ("mappo/tag", "write env.id=mappo/tag"),
    ],
)
def test_a_mistake_gets_one_helpful_line(word, message):
    with pytest.raises(UsageError) as caught:
        Config.load(word)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_preset_goes_first():
    with pytest.raises(UsageError, match="comes first"):
        Config.load("steps=5", "spread")


def test_the_start_is_the_default_preset_or_the_general_defaults():
    assert Config.load() == Config.load("spread") != Config()
    assert Config.load().name == "spread"
    assert Config.load("--env.id", "123") == Config(env={"id": "123"})


@pytest.mark.parametrize("name", presets())
def test_each_preset_loads_and_says_what_it_is_for(name):
    assert Config.load(name).env.id
    assert presets()[name]


def test_another_environment_drops_the_old_arguments_and_name():
    config = Config(name="old", steps=7, env={"id": "a", "kwargs": {"N": 2}})
    other = config.replace("env.kwargs.M=1", "env.id=b")
    assert (other.name, other.env.kwargs, other.steps) == (None, {"M": 1}, 7)
    assert config.replace("env.id=a") == config
    assert Config.load("spread", "env.id=b").name is None


def test_replace_remembers_what_was_set_and_leaves_the_original_alone():
    config = Config(ppo={"lr": 0.5}, env={"kwargs": {"a": {"b": 1}}})
    changed = config.replace("--ppo.epochs", "4", {"env.kwargs.a.b": 2})
    assert changed.model_fields_set == {"ppo", "env"}
    assert changed.ppo.model_fields_set == {"lr", "epochs"}
    assert (config.env.kwargs, changed.env.kwargs) == ({"a": {"b": 1}}, {"a": {"b": 2}})


def test_python_values_are_read_like_words():
    config = Config(steps=2e6, seed=np.int64(3), run_dir=Path("x"), **{"model.hidden": (8, 8)})
    assert config == Config().replace("steps=2e6", "seed=3", "run_dir=x", "model.hidden=8,8")
    assert Config(model=config.model).model.hidden == [8, 8]
    assert Config.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": True}, "^steps must be a whole number >= 1, but is True.$"),
        ({"ppo": {"lr": float("nan")}}, "^ppo.lr must be"),
        ({"ppo.lrr": 1}, "Did you mean ppo.lr"),
        ({"ppo": {"lr": 1}, "ppo.lr": 2}, "ppo.lr is given twice"),
        ({"env.kwargs.f": print}, "plain values.*a function that makes the environment"),
    ],
)
def test_python_mistakes_get_the_same_messages(values, message):
    with pytest.raises(UsageError, match=message):
        Config(**values)
