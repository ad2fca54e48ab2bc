"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import BytesIO
from math import isfinite
from pathlib import Path
from textwrap import indent
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from mappo.errors import UsageError
from mappo.run.files import write_atomically, writing

METRICS = "metrics.jsonl"
_Summary: Any = summary_pb2.Summary


class MetricsLog:
    """Opens at `env_steps`. Anything later came from work that no checkpoint holds."""

    def __init__(self, run: Path, env_steps: int, config_text: str) -> None:
        self._run, path = run, run / METRICS
        with writing(path):
            path.touch()
            end, seconds = 0, 0.0
            for end, row in _rows(path, env_steps):  # noqa: B007
                seconds = row["seconds"]
            os.truncate(path, end)
            # Events are rebuilt from the lines, which leaves them no gap and no repeated step.
            stale = list(run.glob("events.out.tfevents.*.mappo"))
            self._lines = path.open("ab", buffering=0)
            self._file = (run / f"events.out.tfevents.{time.time():.6f}.mappo").open("wb")
            self._records = RecordWriter(self._file)
            self._event(0, file_version="brain.Event:2")
            self._event(0, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
            self._event(0, summary=_text("config", indent(config_text, "    ")))
            for _, row in _rows(path, env_steps):
                self._mirror(row, age=seconds - row["seconds"])
            self._file.flush()
            for old in stale:
                old.unlink()

    def write(self, metrics: Mapping[str, float], video: bytes | None = None) -> None:
        if video is not None:
            path = self._video(int(metrics["env_steps"]))
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            write_atomically(path, video)
        with writing(self._run / METRICS):
            line = json.dumps(metrics).encode() + b"\n"
            while line:
                line = line[self._lines.write(line) :]
            self._mirror(metrics)
            self._file.flush()

    def sync(self) -> None:
        """Before a checkpoint, so that none is ever ahead of the lines."""
        with writing(self._run / METRICS):
            os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def _mirror(self, metrics: Mapping[str, float], age: float = 0.0) -> None:
        step = int(metrics["env_steps"])
        values = [_Summary.Value(tag=name, simple_value=x) for name, x in metrics.items()]
        if "eval/episodes" in metrics and self._video(step).is_file():
            gif = self._video(step).read_bytes()
            width, height = Image.open(BytesIO(gif)).size
            image = _Summary.Image(
                height=height, width=width, colorspace=3, encoded_image_string=gif
            )
            values.append(_Summary.Value(tag="eval/video", image=image))
        self._event(step, age, summary=_Summary(value=values))

    def _video(self, step: int) -> Path:
        return self._run / "videos" / f"step-{step:012}.gif"

    def _event(self, step: int, age: float = 0.0, **content: Any) -> None:
        event = event_pb2.Event(wall_time=time.time() - age, step=step, **content)
        self._records.write(event.SerializeToString())


def loggable(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Plain finite numbers, since JSON has no others."""
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The metric {name!r} is {value!r}. Log single numbers.") from None
    return {name: value for name, value in numbers.items() if isfinite(value)}


def _rows(path: Path, env_steps: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Each readable row up to `env_steps`, with the offset at which its line ends."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = loggable(json.loads(line))
                kept = row["env_steps"] <= env_steps and "seconds" in row
            except (ValueError, KeyError, AttributeError):  # torn by a crash, or edited
                continue
            if kept and line.endswith(b"\n"):
                yield file.tell(), row


def _text(tag: str, markdown: str) -> Any:
    plugin = summary_pb2.SummaryMetadata.PluginData(plugin_name="text")
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[markdown.encode()])
    metadata = summary_pb2.SummaryMetadata(plugin_data=plugin)
    return _Summary(value=[_Summary.Value(tag=tag, metadata=metadata, tensor=tensor)])
