"""The errors that mappo raises on purpose. Each message names the cause and the cure."""


class MappoError(Exception):
    """Anything that mappo can explain without a traceback of its own."""


class UsageError(MappoError, ValueError):
    """The user's input is wrong: a key, a file, a space, a model. The command exits with 2."""


class RunError(MappoError, RuntimeError):
    """A run failed on the way: an environment broke, or a disk filled. The command exits with 1."""


class MappoWarning(UserWarning):
    """Something that the run survives but its owner should know."""
