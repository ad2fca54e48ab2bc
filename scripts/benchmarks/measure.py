"""One repeat of one workload, as a line of JSON: NAME DEVICE SECONDS WITHOUT [key=value ...]."""

import json
import multiprocessing
import resource
import sys
import tempfile
from collections import deque
from operator import attrgetter
from statistics import fmean
from time import perf_counter, time
from typing import Any

import psutil

from benchmarks import pairs
from benchmarks.workloads import WORKLOADS, Workload
from mappo import Config
from mappo.cli.process import import_for_good, keep_freed_memory, spin_briefly

WINDOW = 16_384  # steps over which a win rate is taken, as in one update of JaxMARL's MAPPO
SIZES = (  # on which two commits must agree
    "rollout.envs",
    "rollout.length",
    "rollout.workers",
    "ppo.epochs",
    "ppo.minibatches",
    "ppo.target_kl",
    "model.hidden",
    "model.memory_size",
    "model.chunk",
)


def train(config: Any, workload: Workload, seconds: float) -> dict[str, Any]:
    """Whole updates of the real trainer, its logging included. The first few are the warm-up."""
    import torch

    from benchmarks.launches import count
    from benchmarks.matmul import best_rate
    from mappo import Trainer

    device, imported = config.device, psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        began = perf_counter()
        with Trainer(config.replace({"run_dir": folder})) as trainer:
            for _ in range(5 if config.cuda_graphs else 3):  # until all is recorded and checked
                trainer.step()
            warm_up, before = perf_counter() - began, trainer.env_steps
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            if device != "cpu":
                peak, imported = torch.cuda.max_memory_allocated(), 0
            threads = int(trainer.config.threads)
            rates = [best_rate(device, threads)] if workload.mflop else []
            began, updates = perf_counter(), list[dict[str, float]]()
            while not updates or perf_counter() - began < seconds:
                updates.append(trainer.step())
            speed = (trainer.env_steps - before) / (perf_counter() - began)
            found = {
                "steps_per_second": speed,
                "collect_ms": 1e3 * fmean(update["time/collect"] for update in updates),
                "update_ms": 1e3 * fmean(update["time/update"] for update in updates),
                "warm_up_seconds": warm_up,
                "peak_mib": peak / 2**20,
                "run_mib": (peak - imported) / 2**20,
                "threads": threads,
                "weights": sum(weight.numel() for weight in trainer.networks.parameters()),
                "sizes": sizes(trainer.config),
            }
    if workload.count_launches and not (config.cuda_graphs or config.compile):
        few = {"rollout.envs": 16, "rollout.workers": 0} if device == "cpu" else {}  # one block
        found["launches"] = count(config.replace(few)).launches
    if workload.mflop:
        rate = fmean([*rates, best_rate(device, threads)])
        found |= {"matmul_gflops": rate / 1e9, "share": speed * workload.mflop * 1e6 / rate}
    return found


def time_to_start(config: Any) -> dict[str, Any]:
    """Seconds from the start of this process until the first update has ended."""
    from mappo import Trainer

    with (
        tempfile.TemporaryDirectory() as folder,
        Trainer(config.replace({"run_dir": folder})) as trainer,
    ):
        trainer.step()
        return {"seconds": time() - psutil.Process().create_time(), "sizes": sizes(trainer.config)}


def time_to_win(config: Any) -> dict[str, float]:
    """Seconds from the start of this process until 90% of the latest games in training are won."""
    from mappo import Trainer

    with (
        tempfile.TemporaryDirectory() as folder,
        Trainer(config.replace({"run_dir": folder})) as trainer,
    ):
        rollout: Any = trainer.config.rollout
        latest = deque[float](maxlen=max(1, WINDOW // (rollout.envs * rollout.length)))
        for metrics in trainer:
            latest.append(metrics.get("final/won", 0.0))
            if len(latest) == latest.maxlen and fmean(latest) >= 0.9:
                seconds, steps = time() - psutil.Process().create_time(), trainer.env_steps
                return {"steps_per_second": steps / seconds, "seconds": seconds, "steps": steps}
    sys.exit("The win rate never reached 90%.")


def sizes(config: Any) -> dict[str, Any]:
    return {key: attrgetter(key)(config) for key in SIZES}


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
    workload = WORKLOADS[name]
    endless = [] if workload.figure == "seconds" else ["steps=1e12"]
    config = Config.load(
        *workload.words.split(), f"device={device}", "seed=0", *endless, *overrides
    )
    spin_briefly()  # as the command line does
    keep_freed_memory()
    import_for_good("mappo.trainer")
    from benchmarks import playing

    if name == "MPE2-ALONE":
        with multiprocessing.Pool(2) as pool:
            found = {"steps_per_second": sum(pool.map(step_mpe2, [float(seconds)] * 2, 1))}
    elif name == "SMAX":
        found = time_to_win(config)
    elif name == "SMAX-START":
        found = time_to_start(config)
    elif name in ("ACT", "ACT-GRU"):
        found = playing.act(config, float(seconds))
    elif name in ("EVAL", "EVAL-PYTHON"):
        found = playing.evaluate(config, float(seconds))
    elif without:
        found = pairs.without(without, config)
    elif name == "LONG":
        found = pairs.long_run(config)
    elif name == "LEAGUE":
        found = pairs.league(config)
    else:
        found = train(config, workload, float(seconds))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
