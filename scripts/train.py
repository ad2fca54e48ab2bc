"""The same as `mappo train`, straight from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "envs")]
    from mappo.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
