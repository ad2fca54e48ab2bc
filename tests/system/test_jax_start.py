"""What JAX would read if the user's own file started it."""

import json
import os
from pathlib import Path

import pytest

from mappo.cli import main
from mappo.system import jax_start
from tests.support.trainers import small_trainer

NAMES = ("XLA_PYTHON_CLIENT_PREALLOCATE", "JAX_PLATFORMS")
FILE = f"""
import json, os, pathlib
from mappo_envs.spread import Spread

pathlib.Path("seen").write_text(json.dumps([os.environ.get(name) for name in {NAMES}]))
"""


@pytest.fixture(autouse=True)
def new_process(scratch_folder, monkeypatch):
    Path("own.py").write_text(FILE)
    monkeypatch.setattr(jax_start, "_owns_process", False)
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)


def seen():
    return json.loads(Path("seen").read_text())


@pytest.mark.parametrize("given", [None, "cuda"])
def test_a_command_on_the_cpu_keeps_jax_off_the_gpus_unless_told(given, monkeypatch):
    if given:
        monkeypatch.setenv("JAX_PLATFORMS", given)
    assert main(["inspect", "env.id=own.py:Missing", "device=cpu"]) == 2
    assert seen() == ["false", given or "cpu"]


def test_the_library_keeps_jax_small_and_leaves_it_the_gpus_for_later():
    small_trainer("own.py:Spread")
    assert seen() == ["false", None]
    assert not os.environ.keys() & set(NAMES)
