"""The benchmark's own arithmetic. It times nothing here."""

import importlib
import subprocess
from pathlib import Path

import pytest
import torch

import mappo

ROOT = Path(__file__).parents[1]


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_every_workload_is_a_config_and_every_suite_names_workloads(module):
    workloads = module("workloads")
    for workload in workloads.WORKLOADS.values():
        assert mappo.Config.load(*workload.words.split()).env.id
    assert {x for names in workloads.SUITES.values() for x in names} <= workloads.WORKLOADS.keys()


def test_a_kernel_that_rounds_to_fewer_bits_is_no_float32_limit(module):
    is_float32, (inputs, weights) = module("matmul").is_float32, torch.randn(2, 64, 1536)
    assert is_float32(lambda a, b: a @ b.T, inputs, weights)
    for fewer in (torch.bfloat16, torch.float16):  # the second has the precision of TF32
        assert not is_float32(lambda a, b, to=fewer: a.to(to).float() @ b.T, inputs, weights)


def test_a_comparison_pairs_the_repeats_and_takes_less_time_as_faster(module):
    def runs(key, *values):
        return [{key: value} for value in values]

    repeats = {
        "RWARE": runs("steps_per_second", 10, 20, 90),
        "RWARE old": runs("steps_per_second", 5, 20, 30),
        "PISTONBALL": runs("update_ms", 10),
        "PISTONBALL old": runs("update_ms", 80),
        "MLP": runs("steps_per_second", 1),
    }
    text = module("report").comparison(repeats, ["RWARE", "PISTONBALL", "MLP"], "old")
    assert [" ".join(line.split()) for line in text.splitlines()[1:]] == [
        "RWARE steps/s 2.00 1.00 to 3.00",
        "PISTONBALL update ms 8.00 8.00 to 8.00",
        "geometric mean of all 4.00",
    ]


def test_the_other_commit_is_unpacked_without_later_edits(module, monkeypatch):
    commits, there = module("commits"), Path("there").resolve()
    for folder in (*commits.PRODUCT, there):
        Path(folder).mkdir()
    for part in commits.PRODUCT:
        Path(part, "file").write_text("committed")
    author = ("-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "First"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    Path("mappo/file").write_text("edited")
    monkeypatch.setattr(commits, "ROOT", Path.cwd())
    assert (commits.unpack("HEAD", there) / "mappo/file").read_text() == "committed"
    with pytest.raises(SystemExit, match="--against needs a commit"):
        commits.unpack("nothing", there)
