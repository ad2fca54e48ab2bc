"""The sides of a competitive game, and how one player scores against another."""

from collections.abc import Mapping

import numpy as np

from mappo.errors import UsageError, listing
from mappo.groups import match_globs, stem
from mappo.spec import AgentID, EnvSpec

Globs = Mapping[str, list[str]]
Sides = dict[str, list[AgentID]]
TOGETHER = 0.45  # a correlation of returns above which the sides do not compete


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
    return (sides * returns - returns.sum(-1, keepdims=True)) / (sides - 1)


def score(mine: np.ndarray, theirs: np.ndarray) -> float:
    """The chance that one of my margins beats one of theirs on the same side. A tie counts half.

    Players are compared on the same side, so this also holds where one side always earns more, as
    in tag. In a game that is either won or lost, it is the share of wins over both seats.
    """
    return float(placements(mine, theirs).mean())


def placements(
    mine: np.ndarray, theirs: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """For each of my margins, the share of theirs, by weight, that it beats. A tie counts half."""
    order = np.argsort(theirs, kind="stable")
    total = np.append(0, np.cumsum(np.ones(len(theirs)) if weights is None else weights[order]))
    below, up_to = (np.searchsorted(theirs[order], mine, side) for side in ("left", "right"))
    return (total[below] + total[up_to]) / (2 * total[-1])
