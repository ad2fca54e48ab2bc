"""Frames as a GIF or an MP4."""

from collections.abc import Iterable
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from mappo.errors import UsageError

FRAMES_PER_SECOND = 10
LARGEST_SIDE = 512


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"Cannot write a video to {path}. Give a name that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4" and not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        raise UsageError(
            'An MP4 needs imageio: pip install "imageio[ffmpeg]". A GIF needs nothing.'
        )
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"Cannot write a video to {path}. Name a file in a folder that exists.")


def encode(frames: Iterable[np.ndarray], suffix: str = ".gif") -> bytes:
    pictures = [_picture(frame) for frame in frames]
    if suffix.lower() == ".mp4":
        import imageio.v3

        width, height = (-(-side // 16) * 16 for side in pictures[0].size)  # what the codec wants
        stack = np.stack([np.asarray(picture.resize((width, height))) for picture in pictures])
        return imageio.v3.imwrite("<bytes>", stack, extension=".mp4", fps=FRAMES_PER_SECOND)
    buffer, milliseconds = BytesIO(), 1000 // FRAMES_PER_SECOND
    pictures[0].save(
        buffer, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0
    )
    return buffer.getvalue()


def _picture(frame: np.ndarray) -> Image.Image:
    pixels = np.ascontiguousarray(frame.cpu() if hasattr(frame, "cpu") else frame)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
        raise UsageError(
            f"render() returned {pixels.dtype} of shape {pixels.shape}. Return uint8 of shape "
            "(height, width, 3)."
        )
    picture = Image.fromarray(pixels).convert("RGB")
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return picture
