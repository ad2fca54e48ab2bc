"""Another commit of this repository, to run side by side with the working tree."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRODUCT = ("mappo", "envs", "configs")


def unpack(commit: str, folder: Path) -> Path:
    """Only the product is unpacked. The working tree's benchmark measures both."""
    words = ["git", "archive", "--end-of-options", commit, *PRODUCT]
    archive = subprocess.run(words, cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = archive.stderr.decode().strip()
        sys.exit(f"--against needs a commit of this repository, and git says: {reason}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def import_path(root: Path) -> str:
    """A PYTHONPATH for the product in `root`. Its bytecode is written now, and not on the clock."""
    for part in PRODUCT:
        compileall.compile_dir(root / part, quiet=1)
    return os.pathsep.join([str(root), str(root / "envs")])
