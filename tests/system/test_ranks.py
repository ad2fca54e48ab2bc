"""Two ranks on the loopback interface, over gloo."""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mappo import Callback, Config, Trainer, UsageError, process_group
from mappo.algorithm.loss_inputs import Terms
from mappo.algorithm.schedules import scheduled
from mappo.cli import main
from mappo.models.networks import OwnModels
from mappo.system import signals
from mappo.system.joining import own_gpu
from mappo.system.ranks import Ranks, carrier, rank_gpu
from mappo.training.build import build_parts
from mappo.training.loop import Loop
from mappo.trees import tree_map
from tests.replay.test_graphs import untimed
from tests.support.methods import HERE
from tests.support.processes import PATIENCE, Process
from tests.support.run_envs import Mortal
from tests.support.runs import (
    FAULTY,
    RECURRENT,
    assert_same_run,
    equal,
    logged,
    newest,
    resume,
    saved,
)
from tests.support.stored import rows
from tests.support.trainers import TINY, default_trainer, steps, tiny

ROOT = Path(__file__).parents[2]
# Two ranks take the steps of one tiny update. Recording tapes would take longer than the run.
HALVED = (*TINY, "rollout.envs=2", "cpu_tapes=false")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def job(*words, first=None, second=None, second_words=()):
    """The command on two ranks, with torchrun's variables but nobody to end a rank that hangs."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [
        Process(main, ["train", *words], RANK="0", **shared, **(first or {})),
        Process(main, ["train", *words, *second_words], RANK="1", **shared, **(second or {})),
    ]
    return [rank.wait() for rank in ranks]


def codes(endings):
    return [ending.code for ending in endings]


def join(rank, backend="gloo"):
    store = Path("store").resolve().as_uri()
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=2)


class Witness(Callback):
    def on_rollout(self, trainer, rollout):
        self.start = tree_map(torch.clone, trainer.loop.shared_state())
        self.rollout = rollout

    def actor_loss(self, batch):
        self.advantages = batch.advantage[batch.mask]
        return batch.advantage.new_zeros(())


def one_update(rank, words):
    join(rank)
    witness = Witness()
    env = lambda: Mortal(risk=(0.05, 0.5)[rank])  # noqa: E731
    with Trainer(tiny(*words), env=env, callbacks=witness) as trainer:
        seen = {"metrics": trainer.step(), "end": trainer.loop.shared_state()}
    torch.save(seen | vars(witness), f"rank{rank}.pt")


@pytest.mark.parametrize("model", [(), RECURRENT], ids=["mlp", "gru"])
def test_two_ranks_compute_what_one_process_does_on_the_joined_data(model):
    # Unclipped, so that Adam's first moment after its one step is a tenth of the gradient.
    words = (*model, "ppo.minibatches=1", "ppo.max_grad_norm=null", "rollout.workers=0")
    endings = [p.wait() for p in [Process(one_update, rank, words) for rank in (0, 1)]]
    assert codes(endings) == [0, 0], endings
    one, other = (torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    assert len(one["advantages"]) != len(other["advantages"])
    assert equal(one["start"], other["start"]) and equal(one["end"], other["end"])

    witness = Witness()
    parts = build_parts(tiny(*words, "rollout.envs=8"), Mortal, OwnModels())
    loop = Loop(parts, terms=Terms(actor=(witness.actor_loss,)))
    tree_map(torch.Tensor.copy_, loop.shared_state(), one["start"])
    joined = tree_map(
        lambda a, b: torch.cat([a, b], 1) if torch.is_tensor(a) else a,
        one["rollout"],
        other["rollout"],
    )
    metrics = loop.learner.update(joined, scheduled(loop.config.ppo, 0))

    close = {"rtol": 1e-4, "atol": 1e-6}
    # A normaliser's extremes come from a sample on each rank. What follows from them must agree.
    exact = [name for name in one["end"] if not name.endswith(".extremes")]
    alone = loop.shared_state()
    assert alone.keys() == one["end"].keys()
    torch.testing.assert_close(*({k: x[k] for k in exact} for x in (alone, one["end"])), **close)
    advantages = torch.cat([one["advantages"], other["advantages"]]).sort().values
    torch.testing.assert_close(witness.advantages.sort().values, advantages, **close)
    for name, value in metrics.items():
        assert one["metrics"][name] == pytest.approx(value.item(), rel=1e-3, abs=1e-5), name
    for part in ("learner/", "networks/value_moments.", "networks/players.agent.featurizer."):
        assert not equal(one["start"], one["end"], part)


def change_models(rank, change):
    join(rank)
    torch.manual_seed(rank)
    with default_trainer("mappo/speaker_listener", "ppo.lr_kl=1e-3", "run_dir=run") as trainer:
        actor = trainer.networks.players["listener"].actor
        if change == "hook" and rank == 0:
            actor.head.register_forward_hook(lambda *_: None)
        if change == "new head":
            actor.head = torch.nn.Linear(128, 5)
        if change == "freeze" and rank == 1:
            actor.head.requires_grad_(False)
        history = untimed([trainer.loop.step() for _ in range(3)])
        torch.save((history, trainer.loop.shared_state()), f"rank{rank}.pt")


@pytest.mark.parametrize("change", ["hook", "new head"])
def test_ranks_keep_equal_weights_when_their_models_are_changed(change):
    endings = [p.wait() for p in [Process(change_models, rank, change) for rank in (0, 1)]]
    assert codes(endings) == [0, 0], endings
    (history, one), (other_history, other) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert history == other_history and history[-1]["lr_share/listener"] < 1
    assert equal(one, other)


def test_a_layer_that_is_frozen_on_one_rank_is_refused_on_both():
    for ending in [p.wait() for p in [Process(change_models, rank, "freeze") for rank in (0, 1)]]:
        assert "actor.head.bias was replaced, added or frozen on some ranks only" in ending.err


class Method(Callback):
    value_heads = ("cost",)

    def __init__(self):
        self.head = torch.nn.Linear(8, 1)

    def on_rollout(self, trainer, rollout):
        for name, outcome in rollout.outcomes.items():
            rollout.extras[name]["cost"] = outcome.reward.square()

    def on_advantages(self, trainer, batch):
        batch.advantages["listener"] -= batch.advantages["listener/cost"]

    def actor_loss(self, batch):
        return (self.head(batch.hidden)[..., 0] - batch.extras["cost"]).square()


def own_method(rank):
    join(rank)
    torch.manual_seed(rank)
    config = tiny("env.id=mappo/speaker_listener", "ppo.order=sequential")
    with Trainer(config, callbacks=(method := Method())) as trainer:
        heads = [method.head.weight.detach().clone() for _ in trainer]
        torch.save((heads, trainer.loop.shared_state()), f"rank{rank}.pt")


def test_ranks_agree_on_a_callbacks_parameters_value_heads_and_the_order_of_happo():
    endings = [p.wait() for p in [Process(own_method, rank) for rank in (0, 1)]]
    assert codes(endings) == [0, 0], endings
    (heads, one), (other_heads, other) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert equal(one, other) and all(map(torch.equal, heads, other_heads))
    assert not torch.equal(heads[0], heads[-1])


def league(rank):
    join(rank)
    config = tiny(
        "env.id=mappo/tag", "env.kwargs.max_cycles=3", "league.past=1", "rollout.envs=4", steps(8)
    )
    with Trainer(config) as trainer:
        torch.save(
            ([x["league/score"] for x in trainer], trainer.loop.shared_state()), f"{rank}.pt"
        )


def test_ranks_share_a_leagues_pool_and_its_results():
    endings = [p.wait() for p in [Process(league, rank) for rank in (0, 1)]]
    assert codes(endings) == [0, 0], endings
    (scores, one), (other_scores, other) = (torch.load(f"{rank}.pt") for rank in (0, 1))
    assert scores == other_scores
    assert equal(one, other)
    assert one["league/standings/kept"].sum() == 2 * 4 * (28 // 3)


def torchrun(*words):
    from torch.distributed.run import main

    main(["--master-addr=127.0.0.1", f"--master-port={free_port()}", *map(str, words)])


def test_torchrun_trains_and_restarts_in_one_folder_and_only_rank_0_writes_and_prints():
    words = (*HALVED, FAULTY, "run_dir=null", "name=spread", "seed=auto")
    words += ("checkpoint.every_seconds=0", "eval.sample=true")
    launch = ("--nproc-per-node=2", "--max-restarts=1", ROOT / "scripts/train.py", *words)
    ending = Process(torchrun, *launch, FAULT="exit:24", PYTHONPATH=str(ROOT)).wait()
    assert ending.code == 0, ending.err
    assert ending.out.count("Trained 112 steps") == ending.out.count("112/112") == 1
    assert ending.out.count("resumed at") == 1
    assert os.listdir("runs") == ["spread-1"] and logged("runs/spread-1") == [1, 2, 3, 4]
    assert len(list(Path("runs").rglob("events.*"))) == 2  # one from each start
    assert not equal(*newest("runs/spread-1").episodes, "env/position")


def test_a_job_resumes_exactly_from_a_timed_and_from_a_last_checkpoint():
    words = (*HALVED, *RECURRENT, FAULTY, "checkpoint.every_seconds=0", "schedule_steps=112")
    words += (f"callbacks.bonus.id={HERE}:Bonus",)  # whose state differs between the ranks
    assert codes(job(*words, steps(6), "run_dir=whole")) == [0, 0]

    first, second = job(*words, second={"FAULT": "SIGKILL:17"})
    assert (first.code, second.code) == (1, -signal.SIGKILL)
    assert "lost contact with another rank" in first.err and saved()[-1] == 2
    for more in ((), (), (steps(6),)):  # the second finds it finished, and must spoil nothing
        first, second = job("--resume", "run", *more)
        assert (first.code, second.code, second.out) == (0, 0, "")
        assert "warning" not in first.err
    assert_same_run("run", "whole")


def test_a_signal_to_one_rank_stops_all_where_they_can_go_on_exactly():
    words = (*HALVED, FAULTY, "--continue")
    assert codes(job(*words, second={"FAULT": "SIGUSR2:10"})) == [143, 140] and saved() == [2]
    assert codes(job(*words)) == codes(job(*words, "run_dir=whole")) == [0, 0]
    assert_same_run("run", "whole")


def test_a_signal_does_not_wait_long_for_an_update(monkeypatch):
    monkeypatch.setattr(signals, "PATIENCE", 0.01)
    holding = signals.Postponement().holding()
    with pytest.raises(SystemExit, match="140"), signals.sigterm_raises(), holding:
        signal.raise_signal(signal.SIGUSR2)
        time.sleep(PATIENCE)
        pytest.fail("it waited")


def unreachable(*_):
    raise TimeoutError


def busy_and_then_silent(rank, port):
    def stall(trainer, _):
        if rank and trainer.counters.updates == 1:
            ctypes.PyDLL(None).usleep(1_500_000)  # which holds the GIL
        if not rank and trainer.counters.updates == 3:
            socket.create_connection = unreachable  # the kernel of a stopped process still answers
        if rank and trainer.counters.updates == 3:
            Path("pid").write_text(str(os.getpid()))
            signal.raise_signal(signal.SIGSTOP)

    os.environ.update(WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    with process_group("cpu"):
        config = tiny("rollout.envs=2", "silence_seconds=1", "checkpoint.every_seconds=0")
        Trainer(config.replace("cpu_tapes=false"), callbacks=[stall]).train()


def test_a_rank_that_goes_silent_is_noticed_and_one_that_is_busy_is_waited_for():
    port = free_port()
    first, second = (Process(busy_and_then_silent, rank, port) for rank in (0, 1))
    ending = first.wait()
    os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    second.wait()
    assert ending.code == 1 and "heard nothing from rank 1 for 1 s" in ending.err
    assert saved()[-1] == 2


def planned(rank):
    join(rank)
    words = [["spread"], ["spread", "rollout.envs=6"], ["env.id=mappo/spread"]]
    plans = [build_parts(Config.load(*x), None, OwnModels(), Ranks.current()).plan for x in words]
    alone = Config.load("spread").rollout.envs
    assert [plan.envs for plan in plans] == [alone // 2, 6, 64]


def test_ranks_share_the_environments_unless_the_user_has_counted_them():
    endings = [p.wait() for p in [Process(planned, rank) for rank in (0, 1)]]
    assert codes(endings) == [0, 0], endings


def test_after_a_failure_or_on_fewer_ranks_episodes_restart(capsys):
    first, second = job(*HALVED, FAULTY, second={"FAULT": "nan:17"})
    assert (first.code, second.code) == (1, 1) and saved() == [2]
    first, second = job("--resume", "run")
    assert first.code == 0 and "episodes restart" in first.err and "restart" not in second.err
    assert resume(steps(5)) == 0 and "number of ranks" in capsys.readouterr().err


def test_bad_input_on_one_rank_ends_the_other():
    first, second = job(*HALVED, second_words=["env.kwargs.M=2"])
    assert (first.code, second.code) == (1, 2) and not Path("run").exists()
    assert "lost contact" in first.err and "no such setting" in second.err


def test_ranks_may_report_different_infos_while_rank_0_evaluates():
    words = (*HALVED, FAULTY, "eval.every_steps=56", "eval.episodes=1")
    assert codes(job(*words, first={"INFO": "a"}, second={"INFO": "bb"})) == [0, 0]
    assert (rows()[-1]["info/a"], rows()[-1]["info/bb"]) == (1, 2) and saved() == [2, 4]
    assert (rows()[-1]["final/a"], rows()[-1]["final/bb"], rows()[-1]["eval/final/a"]) == (1, 2, 1)
    assert codes(job(*words, "run_dir=other", second={"INFO": "bb"})) == [0, 0]
    assert rows("other")[-1]["info/bb"] == 2


def stopped_by_rank_1(rank):
    join(rank)
    trainer = Trainer(tiny("rollout.envs=2"))
    for _ in trainer:
        if rank == 1:
            trainer.stop()


def test_one_rank_stops_them_all():
    assert codes([p.wait() for p in [Process(stopped_by_rank_1, r) for r in (0, 1)]]) == [0, 0]
    assert saved() == [2] and all(newest().episodes)


def test_each_rank_takes_a_gpu_of_its_own():
    assert [own_gpu(device, 1, 2) for device in ("cuda", "auto", "cpu")] == [1, 1, None]
    assert own_gpu("auto", 1, 0) is None
    with pytest.raises(UsageError, match="every rank on one GPU"):
        own_gpu("cuda:0", 1, 2)
    with pytest.raises(UsageError, match="torch sees 1"):
        own_gpu("auto", 1, 1)


def with_an_encoder_of_its_own(rank):
    join(rank)
    torch.manual_seed(rank)
    encoder = torch.nn.Linear(18, 4)
    trainer = Trainer(tiny("env.id=mappo/spread"), encoder=encoder)
    torch.save(trainer.networks.state_dict(), f"rank{rank}.pt")


def test_ranks_start_from_the_same_weights_whoever_drew_them():
    endings = [p.wait() for p in [Process(with_an_encoder_of_its_own, r) for r in (0, 1)]]
    assert codes(endings) == [0, 0], endings
    assert equal(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)))


def test_from_python_a_rank_takes_its_own_gpu_unless_one_was_chosen():
    assert [rank_gpu("auto", None, rank, 2) for rank in range(4)] == [0, 1, 0, 1]
    assert rank_gpu("cuda", None, 3, 1) == 0
    assert [rank_gpu("cuda", chosen, 1, 4) for chosen in (0, 3)] == [0, 3]
    assert rank_gpu("cuda:2", 3, 1, 4) == 2


@pytest.mark.parametrize(
    ("backend", "carriers"),
    [
        ("nccl", ["cuda", "cuda"]),
        ("cpu:gloo", ["cpu", "cpu"]),
        ("gloo", ["cpu", "cuda"]),
        ("cuda:nccl,cpu:gloo", ["cpu", "cuda"]),
    ],
)
def test_a_tensor_is_sent_from_a_device_that_the_backend_serves(backend, carriers):
    backends = str(dist.BackendConfig(dist.Backend(backend)))
    assert [carrier(kind, backends) for kind in ("cpu", "cuda")] == carriers


def exchange_awkward_tensors(rank):
    def tensors(rank):
        table = torch.arange(6).view(2, 3) + rank
        return [table.short(), table > 2, table.double().T, table[:1, 1], table[0, 0], table[:0]]

    join(rank)
    ranks, mine = Ranks.current(), [x.clone() for x in tensors(rank)] + tensors(rank)
    for tensor in mine:
        ranks.copy_first(tensor)
    assert all(map(torch.equal, mine, 2 * tensors(0)))
    table = torch.ones(2, 2)
    ranks.sum(table[:, 0])
    assert table.tolist() == [[2, 1], [2, 1]]


def test_ranks_exchange_tensors_of_any_dtype_and_layout():
    endings = [p.wait() for p in [Process(exchange_awkward_tensors, r) for r in (0, 1)]]
    assert codes(endings) == [0, 0], endings


def trained_over(backend, device, rank):
    join(rank, backend)
    trainer = Trainer(tiny("rollout.envs=2", f"device={device}"))
    trainer.train(progress=False)
    state = tree_map(torch.Tensor.cpu, trainer.loop.shared_state())
    torch.save((torch.cuda.current_device(), state), f"rank{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("backend", "device"),
    [(x, "cuda") for x in ("nccl", "gloo", "cpu:gloo", "cpu:gloo,cuda:nccl")] + [("nccl", "cpu")],
)
def test_a_group_that_the_user_started_trains_with_any_backend(backend, device):
    gpus = torch.cuda.device_count()
    if "nccl" in backend and gpus < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    started = [Process(trained_over, backend, device, r, NCCL_SOCKET_IFNAME="lo") for r in (0, 1)]
    endings = [process.wait() for process in started]
    assert codes(endings) == [0, 0], endings
    (first, one), (second, other) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert (first, second) == (0, 1 % gpus) and equal(one, other) and saved() == [4]
