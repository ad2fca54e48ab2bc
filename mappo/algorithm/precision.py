"""The kernels of the networks' products. A task's physics and the statistics keep full precision.

From 2.9 on, torch has each setting twice: as the old `allow_tf32` and `float32_matmul_precision`,
and as one `fp32_precision` for each kind of operation. The old getters, which compilers and
models call, raise if the two disagree. So both are always set together here, and a setting that the
user made in the new way alone comes back with the old one agreeing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import Lock
from typing import Any, Literal

import torch

_BACKENDS: Any = torch.backends
_HAS_FP32_PRECISION = hasattr(_BACKENDS.cudnn, "conv")
Products = Literal["tf32", "float32", "onednn"] | None  # the first two are a GPU's


def products(kind: Products) -> AbstractContextManager[None]:
    """Choose these kernels, and put torch's settings back afterwards. None leaves them alone."""
    if kind is None:
        return nullcontext()
    return _ONEDNN if kind == "onednn" else _tensor_cores(kind == "tf32")


class _OneDnn:
    """The setting is the process's. Of trainers in several threads, the last one puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(_matmul_settings_kept())
                torch.set_float32_matmul_precision("medium")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_ONEDNN = _OneDnn()


@contextmanager
def _tensor_cores(tf32: bool) -> Iterator[None]:
    if _HAS_FP32_PRECISION:
        with _cublas(tf32), _cudnn(tf32):
            yield
    else:
        with _old_switches(tf32):
            yield


@contextmanager
def _old_switches(tf32: bool) -> Iterator[None]:
    level, allowed = torch.get_float32_matmul_precision(), _BACKENDS.cudnn.allow_tf32
    try:
        _BACKENDS.cuda.matmul.allow_tf32 = _BACKENDS.cudnn.allow_tf32 = tf32
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        _BACKENDS.cudnn.allow_tf32 = allowed


@contextmanager
def _cublas(tf32: bool) -> Iterator[None]:
    with _matmul_settings_kept():
        _BACKENDS.cuda.matmul.allow_tf32, _BACKENDS.mkldnn.matmul.fp32_precision = tf32, "ieee"
        yield


@contextmanager
def _matmul_settings_kept() -> Iterator[None]:
    gpu, cpu = _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul  # one old setting stands for both
    on_gpu, on_cpu = gpu.fp32_precision, cpu.fp32_precision
    try:
        level = torch.get_float32_matmul_precision()
    except RuntimeError:  # the old setting and the new ones disagree
        level = "highest" if on_gpu != "tf32" else "medium" if on_cpu == "bf16" else "high"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        _put_back(gpu, on_gpu)
        _put_back(cpu, on_cpu)


@contextmanager
def _cudnn(tf32: bool) -> Iterator[None]:
    cudnn = _BACKENDS.cudnn
    if _cudnn_allows_tf32() == tf32:  # torch's own default cannot be set again once it is left
        yield
        return
    conv, rnn = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        cudnn.allow_tf32 = tf32
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if tf32 else "ieee"
        yield
    finally:
        cudnn.allow_tf32 = conv == "tf32"
        _put_back(cudnn.conv, conv)
        _put_back(cudnn.rnn, rnn)


def _cudnn_allows_tf32() -> bool | None:
    try:
        return _BACKENDS.cudnn.allow_tf32
    except RuntimeError:  # the old setting and the new ones disagree
        return None


def _put_back(operation: Any, precision: str) -> None:
    """A precision that may have come from `torch.backends.fp32_precision` follows it again."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
