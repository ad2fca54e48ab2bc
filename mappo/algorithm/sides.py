"""The sides of a competitive game, and how one player scores against another."""

from collections.abc import Mapping

import numpy as np

from mappo.errors import UsageError, listing
from mappo.groups import match_globs, stem
from mappo.spec import AgentID, EnvSpec

Globs = Mapping[str, list[str]]
Sides = dict[str, list[AgentID]]
TOGETHER = 0.45  # a correlation of returns above which the sides do not compete
LOPSIDED = 0.2  # of its even share of wins. A side that gets less is not playing to win


def find_sides(
    spec: EnvSpec, named: Globs | None, teams: Globs | None, turn_based: bool
) -> tuple[Sides, str]:
    """Each side's agents, and what told them apart. `named` is the key `league.sides`."""
    agents = [agent for group in spec.groups.values() for agent in group.agents]
    if named or (teams and len(teams) > 1):
        key = "league.sides" if named else "env.teams"
        side, why = match_globs(agents, named or teams or {}, key), key
    elif len({stem(agent) for agent in agents}) > 1:
        side, why = {agent: stem(agent) for agent in agents}, "their names"
    elif turn_based or len(agents) == 2:
        side = {agent: str(agent) for agent in agents}
        why = "their turns" if turn_based else "there being two"
    else:
        side, why = {}, ""
    sides = {name: [x for x in agents if side[x] == name] for name in dict.fromkeys(side.values())}
    if len(agents) < 2:
        raise UsageError(f"A competition needs two sides, and {listing(agents)} is the only agent.")
    if named and len(sides) < 2:
        raise UsageError(f"league.sides names only the side {listing(sides)}. Name two or more.")
    if len(sides) < 2:
        raise UsageError(
            f"A competition needs two sides or more, and the agents {listing(agents)} cannot be "
            "told apart. If they compete, name the sides, as in "
            "'league.sides={red: [agent_0, agent_1], blue: [agent_2, agent_3]}'."
        )
    return sides, why


def cooperate(returns: np.ndarray, above: float = TOGETHER) -> bool | None:
    """Whether the sides' returns `[games, sides]` rise and fall together. None if none varies."""
    varying = returns[:, np.ptp(returns, axis=0) > 0]
    if varying.shape[1] < 2:
        return None if not varying.size else False
    return bool(np.corrcoef(varying.T).min() > above)


def margins(returns: np.ndarray) -> np.ndarray:
    """By how much each side's return `[..., sides]` exceeds the mean of the other sides'."""
    sides = returns.shape[-1]
    found = (sides * returns - returns.sum(-1, keepdims=True)) / (sides - 1)
    rounding = 1e-6 * np.abs(returns).max(-1, keepdims=True)  # which must not decide a draw
    return np.where(np.abs(found) > rounding, found, 0)


def has_winners(margins: np.ndarray) -> bool:
    """Whether the sign of a margin `[games, sides]` says who did well, as in chess or football.

    It does not where one side nearly always earns more, as in tag, and only the amount differs.
    """
    least = LOPSIDED / margins.shape[1]
    for side in margins.T:
        wins, losses = side[side > 0], side[side < 0]
        lopsided = min(len(wins), len(losses)) < least * (len(wins) + len(losses))
        if lopsided and any(len(np.unique(x)) > 1 for x in (wins, losses)):
            return False
    return True


def score(mine: np.ndarray, theirs: np.ndarray, winners: bool = True) -> float:
    """Of my margins against theirs on the same side, from 0 to 1. `winners` is `has_winners`."""
    return float(placements(mine, theirs, winners=winners).mean())


def placements(
    mine: np.ndarray, theirs: np.ndarray, weights: np.ndarray | None = None, *, winners: bool
) -> np.ndarray:
    """The score of each of my margins against all of theirs, by weight, on the same side.

    With `winners`, it is the usual one over both seats: 1 for a win and a half for a draw.
    Without, it is the share of their margins that mine beats, where a tie counts half.
    """
    if winners:
        return 0.5 + (np.sign(mine) - np.average(np.sign(theirs), weights=weights)) / 4
    order = np.argsort(theirs, kind="stable")
    total = np.append(0, np.cumsum(np.ones(len(theirs)) if weights is None else weights[order]))
    below, up_to = (np.searchsorted(theirs[order], mine, side) for side in ("left", "right"))
    return (total[below] + total[up_to]) / (2 * total[-1])
