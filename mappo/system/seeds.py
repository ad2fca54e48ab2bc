"""An independent seed for each use of a run's one seed."""

import numpy as np

# The order is part of what a seed means, so a new use goes at the end.
STREAMS = (
    "weights",
    "environment",
    "sampling",
    "evaluation",
    "callbacks",
    "constructors",
    "globals",
    "league",
    "updates",
)


def stream_seed(seed: int, stream: str, *more: int) -> int:
    return int(np.random.SeedSequence([seed, STREAMS.index(stream), *more]).generate_state(1)[0])
