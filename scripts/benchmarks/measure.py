"""One repeat of one workload, as a line of JSON: NAME DEVICE SECONDS WITHOUT [key=value ...]."""

import json
import multiprocessing
import resource
import sys
import tempfile
from statistics import fmean, median
from time import perf_counter

import psutil

from benchmarks.fast_paths import switch_off
from benchmarks.workloads import WORKLOADS
from mappo.cli.process import keep_freed_memory, spin_briefly


def train(
    name: str, device: str, seconds: float, without: str, overrides: list[str]
) -> dict[str, float]:
    """Whole updates of the real trainer, its logging included. The first two are the warm-up."""
    import torch

    from mappo import Config, Trainer

    workload, imported = WORKLOADS[name], psutil.Process().memory_info().rss
    words = workload.words.split()
    preset = [] if words[0].startswith("env.id=") else ["spread"]
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"device={device}", f"run_dir={folder}", "seed=0", "steps=1e12", *overrides]
        began = perf_counter()
        with Trainer(Config.load(*preset, *words, *settings)) as trainer:
            switch_off(without, trainer)
            trainer.step()
            trainer.step()
            warm_up, before = perf_counter() - began, trainer.env_steps
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            if device != "cpu":
                peak, imported = torch.cuda.max_memory_allocated(), 0
            rates = matmul_rates(device) if workload.mflop else []
            began, updates = perf_counter(), list[dict[str, float]]()
            while len(updates) < 3 or perf_counter() - began < seconds:
                updates.append(trainer.step())
            speed = (trainer.env_steps - before) / (perf_counter() - began)
    found = {
        "steps_per_second": speed,
        "collect_ms": 1e3 * fmean(update["time/collect"] for update in updates),
        "update_ms": 1e3 * fmean(update["time/update"] for update in updates),
        "warm_up_seconds": warm_up,
        "peak_mib": peak / 2**20,
        "run_mib": (peak - imported) / 2**20,
    }
    if workload.mflop:
        rate = median(rates + matmul_rates(device))
        found |= {"matmul_gflops": rate / 1e9, "share": speed * workload.mflop * 1e6 / rate}
    return found


def long_run(device: str, overrides: list[str]) -> dict[str, float]:
    """A trainer at 20,000 optimiser steps and one at 200 take turns, to meet the same noise."""
    from mappo import Config, Trainer

    config = Config.load(*WORKLOADS["LONG"].words.split(), f"device={device}", "seed=0", *overrides)
    old, young = (Trainer(config).loop for _ in range(2))
    for loop, steps in ((old, 20_000), (young, 200)):
        while loop.step()["optimizer_steps"] < steps:
            pass
    pairs = [(old.step(), young.step()) for _ in range(15)]
    seconds = median(late["time/collect"] + late["time/update"] for late, _ in pairs)
    slowdown = median(late["time/update"] / early["time/update"] for late, early in pairs)
    return {"steps_per_second": old.steps_per_update / seconds, "slowdown": slowdown}


def matmul_rates(device: str) -> list[float]:
    """FLOP/s of a few large float32 products on all cores."""
    import torch

    side = 2048 if device == "cpu" else 8192
    a, b, out = torch.randn(3, side, side, device=device)
    rates = []
    for _ in range(5):
        began = perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        rates.append(2 * side**3 / (perf_counter() - began))
    return rates[1:]


def step_mpe2(seconds: float) -> float:
    """Steps per second of one environment in a bare loop, with actions drawn beforehand."""
    import random

    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    moves = [{agent: random.randrange(5) for agent in env.possible_agents} for _ in range(25)]
    began, steps = perf_counter(), 0
    while perf_counter() - began < seconds:
        env.reset()
        for actions in moves:
            env.step(actions)
        steps += len(moves)
    return steps / (perf_counter() - began)


def main(name: str, device: str, seconds: str, without: str, *overrides: str) -> None:
    if name == "MPE2-ALONE":
        with multiprocessing.Pool(2) as pool:
            found = {"steps_per_second": sum(pool.map(step_mpe2, [float(seconds)] * 2, 1))}
    else:
        spin_briefly()  # as the command line does
        keep_freed_memory()
        if name == "LONG":
            found = long_run(device, list(overrides))
        else:
            found = train(name, device, float(seconds), without, list(overrides))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
