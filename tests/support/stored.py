"""What runs leave on disk, read with nothing but the libraries that define each format."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def rows(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def untimed(run="run"):
    timed = ("seconds", "steps_per_second", "time/")
    return [{k: x for k, x in row.items() if not k.startswith(timed)} for row in rows(run)]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def last_checkpoint(run="run"):
    return max(Path(run).glob("checkpoints/step-*.safetensors"))


def read_stored(path):
    """The JSON document and the tensors of a policy or a checkpoint."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        return json.loads(file.metadata()["mappo"]), tensors


def bits(path):
    return {name: x.numpy().tobytes() for name, x in read_stored(path)[1].items()}


def assert_same_state(one, other):
    """The logs, and all that the last checkpoints hold of networks, episodes and callbacks."""
    assert untimed(one) == untimed(other)
    assert bits(last_checkpoint(one)) == bits(last_checkpoint(other))
    ours, theirs = (read_stored(last_checkpoint(run))[0]["checkpoint"] for run in (one, other))
    assert ours["parts"] == theirs["parts"]  # what is no tensor, as the counts of a callback


def write_stored(path, document, tensors):
    """With a correct checksum, which anyone can work out."""
    text = json.dumps(document)
    digest = hashlib.sha256(text.encode())
    for name, x in sorted(tensors.items()):
        digest.update(f"{name}{list(x.shape)}{x.dtype}".encode())
        if x.numel():
            digest.update(x.reshape(-1).view(torch.uint8).numpy().tobytes())
    save_file(tensors, path, {"mappo": text, "sha256": digest.hexdigest()})
