"""Which replay a run gets, and what its banner says about that."""

import warnings
from contextlib import suppress

import torch
from torch import nn

from mappo.algorithm.execution import AS_WRITTEN, Replay
from mappo.algorithm.minibatches import Chunking
from mappo.config import Config
from mappo.models.networks import Networks
from mappo.replay.compiled import CompiledReplay
from mappo.replay.guards import NotReplayable, dependencies


def choose_replay(config: Config, networks: Networks, chunking: Chunking, threads: int) -> Replay:
    """torch.compile, or tapes if the config allows them and the parts of torch they need work."""
    device = torch.device(config.device)
    if config.compile and config.replay != "off":
        return CompiledReplay(config.replay == "all")
    if device.type != "cpu" or switched_off(config, device):
        return AS_WRITTEN
    if problem := tape_problem():
        warnings.warn(f"Training is not replayed, and so slower: {problem}.", RuntimeWarning, 2)
        return AS_WRITTEN
    from mappo.replay.tapes import Tapes
    from mappo.replay.threads import CpuReplay

    tapes = Tapes(config.replay == "all", config.steps / (chunking.envs * chunking.length))
    agents = max(len(networks.players[name].group.agents) for name in networks.trained)
    rows = chunking.minibatch_chunks * agents
    return CpuReplay(tapes, threads, len(networks.trained) + 1, rows)


def describe(config: Config, networks: Networks) -> list[str]:
    """Which parts are replayed, and why the others are not."""
    device = torch.device(config.device)
    problem = switched_off(config, device) or (device.type == "cpu" and tape_problem())
    ways = ["compiled"] if config.compile and config.replay != "off" else []
    ways += [] if problem else ["from a recording" if device.type == "cpu" else "from CUDA graphs"]
    if not ways:
        return [f"nothing: {problem}"]
    models: dict[str, nn.Module] = {f"group {k}": x for k, x in networks.players.items()}
    verdicts: dict[str, list[str]] = {}
    for part, model in (models | {"the critic": networks.critic}).items():
        try:
            dependencies(networks.values, [model], config.replay == "all")
            verdict = " and ".join(ways)
        except NotReplayable as why:
            verdict = f"as written, since {why}"
        verdicts.setdefault(verdict, []).append(part)
    if device.type != "cpu" and len(verdicts) > 1:  # one graph holds all the models, or none
        verdicts = {k.removesuffix(" and from CUDA graphs"): x for k, x in verdicts.items()}
        verdicts.pop("from CUDA graphs", None)
    return [f"{_first_few(parts)}: {verdict}" for verdict, parts in verdicts.items()]


def _first_few(parts: list[str]) -> str:
    more = f" and {len(parts) - 4} more" if len(parts) > 4 else ""
    return ", ".join(parts[:4]) + more


def tape_problem() -> str | None:
    """Record a small layer and play it. Tapes need private parts of torch, which may change."""
    try:
        from mappo.replay.playback import Playback
        from mappo.replay.recording import Recording, alias

        x, layer = torch.arange(3.0, device="cpu"), nn.ReLU()
        with suppress(NotReplayable):  # which says nothing about torch
            dependencies(layer.forward, [x, layer], own_code=True)
        with Recording([x := alias(x[1:])], most_calls=10) as recording:
            result = layer(x) * 2
        recording.finish(result)
        if (played := Playback(recording, torch.UntypedStorage(0))([x + 1]).tolist()) != [4, 6]:
            raise ValueError(f"a tape gave {played} for [4, 6]")
    except Exception as error:
        return f"tapes do not work with torch {torch.__version__} ({error!r:.80})"
    return None


def switched_off(config: Config, device: torch.device) -> str | None:
    if config.replay == "off":
        return "replay=off"
    if device.type != "cpu":
        return None if config.cuda_graphs else "cuda_graphs=false"
    if config.compile:
        return "compile=true"
    return None if config.cpu_tapes else "cpu_tapes=false"
