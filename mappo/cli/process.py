"""What the command line sets for its process before torch is loaded."""

import os


def spin_briefly() -> None:
    """Let torch's idle threads sleep after a fraction of a millisecond.

    By default they spin for much longer. That takes cores from environment workers, and makes
    training several times slower as soon as another program wants one.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
