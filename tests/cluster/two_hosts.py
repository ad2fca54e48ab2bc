"""torchrun on two hosts, which are network namespaces joined by a cable. `make test-hosts` runs it.

It needs root and iproute2. Nothing else can reach the hosts, and they can reach nothing else.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

import mappo
from mappo.run.checkpoints import saved_steps
from tests.support.processes import PATIENCE
from tests.support.stored import rows

ROOT, RUN = Path(__file__).parents[2], Path("runs/spread-1")
INTERVAL, SILENCE = 3, 5  # seconds
ENDLESS = (
    *("spread", "steps=1e9", "rollout.envs=16", "cpu_tapes=false", "threads=1"),
    *(f"checkpoint.every_seconds={INTERVAL}", f"silence_seconds={SILENCE}"),
)
# The host with the higher address keeps the rendezvous. torchrun gives the other one rank 0.
KEEPER = "192.0.2.2"


class Host:
    def __init__(self, number):
        self.name, self.address = f"mappo-{os.getpid()}-{number}", f"192.0.2.{number}"
        self.log = Path(f"host-{number}.log")

    def ip(self, *words):
        subprocess.run(["ip", "-n", self.name, *words], check=True)

    def start(self, *words, nodes="2"):
        rendezvous = f"is_host={int(self.address == KEEPER)},last_call_timeout=5"
        command = [
            *("ip", "netns", "exec", self.name, sys.executable, "-m", "torch.distributed.run"),
            *(f"--nnodes={nodes}", "--max-restarts=3", f"--local-addr={self.address}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={KEEPER}", f"--rdzv-conf={rendezvous}"),
            *(ROOT / "scripts/train.py", *words),
        ]
        variables = {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with self.log.open("a") as log:
            self.torchrun = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log
            )

    def processes(self):
        listed = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, check=True)
        return [int(pid) for pid in listed.stdout.split()]

    def kill(self):
        for pid in self.processes():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()


@pytest.fixture
def hosts(scratch_folder):
    """The host of rank 0, and the one that keeps the rendezvous."""
    one, other = pair = Host(1), Host(2)
    with ExitStack() as stack:
        for host in pair:
            subprocess.run(["ip", "netns", "add", host.name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.name], check=True)
            stack.callback(host.kill)
        one.ip("link", "add", "cable", "type", "veth", "peer", "cable", "netns", other.name)
        for host in pair:
            host.ip("address", "add", f"{host.address}/24", "dev", "cable")
            host.ip("link", "set", "cable", "up")
            host.ip("link", "set", "lo", "up")
        yield pair


def seconds_until(condition):
    began = time.monotonic()
    while not condition():
        assert time.monotonic() < began + PATIENCE, [x.read_text() for x in Path().glob("*.log")]
        time.sleep(0.05)
    return time.monotonic() - began


def train_a_while(hosts, nodes):
    for host in reversed(hosts):
        host.start(*ENDLESS, nodes=nodes)
    seconds_until(lambda: saved_steps(RUN))
    seconds_until(lambda: rows(RUN)[-1]["env_steps"] > saved_steps(RUN) + 800)  # something to lose


def assert_goes_on(hosts, logged, steps_per_update):
    """`logged` has the rows from before the loss."""
    seconds_until(lambda: saved_steps(RUN) > logged[-1]["env_steps"] + 2000)
    for host in hosts:
        host.kill()
    said = "".join(host.log.read_text() for host in hosts)
    resumed_at = max(int(x.replace(",", "")) for x in re.findall(r"resumed at +(\S+)", said))
    kept = [row for row in logged if row["env_steps"] <= resumed_at]
    lost = logged[-1]["seconds"] - kept[-1]["seconds"]
    print(f"lost {len(logged) - len(kept)} updates, or {lost:.2f} s")
    assert lost <= INTERVAL and rows(RUN)[: len(kept)] == kept
    jumps = [b["env_steps"] - a["env_steps"] for a, b in pairwise(rows(RUN))]
    assert set(jumps) == {800, steps_per_update} and jumps[-1] == steps_per_update
    assert os.listdir("runs") == [RUN.name]


def score(hosts, seed):
    run = f"seed-{seed}"
    for host in hosts:
        host.start("spread", f"seed={seed}", "threads=1", f"run_dir={run}")
    assert [host.torchrun.wait(PATIENCE) for host in hosts] == [0, 0]
    alone = mappo.Config.load("spread").rollout
    assert rows(run)[0]["env_steps"] == alone.envs * alone.length
    return mappo.evaluate(run, episodes=1000).scores["agent"].mean


def test_two_hosts_reach_the_score_of_one(hosts):
    scores = [score(hosts, seed) for seed in range(3)]
    print(f"scores {scores}")
    assert sum(scores) / 3 > -9.2  # with half as many updates it is about -9.4


def test_a_host_that_is_killed_and_replaced_costs_at_most_one_interval(hosts):
    train_a_while(hosts, nodes="2")
    hosts[0].kill()
    logged = rows(RUN)
    hosts[0].start(*ENDLESS)
    assert_goes_on(hosts, logged, steps_per_update=800)


def test_a_silent_host_is_noticed_in_time_and_the_other_goes_on_alone(hosts):
    train_a_while(hosts, nodes="1:2")
    hosts[0].ip("link", "set", "cable", "down")
    took = seconds_until(lambda: all("heard nothing" in host.log.read_text() for host in hosts))
    print(f"noticed after {took:.1f} s")
    assert took < SILENCE + 1
    assert_goes_on(hosts, rows(RUN), steps_per_update=400)


def test_no_rank_outlives_torchrun(hosts):
    train_a_while(hosts, nodes="2")
    hosts[0].torchrun.kill()
    print(f"gone after {seconds_until(lambda: not hosts[0].processes()):.1f} s")
    assert saved_steps(RUN) == rows(RUN)[-1]["env_steps"]
