"""The fast path of PettingZoo's own parallel environments, which are turn-based ones converted.

Before each agent's move the converter makes an observation that it throws away, and it reaches the
game through a chain of checking wrappers. That is about a quarter of a step of mpe2.
"""

from typing import Any

# In these packages, observing changes nothing. In a user's environment it might.
_PACKAGES = ("pettingzoo", "mpe2")
_CHECKERS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper")


def cut_idle_work(env: Any) -> None:
    """Spare `env` that work, if it is such an environment. It returns what it did before."""
    if _package(env) != "pettingzoo" or type(env).__name__ != "aec_to_parallel_wrapper":
        return
    game = env.aec_env
    while _package(game) == "pettingzoo" and type(game).__name__ in _CHECKERS:
        game = game.env
    private = "._" in type(game).__module__  # as mpe2's base class, which runs a user's scenario
    if _package(game) in _PACKAGES and not private and game.unwrapped is game:
        env.aec_env = _Direct(env.aec_env, game)


def stock_package(env: Any) -> str | None:
    """The package whose own game `env` is, once `cut_idle_work` has found it to be one."""
    direct = getattr(env, "aec_env", None) if _package(env) == "pettingzoo" else None
    return _package(direct.unwrapped) if isinstance(direct, _Direct) else None


class _Direct:
    """Steps and reads the game itself. Our actions are inside their space, and come in turn."""

    def __init__(self, checked: Any, game: Any) -> None:
        self._checked, self._game = checked, game
        self.step, self.observe = game.step, game.observe

    agents = property(lambda self: self._game.agents)
    agent_selection = property(lambda self: self._game.agent_selection)
    rewards = property(lambda self: self._game.rewards)
    terminations = property(lambda self: self._game.terminations)
    truncations = property(lambda self: self._game.truncations)
    infos = property(lambda self: self._game.infos)

    def last(self) -> Any:
        return self._game.last(observe=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._checked, name)


def _package(env: Any) -> str:
    return type(env).__module__.partition(".")[0]
