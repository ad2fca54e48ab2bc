"""The fast path of PettingZoo's own parallel environments, which are turn-based ones converted.

Before each agent's move the converter makes an observation that it throws away, and it reaches the
game through a chain of checking wrappers. That is about a quarter of a step of mpe2.
"""

import sys
from typing import Any

# In the `raw_env` of these modules, and in mpe2's, observing changes nothing. In a user's it might.
_PETTINGZOO_GAMES = (
    "pettingzoo.butterfly.cooperative_pong.cooperative_pong",
    "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies",
    "pettingzoo.butterfly.pistonball.pistonball",
    "pettingzoo.classic.rps.rps",
    "pettingzoo.sisl.multiwalker.multiwalker",
    "pettingzoo.sisl.pursuit.pursuit",
)


def cut_idle_work(env: Any) -> None:
    """Spare `env` that work, if it is such an environment. It returns what it did before."""
    if "pettingzoo" not in sys.modules:
        return
    from pettingzoo.utils import conversions, wrappers

    if type(env) is not conversions.aec_to_parallel_wrapper:
        return
    checkers = (
        wrappers.OrderEnforcingWrapper,
        wrappers.AssertOutOfBoundsWrapper,
        wrappers.ClipOutOfBoundsWrapper,
    )
    game = env.aec_env
    while type(game) in checkers:
        game = game.env
    loaded = [sys.modules[name] for name in _PETTINGZOO_GAMES if name in sys.modules]
    if type(game) in [module.raw_env for module in loaded] + _mpe2_games():
        env.aec_env = _Direct(env.aec_env, game)


def is_mpe2_game(env: Any) -> bool:
    """Whether `cut_idle_work` has found `env` to be one of mpe2's own games, with no wrapper."""
    direct = getattr(env, "__dict__", {}).get("aec_env")
    return isinstance(direct, _Direct) and type(direct.unwrapped) in _mpe2_games()


def _mpe2_games() -> list[type]:
    if "mpe2" not in sys.modules:
        return []
    from mpe2.all_modules import mpe_environments

    return [module.raw_env for module in mpe_environments.values()]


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
