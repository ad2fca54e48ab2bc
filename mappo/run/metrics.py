"""`metrics.jsonl`, and the TensorBoard events that mirror it."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from textwrap import indent
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from mappo.run.files import write_atomically, writing

METRICS = "metrics.jsonl"
_Summary: Any = summary_pb2.Summary


class MetricsLog:
    """Opens after `updates` updates. Anything later came from work that no checkpoint holds."""

    def __init__(self, run: Path, updates: int, config_text: str) -> None:
        self._run, path = run, run / METRICS
        with writing(path):
            path.touch()
            with path.open("rb") as file:
                kept = [line for line in islice(file, updates) if line.endswith(b"\n")]
            os.truncate(path, sum(map(len, kept)))
            # Events are rebuilt from the lines, which leaves them no gap and no repeated step.
            stale = list(run.glob("events.out.tfevents.*.mappo"))
            self._lines = path.open("ab", buffering=0)
            self._file = (run / f"events.out.tfevents.{time.time():.6f}.mappo").open("wb")
            self._records = RecordWriter(self._file)
            self._event(0, file_version="brain.Event:2")
            self._event(0, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
            self._event(0, summary=_text("config", indent(config_text, "    ")))
            rows = [json.loads(line) for line in kept]
            for row in rows:
                self._mirror(row, age=rows[-1]["seconds"] - row["seconds"])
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


def _text(tag: str, markdown: str) -> Any:
    plugin = summary_pb2.SummaryMetadata.PluginData(plugin_name="text")
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[markdown.encode()])
    metadata = summary_pb2.SummaryMetadata(plugin_data=plugin)
    return _Summary(value=[_Summary.Value(tag=tag, metadata=metadata, tensor=tensor)])
