"""The settings of a run. Nothing here imports torch, so that `--help` answers at once."""

from mappo.config.keys import Config

__all__ = ["Config"]
