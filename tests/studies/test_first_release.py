"""A sweep that the first release wrote. It is never regenerated: every release must open it."""

import shutil
from pathlib import Path

from mappo import Config
from mappo.cli import main
from tests.studies.written_runs import results
from tests.support.stored import contents, rows

NAME = "spread-sweep-66a19535"
COMMAND = (
    *("sweep", "env.id=mappo/spread", "steps=100", "rollout.envs=2", "rollout.length=25"),
    *("model.hidden=[4]", "device=cpu", "--episodes", "2", "--grid", "ppo.lr=1e-3,1e-2"),
)


def test_its_command_finds_it_and_adds_seeds_to_its_lines(capsys):
    sweep = shutil.copytree(
        Path(__file__).parents[1] / "fixtures" / "sweep-1" / NAME, f"runs/{NAME}"
    )
    before = contents(sweep)
    assert main([*COMMAND, "--seeds", "2"]) == 0
    assert "2 to train, 2 already done" in capsys.readouterr().out
    assert before.items() <= contents(sweep).items()

    assert main(["report", sweep, "--out", "out"]) == 0
    assert [(row["run"], row["seeds"], row["greedy_seeds"]) for row in results()] == [
        ("spread ppo.lr=0.001", "2", "2"),
        ("spread ppo.lr=0.01", "2", "2"),
    ]
    printed = capsys.readouterr().out
    assert "in code" not in printed and "(old curve in 1 run)" in printed


def test_the_command_of_one_of_its_runs_goes_on_with_the_defaults_of_that_release():
    run = Path(__file__).parents[1] / "fixtures" / "sweep-1" / NAME / "ppo.lr-0.001" / "seed-0"
    shutil.copytree(run, "run")
    words = [*COMMAND[1:7], "ppo.lr=1e-3", "seed=0", "run_dir=run", "steps=150"]
    assert main(["train", *words, "--continue"]) == 0
    keys = Config.load("run").ppo
    assert (rows("run")[-1]["env_steps"], keys.lr_kl, keys.critic_share) == (150, 0.02, 1)
