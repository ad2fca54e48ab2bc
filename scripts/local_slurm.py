"""Run a command beside a real SLURM of one node, which starts before it and ends with it.

    apt install slurmctld slurmd slurm-client iproute2
    python scripts/local_slurm.py bash

The command and SLURM share namespaces of their own, whose only network is a loopback. So nobody
else can reach this SLURM, it cannot reach a real cluster, and none of its processes outlives
the command. A job in the partition `urgent` pre-empts and requeues those in the default one.
"""

import argparse
import getpass
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAMS = ("slurmctld", "slurmd", "sinfo", "unshare", "ip")
START_SECONDS = 30
CONFIG = """\
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true

# The namespace keeps others out. A requeued job waits until its credential has expired.
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5

ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=1000000
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2 PreemptMode=OFF
"""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cpus", type=int, default=2, help="how many the node offers")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    if not flags.command:
        parser.error("Name a command, such as bash.")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"Missing: {', '.join(missing)}. The packages are listed by --help.")
    if not flags.inside:
        enter_namespaces()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as folder:
        start_slurm(Path(folder), flags.cpus)
        return run(flags.command)


def enter_namespaces() -> None:
    """Start again as the first process of new namespaces. When that ends, Linux kills the rest."""
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child=TERM"]
    if os.geteuid():
        unshare += ["--map-current-user", "--keep-caps"]
    os.execvp("unshare", [*unshare, sys.executable, __file__, "--inside", *sys.argv[1:]])


def start_slurm(folder: Path, cpus: int) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # SLURM resolves names with AI_ADDRCONFIG, which finds none where 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    subprocess.run(["hostname", "localhost"], check=True)
    config, log = folder / "slurm.conf", folder / "daemons.log"
    config.write_text(CONFIG.format(user=getpass.getuser(), folder=folder, cpus=cpus))
    os.environ["SLURM_CONF"] = str(config)
    with log.open("ab") as output:
        for daemon in ("slurmctld", "slurmd"):
            subprocess.Popen([daemon, "-D"], stdout=output, stderr=output, start_new_session=True)
    deadline = time.monotonic() + START_SECONDS
    while node_state() != "idle":
        if time.monotonic() > deadline:
            sys.exit(f"SLURM has not started within {START_SECONDS} seconds:\n{log.read_text()}")
        time.sleep(0.2)


def node_state() -> str:
    asked = subprocess.run(["sinfo", "--noheader", "--format=%T"], capture_output=True, text=True)
    return asked.stdout.strip()


def run(command: list[str]) -> int:
    """The first process also has to collect every orphan, or SLURM would wait for them."""
    started = subprocess.Popen(command)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command
    while True:
        pid, status = os.wait()
        if pid == started.pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
