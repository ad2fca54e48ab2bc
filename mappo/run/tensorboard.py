"""A run's TensorBoard events. Each start writes them anew, so that no step is in them twice."""

import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from textwrap import indent
from typing import Any

from google.protobuf.message import DecodeError
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from mappo.config import Config
from mappo.run import hparams
from mappo.run.charts import layout, score_tags

_Summary: Any = summary_pb2.Summary
Row = Mapping[str, float]
VIDEO = "eval/video"


@dataclass(frozen=True)
class Histogram:
    edges: Sequence[float]  # [buckets + 1]
    counts: Sequence[int]  # [buckets]


class EventLog:
    """Starts with the `rows` by their step, and with what else the old events hold up to there."""

    def __init__(self, run: Path, config: Config, rows: Mapping[int, Row], env_steps: int) -> None:
        stale = sorted(run.glob("events.out.tfevents.*.mappo"))
        lost_rows, media = _only_copies(stale, rows, env_steps)
        rows = {**lost_rows, **rows}
        self._file = (run / f"events.out.tfevents.{time.time():.6f}.mappo").open("wb")
        self._records = RecordWriter(self._file)
        self._event(0, file_version="brain.Event:2")
        self._event(0, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        opening = [
            _bytes("config", "text", indent(config.to_yaml(), "    ").encode()),
            _bytes("custom_scalars__config__", "custom_scalars", layout()),
            hparams.summary_value(run, config),
        ]
        self._event(0, summary=_Summary(value=opening))
        seconds = max((row.get("seconds", 0.0) for row in rows.values()), default=0.0)
        for step, row in sorted(rows.items()):
            if "eval/episodes" in row and (video := video_path(run, step)).is_file():
                media[step][VIDEO] = _image(VIDEO, video.read_bytes())
            self._update(step, row, media[step], age=seconds - row.get("seconds", 0.0))
        self.sync()  # before the only other copy goes
        for old in stale:  # an open TensorBoard would wait for ever on a file that is deleted
            old.write_bytes(b"")

    def write(self, metrics: Row, video: bytes | None, histograms: Mapping[str, Histogram]) -> None:
        media = {tag: _histogram(tag, histogram) for tag, histogram in histograms.items()}
        media |= {VIDEO: _image(VIDEO, video)} if video else {}
        self._update(int(metrics["env_steps"]), metrics, media)
        self._file.flush()

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def _update(self, step: int, row: Row, media: dict[str, Any], age: float = 0.0) -> None:
        scalars = {**row, **score_tags(row)}
        values = [_Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()]
        self._event(step, age, summary=_Summary(value=[*values, *media.values()]))

    def _event(self, step: int, age: float = 0.0, **content: Any) -> None:
        event = event_pb2.Event(wall_time=time.time() - age, step=step, **content)
        self._records.write(event.SerializeToString())


def video_path(run: Path, step: int) -> Path:
    return run / "videos" / f"step-{step:012}.gif"


def _only_copies(
    files: Iterable[Path], rows: Mapping[int, Row], env_steps: int
) -> tuple[dict[int, dict[str, float]], dict[int, dict[str, Any]]]:
    """By step: the scalars of updates that have no row, and all histograms and videos."""
    scalars, media = defaultdict[int, dict[str, float]](dict), defaultdict[int, Any](dict)
    for event in (x for file in files for x in _read(file) if 0 < x.step <= env_steps):
        for value in event.summary.value:
            if not value.HasField("simple_value"):  # a copy lets go of the rest of its event
                media[event.step][value.tag] = _Summary.Value.FromString(value.SerializeToString())
            elif event.step not in rows:
                scalars[event.step][value.tag] = value.simple_value
    return scalars, media


def _read(path: Path) -> Iterator[Any]:
    """A file's whole events. Each has its length and a checksum in front, and a checksum behind."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if file.tell() + length + 4 > size:  # torn by a crash
                return
            with suppress(DecodeError):
                yield event_pb2.Event.FromString(file.read(length + 4)[:length])


def _bytes(tag: str, plugin: str, content: bytes) -> Any:
    plugin_data = summary_pb2.SummaryMetadata.PluginData(plugin_name=plugin)
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content])
    metadata = summary_pb2.SummaryMetadata(plugin_data=plugin_data)
    return _Summary.Value(tag=tag, metadata=metadata, tensor=tensor)


def _image(tag: str, gif: bytes) -> Any:
    width, height = Image.open(BytesIO(gif)).size
    image = _Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
    return _Summary.Value(tag=tag, image=image)


def _histogram(tag: str, histogram: Histogram) -> Any:
    edges, counts = histogram.edges, histogram.counts
    fields = {"min": edges[0], "max": edges[-1], "num": sum(counts)}
    return _Summary.Value(tag=tag, histo=fields | {"bucket_limit": edges[1:], "bucket": counts})
