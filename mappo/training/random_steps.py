"""Random play before a run starts, from which its action ranges and its discount are measured."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from typing import TypeVar

from mappo.inference.match import Match
from mappo.inference.players import Setup
from mappo.inference.scorecard import PlayedStep
from mappo.models.actions import ActionCodec
from mappo.models.random_player import RandomPlayer

T = TypeVar("T")


def from_random_steps(
    measure: Callable[[Iterator[PlayedStep]], T],
    match: Match,
    setup: Setup,
    codecs: Mapping[str, ActionCodec],
    envs: int,
) -> T | None:
    """What `measure` finds in steps from one fixed seed, or None if the environment fails.

    The trained groups draw their actions within the ranges of their `codecs`.
    """
    players = dict(match.fixed)
    for name, codec in codecs.items():
        player = RandomPlayer(setup.spec.groups[name], normalize=False)
        player.codec = deepcopy(codec)
        players[name] = player.to(setup.device)
    try:
        with warnings.catch_warnings(), setup.source.restarts.unspent():
            warnings.simplefilter("ignore")
            with closing(match.steps(players, envs, seed=0)) as steps:
                return measure(steps)
    except Exception:  # unless these actions were the cause, training meets it again and says so
        match.close()
        return None
