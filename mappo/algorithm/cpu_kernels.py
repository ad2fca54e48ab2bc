"""Which of torch's two libraries does a CPU run's float32 products.

Torch gives them to MKL, which has no AVX-512 kernels for AMD's cores, and so leaves half of each
unused. oneDNN has them, but takes longer to start a product. The choice follows from the CPU and
the sizes, and never from a timing, so a run repeats.
"""

from functools import cache
from typing import Any

import torch

from mappo.algorithm.precision import products
from mappo.system.torch_state import products_keep_float32

# Of one forward pass over a minibatch, for each step of a chunk and four more for the other layers
# and the optimiser. With fewer, the 12 microseconds that each product takes to start undo the gain.
FEWEST_MULTIPLICATIONS = 30_000_000


def onednn_pays(multiplications: int, chunk: int) -> bool:
    """For minibatches of this many multiplications, in chunks of so many steps."""
    large = multiplications >= FEWEST_MULTIPLICATIONS * (chunk + 4)
    return (
        large and bool(torch.backends.mkldnn.enabled) and is_amd_with_avx512() and _keeps_float32()
    )


def default_library() -> str:
    return "MKL" if torch.backends.mkl.is_available() else "torch's BLAS"  # type: ignore[no-untyped-call]


def is_amd_with_avx512() -> bool:
    has: Any = getattr(torch.cpu, "get_capabilities", dict)()  # which older versions lack
    return bool(has.get("sse4a") and has.get("avx512_f"))  # only AMD makes SSE4a


@cache
def _keeps_float32() -> bool:
    """The setting also allows rounding to bfloat16, which a CPU with matrix units would do."""
    with products("onednn"):
        return products_keep_float32()
