"""The fast path on a CPU: a function's kernel calls are recorded once, and then made in a row.

Networks this small spend as long in Python, autograd, views and allocation as in arithmetic, and a
tape has none of those. It calls the same kernels on the same layouts, so it gives the same bits.
"""

from mappo.replay.taped import Tapes

__all__ = ["Tapes"]
