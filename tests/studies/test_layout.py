"""What a sweep decides before any run starts."""

import os
import re
from pathlib import Path

import pytest

from mappo import Config, UsageError
from mappo.cli import main
from mappo.studies.grid import split_values
from mappo.studies.jobs import Job, share_out
from mappo.studies.manifest import Manifest
from mappo.studies.preflight import Needs, check
from mappo.studies.sweep import claimed, plan_sweep


def plan(*words, grid=(), seeds=1, out=None):
    return plan_sweep(words, grid, seeds, out)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 4e-3", ["1e-3", "4e-3"]),
        ("[64,64],[128]", ["[64,64]", "[128]"]),
        ("{a: [x, y]},auto", ["{a: [x, y]}", "auto"]),
        ("'a,b',it's,(1,2)", ["'a,b'", "it's", "(1,2)"]),
    ],
)
def test_values_are_cut_at_the_outer_commas(text, values):
    assert split_values(text) == values


def test_a_grid_is_every_combination():
    sweep = plan("seed=5", grid=["ppo.lr=1,2", "model.hidden=[8,", "8],[4]", "steps=7"], seeds=2)
    found = [(v.config.ppo.lr, v.config.model.hidden, v.config.steps) for v in sweep.variants]
    assert found == [(1, [8, 8], 7), (1, [4], 7), (2, [8, 8], 7), (2, [4], 7)]
    assert list(sweep.seeds) == [5, 6]
    assert sweep.variants[0].name == "model.hidden-8-8_ppo.lr-1.0"


def test_a_grid_of_environments_takes_the_general_defaults():
    sweep = plan(grid=["env.id=mappo/spread,mappo/tag"])
    assert [v.config for v in sweep.variants] == [
        Config.load(f"env.id=mappo/{task}") for task in ("spread", "tag")
    ]


def test_folder_names_are_safe_and_distinct():
    values = ["../up", "a/b", "a:b", "A/B", "走", "跑", "x" * 300, "x" * 301, "end."]
    names = [v.name for v in plan(grid=[f"env.kwargs.map={','.join(values)}"]).variants]
    assert len(set(names)) == len(values)
    assert all(re.fullmatch(r"[a-z][a-z0-9._-]{0,90}[a-z0-9]", name) for name in names)


def test_the_default_folder_follows_the_settings_and_not_the_seeds_or_the_spelling():
    folder = plan("spread", grid=["ppo.lr=1e-3,1e-2"]).folder
    assert re.fullmatch(r"runs/spread-sweep-\w{8}", folder.as_posix())
    assert plan("spread", "seed=9", grid=["ppo.lr=0.01,0.001"], seeds=4).folder == folder
    assert plan("spread", "steps=5", grid=["ppo.lr=1e-3,1e-2"]).folder != folder


@pytest.mark.parametrize(
    "grid",
    [
        ["callbacks.c.id=f.py:A,null", "callbacks.c.kwargs.w=1,2"],
        ["callbacks.c=null,{id: f.py:A}", "callbacks.c.kwargs.w=1,2"],
        ["callbacks.c={id: f.py:A, kwargs: {w: 1}},{id: f.py:A, kwargs: {w: 2}},null"],
    ],
)
def test_a_callback_that_is_off_is_one_point_with_the_config_of_none(grid):
    variants = plan("spread", grid=grid).variants
    assert len({variant.name for variant in variants}) == len(variants) == 3
    [off] = [variant for variant in variants if not variant.config.callbacks]
    assert off.config == Config.load("spread") and "kwargs" not in off.label
    assert [v.config.callbacks["c"].kwargs for v in variants if v is not off] == [
        {"w": 1},
        {"w": 2},
    ]


def test_switching_a_callback_off_continues_the_sweep_without_it():
    with claimed(sweep := plan("spread")):
        pass
    assert plan("spread", "callbacks.c.id=null", "callbacks.c.kwargs.w=1").folder == sweep.folder
    with pytest.raises(UsageError, match=r"callbacks\.c\.id is not set; here it is f\.py:A"):
        plan("spread", "callbacks.c.id=f.py:A", out=sweep.folder)


def test_a_folder_belongs_to_one_sweep_and_to_one_process():
    sweep = plan("steps=5", out="out")
    with claimed(sweep), pytest.raises(UsageError, match="Another sweep is running"):  # noqa: SIM117
        with claimed(sweep):
            pass
    assert plan("steps=5", seeds=3, out="out").folder == Path("out")
    with pytest.raises(UsageError, match="in which steps is 5; here it is 6"):
        plan("steps=6", out="out")
    with pytest.raises(UsageError, match="another grid"):
        plan("steps=5", grid=["ppo.lr=1,2"], out="out")
    with pytest.raises(UsageError, match="is not a sweep"):
        plan(out=".")


def stored(*words, **options):
    with claimed(sweep := plan(*words, **options)):
        return sweep


def names(sweep):
    return [variant.name for variant in sweep.variants]


@pytest.mark.parametrize("out", [None, "out"])
def test_a_further_value_joins_the_sweep_that_has_the_others(out):
    first = stored("spread", grid=["ppo.lr=1,2"], out=out)
    for values in ("1,2,3", "4,3,2,1", "1,2"):
        assert stored("spread", grid=[f"ppo.lr={values}"], out=out).folder == first.folder
    assert names(stored("spread", grid=["ppo.lr=5"], out=first.folder)) == ["ppo.lr-5.0"]
    assert list(Manifest.read(first.folder).variants) == [f"ppo.lr-{x}.0" for x in (1, 2, 3, 4, 5)]
    assert plan("spread", "steps=5", grid=["ppo.lr=1,2,3"]).folder != first.folder


@pytest.mark.parametrize("out", [None, "out"])
def test_a_sweep_of_one_method_gets_a_second_and_its_runs_stay_where_they_are(out):
    first = stored(grid=["ppo.optimizer=adam"], out=out)
    both = stored(grid=["ppo.optimizer=adam,muon"], out=out)
    assert (both.folder, names(both)) == (first.folder, ["", "ppo.optimizer-muon"])
    assert names(plan(grid=["ppo.optimizer=adam"], out=out)) == [""]


def test_a_new_value_that_shares_a_folders_name_leaves_the_stored_one_its_own():
    stored(grid=["env.kwargs.map=a/b,c"], out="out")
    old, _, new = names(plan(grid=["env.kwargs.map=a/b,c,a:b"], out="out"))
    assert old == "env.kwargs.map-a-b" != new
    with pytest.raises(UsageError, match="map is a/b; here it is a:b"):
        plan(grid=["env.kwargs.map=a:b"], out="out")


@pytest.mark.parametrize("values", ["1,2,3", "3"])
def test_a_further_value_does_not_let_other_keys_change(values):
    stored("steps=5", grid=["ppo.lr=1,2"], out="out")
    with pytest.raises(UsageError, match="in which steps is 5; here it is 6"):
        plan("steps=6", grid=[f"ppo.lr={values}"], out="out")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sample --greedy", "not allowed with"),
        ("--greedy --episodes 0", "--greedy is for the scoring"),
        ("--seeds 0", "--seeds must be 1 or more"),
        ("--seeds 501 --grid ppo.lr=1,2", "1,002 runs, and the limit is 1,000"),
        ("--grid ppo.lr=1,-1", "ppo.lr must be"),
        ("--grid ppo.lr=1,", "empty value"),
        ("--grid ppo.lr=1,1.0", "one config twice"),
        ("--grid ppo.lr=1,2 ppo.lr=3,4", "ppo.lr twice"),
        ("--grid lr=1,2", "Did you mean ppo.lr"),
        ("--grid ppo.lr=1,2 spread", "A preset or a file comes first"),
        ("--grid seed=1,2", "Use --seeds"),
        ("callbacks.c.id=null --grid callbacks.c.kwargs.w=1,2", "switched off in every run"),
        ("run_dir=here", "--out"),
        ("init_from=nowhere", "there is no run"),
        ("--grid env.id=mappo/spread,mappo/sprad", "With env.id=mappo/sprad: "),
        ("--eval ppo.lr=1", "cannot be set in an evaluation"),
        ("--eval fixed.nobody=random", "--eval: "),
        ("--eval env.kwargs.N=7", "--eval: "),
        ("--episodes 1e12", "1,000,000, which is the limit"),
        ("eval.episodes=1e12", "eval.episodes must be"),
        ("--episodes 0 --eval env.kwargs.N=3", "Drop one"),
    ],
)
def test_bad_input_leaves_no_folder(capsys, words, message):
    assert main(["sweep", "--seeds", "1", "steps=1", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.parametrize(("env", "episodes"), [("mappo/spread", 300), ("CartPole-v1", 100)])
def test_tensor_tasks_are_scored_on_more_episodes(env, episodes):
    assert check(plan(f"env.id={env}").variants, [])[0].episodes == episodes


def job(*words):
    return Job("", Path(), Config().replace(*words), Needs(False, threads=8, workers=8), True, None)


@pytest.mark.parametrize(
    ("words", "jobs", "asked", "expected"),
    [
        ((), 20, None, (8, 1, 0)),
        ((), 2, None, (2, 4, 4)),
        ((), 20, 1, (1, 8, 8)),
        ((), 20, 12, (12, 1, 0)),
        (("threads=4", "rollout.workers=0"), 20, None, (2, 4, 0)),
    ],
)
def test_runs_share_eight_cores(words, jobs, asked, expected):
    shares = share_out([job(*words)] * jobs, asked, cores=8, gpus=[], host_bytes=0)
    keys = shares[0].keys(job(*words))
    assert (len(shares), keys["threads"], keys["rollout.workers"]) == expected
