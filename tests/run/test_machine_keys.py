"""A resume chooses again what only fits the machine."""

import json
from pathlib import Path

import pytest

from mappo import Config, Trainer
from mappo.training import plan
from tests.support.runs import resume
from tests.support.trainers import steps, trained

AUTO = ("threads=auto", "ppo.block_steps=auto")


def move(monkeypatch, threads):
    """To a machine with other cores, and with room for blocks of another size."""
    monkeypatch.setattr(plan, "THREADS_ASKED", str(threads))
    monkeypatch.setattr(plan, "CPU_BLOCK_BYTES", threads << 20)


def resumed(*words):
    with Trainer.resume("run", *words) as trainer:
        trainer.save()
    assert Config.load("run/config.yaml").threads == trainer.config.threads
    return trainer.config


def test_what_was_auto_is_chosen_again_on_every_resume(monkeypatch):
    move(monkeypatch, 1)
    first = trained(*AUTO, "seed=auto").config
    for threads in (2, 3):
        move(monkeypatch, threads)
        config = resumed()
        assert config.threads == config.ppo.block_steps // first.ppo.block_steps == threads
    assert config.replace("threads=1", f"ppo.block_steps={first.ppo.block_steps}") == first


def test_a_value_that_was_given_stays_until_it_is_auto_again(monkeypatch):
    trained(*AUTO, "ppo.block_steps=9")
    move(monkeypatch, 2)
    assert resumed("threads=1").ppo.block_steps == 9
    assert resumed().threads == 1 and resumed("threads=auto").threads == 2
    move(monkeypatch, 3)
    assert resumed().threads == 3
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("threads: 3", "threads: 1"))
    assert resumed().threads == 1


@pytest.mark.parametrize("record", ["{}", "[]", "{", '{"auto": 3}', '{"auto": {"seed": 3}}'])
def test_a_run_that_does_not_say_what_was_auto_keeps_its_values(record, monkeypatch):
    first = trained(*AUTO, steps(1)).config
    Path("run/run.json").write_text(record)
    move(monkeypatch, 2)
    assert resumed() == first


@pytest.mark.filterwarnings("ignore:.*episodes restart")
def test_a_run_that_took_a_gpu_by_itself_goes_on_without_that_gpu():
    trained(steps(1))
    Path("run/config.yaml").write_text(Config.load("run").replace("device=cuda:63").to_yaml())
    assert resume(steps(2)) == 2
    Path("run/run.json").write_text(json.dumps({"auto": {"device": "cuda:63"}}))
    assert resume(steps(2)) == 0


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*episodes restart")
def test_a_run_that_moves_to_a_gpu_gets_larger_blocks():
    first = trained(*AUTO).config
    assert resumed("device=cuda").ppo.block_steps > first.ppo.block_steps
