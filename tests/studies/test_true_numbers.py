"""A report's numbers are those of the policy, and it shows what a reader must know of them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from mappo.cli import main
from mappo.studies import aggregate_figure, curves
from mappo.studies.experiments import arrange
from mappo.studies.plot_style import PlotStyle
from mappo.studies.runs import read_run
from tests.studies.written_runs import results, write_run, write_score


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(curves, "draw", lambda panels, plot: [])
    monkeypatch.setattr(aggregate_figure, "draw", lambda found, plot: b"")

    def printed(*words, status=0):
        assert main(["report", "runs", "--out", "out", "--latex", *words]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return printed


def numbers(*columns):
    return [float(row[name]) for row in results() for name in columns]


def typeset(name="results.tex"):
    lines = Path("out", name).read_text("utf-8").splitlines()
    return "\n".join(line for line in lines if not line.startswith("%"))


def legend(plot=curves.DEFAULT):
    runs = [read_run(file.parent) for file in sorted(Path("runs").rglob("metrics.jsonl"))]
    figure = curves.figure(arrange(runs, "return"), plot)
    return [x.get_text() for x in (figure.subfigs or [figure])[0].legends[0].get_texts()]


def study(write):
    """`write(folder, quality, *words, seed=)` for two methods on two tasks, with three seeds."""
    for task in ("spread", "tag"):
        for name, quality in (("good", 2), ("bad", 1)):
            for seed in range(3):
                words = f"env.id=mappo/{task}", f"name={name}"
                write(f"runs/{task}-{name}-{seed}", quality, *words, seed=seed)


def as_earlier_release(run):
    file = Path(run, "metrics.jsonl")
    file.write_text(file.read_text().replace(', "episodes": 1', ""))


def wins(folder, chances, seed, *words):
    """Each update ends 20 episodes, and logs the share of wins among the last 100."""
    won = np.random.default_rng(seed).binomial(20, chances)
    means = np.convolve(won, np.ones(5), "valid") / 100
    logs = {"episodes": [100] + [20] * (len(means) - 1), "episodes_averaged": 100}
    write_run(folder, means.tolist(), f"name=run{seed}", *words, seed=seed, logs=logs)


def test_a_value_counts_as_much_as_its_new_episodes_and_a_repeat_not_at_all(report):
    logs = {"episodes": [0] * 57 + [90, 10, 0], "final/won": [0] * 57 + [0.5, 1, 1]}
    write_run("runs/a", [None] * 57 + [1, 11, 11], logs=logs)
    report()
    assert numbers("final_mean", "final/won_mean") == pytest.approx([2, 0.55])


@pytest.mark.parametrize("updates", [75, 250])
def test_noise_does_not_lift_the_best_of_a_flat_curve(report, updates):
    for seed in range(20):
        wins(f"runs/{seed}", np.full(updates, 0.05), seed)
    report()
    best = np.array(numbers("best_mean"))
    assert abs(best.mean() - 0.05) < 0.01 and np.mean(abs(best - 0.05) < 0.03) >= 0.85


@pytest.mark.parametrize("peak", [15, 100], ids=["brief", "long"])
def test_the_peak_before_a_collapse_is_found_in_a_single_run(report, peak):
    for seed in range(5):
        wins(f"runs/{seed}", np.r_[np.linspace(0, 0.6, 50), [0.8] * peak, [0.05] * 50], seed)
    report()
    assert numbers("best_mean", "final_mean") == pytest.approx([0.8, 0.05] * 5, abs=0.07)


def test_a_collapse_is_found_in_a_run_of_a_few_updates(report):
    write_run("runs/a", [-45, -43, -44.5, -44, -150, -152])
    report()
    assert numbers("best_mean") == pytest.approx([-44], abs=3)


def test_the_interval_of_best_holds_a_peak_that_noise_hides(report):
    for seed in range(10):
        wins(f"runs/{seed}", np.r_[[0.8] * 140, [0.74] * 60], seed, "name=all")
    report()
    low, best, high = numbers("best_low", "best_mean", "best_high")
    assert low < best < 0.79 and 0.8 < high < 0.9


def test_best_and_final_are_means_of_a_twentieth_of_the_run(report):
    values = np.zeros(40)  # so windows of 2
    values[[0, 10, 11, 38, 39]] = 9, 4, 6, 1, 3
    write_run("runs/a", values.tolist())
    report()
    assert numbers("final_mean", "best_mean") == [2, 5]  # the lone 9 is only half of a window


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--metric", "-final/distance"], []),
        (["--metric=-final/distance"], []),
        (["--metric", "final/distance"], ["checkpoint.best=-final/distance"]),
    ],
)
def test_where_lower_is_better_the_lower_method_wins(report, flags, keys):
    def write(folder, quality, *words, seed):
        logs = {"final/distance": [9, 3 - quality, 5 - quality]}
        write_run(folder, [0, 0, 0], *words, *keys, seed=seed, logs=logs)

    study(write)
    text = report(*flags)
    assert numbers("final_mean", "best_mean")[:4] == [4, 2, 3, 1]
    assert "bad over good 0.00" in text and "good 6 0.750" in text
    assert "final/distance (lower is better)" in typeset()
    assert "Give the worse value first" in report(*flags, "--range", "runs", "0", "9", status=2)


def test_an_aggregate_says_that_it_takes_higher_as_better(report):
    study(lambda folder, x, *words, seed: write_run(folder, [0], *words, logs={"final/x": x}))
    assert "If lower is, use --metric=-final/x." in report("--metric", "final/x")


def test_of_many_lines_the_lowest_are_named_where_lower_is_better():
    count = curves.MOST_NAMED + 1
    runs = [read_run(write_run(f"runs/{x}", [x], f"name=n{x}")) for x in range(count)]
    [row] = curves.figure(arrange(runs, "return", lower=True)).subfigs
    names = [text.get_text() for text in row.legends[0].get_texts()]
    assert (names[0], names[-1]) == ("n0 (1 seed)", "1 more that end higher")


def test_a_seed_that_diverged_shows_in_every_table_of_one_task(report):
    for seed, returns in enumerate([[1, 2], [1, 3], [1]]):
        write_run(f"runs/{seed}", returns, seed=seed, planned=2)
    assert "spread 2 of 3" in report()
    assert "| 2 of 3 |" in Path("out/results.md").read_text() and "& 2 of 3" in typeset()
    assert numbers("finished", "seeds") == [2, 3]
    assert legend() == legend(PlotStyle(x="steps")) == ["spread (2 of 3 seeds)"]


def test_a_seed_that_diverged_shows_across_tasks(report):
    def write(folder, quality, *words, seed):
        returns = [0] if folder == "runs/tag-good-2" else [0, quality]
        write_run(folder, returns, *words, seed=seed, planned=2)

    study(write)
    text = report()
    assert "good 5 of 6" in text and "bad over good (5 of 6 runs)" in text
    assert typeset().count("(2 of 3 seeds)") == 1 and "2--3 of 3" in typeset()
    assert "good & 5 of 6 &" in typeset("aggregate.tex")
    assert "good (5 of 6 runs)" in typeset("improvement.tex")
    with open("out/aggregate.csv", newline="") as file:
        counts = {(x["method"], x["finished"], x["runs"]) for x in csv.DictReader(file)}
    assert counts == {("good", "5", "6"), ("bad", "6", "6")}


def test_a_sweeps_seed_that_failed_before_its_first_update_counts_as_failed(report):
    write_run("runs/seed-0", [1])
    Path("runs/sweep.json").write_text('{"variants": {"": {}}}')
    Path("runs/seed-1").mkdir()
    Path("runs/seed-1/log.txt").write_text("Traceback")
    assert "spread 1 of 2" in report() and "1 of 2" in typeset()


def test_a_table_names_the_mode_of_its_scores(report):
    write_score(write_run("runs/a", [1]), 5, updates=1, sample=True)
    assert "final best sampled spread" in report() and "sampled return" in typeset()
    [row] = results()
    found = [row[name] for name in ("mode", "score_mean", "sampled_mean", "greedy_mean")]
    assert found == ["sampled", "5.0", "5.0", ""]


def test_each_cell_says_how_it_was_scored_where_they_differ(report):
    for seed, sample in enumerate([True, True, False]):
        run = write_run(f"runs/a{seed}", [1], "name=a", seed=seed)
        write_score(run, 5, updates=1, sample=sample, final={"won": 1})
    keys = {"overrides": ["fixed.prey=a_bot.py:act"], "episodes": 20, "final": {"won": 1}}
    write_score(write_run("runs/b", [1], "name=b"), 7, updates=1, **keys)
    text = report()
    assert "final best sampled or greedy" in text
    for shown in (text, typeset().replace("\\_", "_")):
        assert shown.count("(1 greedy, 2 sampled, 10 episodes)") == 2
        assert shown.count("(greedy, 20 episodes, with fixed.prey=a_bot.py:act)") == 2
    assert [row["mode"] for row in results()] == ["greedy and sampled", "greedy"]


def test_an_aggregate_says_which_method_played_in_which_mode(report):
    def write(folder, quality, *words, seed):
        episodes = 10 if "tag" in folder else 20  # which is alike for the methods
        run = write_run(folder, [0], *words, seed=seed)
        write_score(run, quality, updates=1, sample=quality == 2, episodes=episodes)

    study(write)
    text = report()
    assert (
        "normalised sampled or greedy return" in text and "bad (greedy) over good (sampled)" in text
    )
    assert r"good & $6$ {\scriptsize(sampled)} &" in typeset("aggregate.tex")


def test_curves_of_an_earlier_release_are_marked_beside_todays(report):
    study(lambda folder, x, *words, seed: write_run(folder, [0, x], *words, seed=seed))
    assert "old curve" not in report()
    for run in [*Path("runs").glob("*-good-*"), "runs/spread-bad-0"]:
        as_earlier_release(run)
    text = report()
    assert "bad (old curve in 1 run) over good (old curve)" in text
    assert "They favour short episodes" in text
    assert typeset().count("(old curve)") == 2 and numbers("old_curves") == [1, 3, 0, 3]
    assert legend()[1] == "good (3 seeds, old curve)"


def test_a_resumed_run_with_both_kinds_of_row_has_an_old_curve(report):
    as_earlier_release(run := write_run("runs/a", [1, 2], planned=3))
    with (run / "metrics.jsonl").open("a") as file:
        row = {"env_steps": 300, "seconds": 6, "return/agent": 3, "episodes": 100}
        print(json.dumps(row), file=file)
    assert "They favour short episodes" in report()
    assert numbers("final_mean", "old_curves") == [3, 1]


def test_the_final_evaluation_is_not_averaged_with_those_of_another_mode(report):
    logs = {"eval/return/agent": [1] * 39 + [5], "eval/sampled": [1] * 39 + [0]}
    write_run("runs/a", [1] * 40, logs=logs)
    assert "evaluated in both modes" in report("--metric", "eval/return")
    assert numbers("final_mean") == [5]


def test_a_metrics_mean_over_the_episode_has_its_score(report):
    run = write_run("runs/a", [1], logs={"eval/info/error": 3})
    write_score(run, 1, updates=1, info={"error": 2})
    report("--metric", "eval/info/error")
    assert numbers("final_mean", "score_mean") == [3, 2]


def test_a_report_says_why_seeds_of_one_script_from_two_releases_are_apart(report):
    in_code = {"callbacks.Bonus": "Bonus(weight=0.1)"}
    variables = {"callbacks.Bonus.code": "abc"}
    write_run("runs/old", [1], "eval.sample=false", in_code=in_code)
    write_run("runs/new", [1], seed=1, in_code=in_code, variables=variables)
    write_run("runs/other", [1], "ppo.lr=1", in_code=in_code, variables=variables)
    text = report()
    assert "runs/old and runs/new are in separate lines, since the first is from an earlier" in text
    assert text.count("separate lines") == 1 and len(results()) == 3
