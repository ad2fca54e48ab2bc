"""The one file format of policies and checkpoints.

It is safetensors, whose header holds a JSON document and a checksum. Reading it runs
no code.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mappo.errors import UsageError
from mappo.run import FORMAT, migrations


class DamagedFile(UsageError):
    """The file is not whole, or is not ours."""


def pack(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    own, taken = {}, set[int]()
    for name, x in tensors.items():
        # Safetensors refuses tensors that share memory. The others need no copy.
        memory, x = x.untyped_storage(), x.detach()
        copy = memory.data_ptr() in taken or memory.nbytes() != x.nbytes
        own[name] = x.to("cpu", memory_format=torch.contiguous_format, copy=copy).contiguous()
        taken.add(memory.data_ptr())
    text = json.dumps({"format": FORMAT, **document})
    return save(own, {"mappo": text, "sha256": checksum(text, own)})


def unpack(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        document = json.loads(header["mappo"])
        version, expected = int(document["format"]), header["sha256"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged, or is not a mappo file ({error}).") from None
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}; this mappo reads up to {FORMAT}. Upgrade it."
        )
    if expected != checksum(header["mappo"], tensors):
        raise DamagedFile(f"{path} is damaged: its contents do not match its checksum.")
    try:
        return migrations.upgraded(document, tensors) if version < FORMAT else (document, tensors)
    except (AttributeError, LookupError, TypeError) as error:
        raise DamagedFile(f"{path} is not a file of format {version} ({error!r:.120}).") from None


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, x in sorted(tensors.items()):
        digest.update(f"{name}{list(x.shape)}{x.dtype}".encode())
        if x.numel():
            digest.update(x.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
