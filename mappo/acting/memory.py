"""What each agent carries from one call of `Policy.act` to the next."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch

from mappo.errors import UsageError
from mappo.models.players import ActorState
from mappo.spec import AgentID
from mappo.trees import tree_map


class JointState:
    """The state `[1, agents, ...]` of agents that have acted together. Nobody writes to it."""

    def __init__(self, agents: tuple[AgentID, ...], state: ActorState) -> None:
        self.agents, self.state = agents, state


def recall(
    agents: tuple[AgentID, ...],
    kept: list[JointState | None],
    initial_state: Callable[[], ActorState],
    rewards: Mapping[Any, float] | None,
) -> ActorState:
    """The agents' state `[1, agents, ...]`. `kept` says where each one's is, if it has acted."""
    last = kept[0]
    if last and last.agents == agents and kept.count(last) == len(kept):
        state = last.state
    else:
        fresh = JointState(agents, initial_state())
        state = _gathered(agents, [x or fresh for x in kept]) if any(kept) else fresh.state
    if state.previous_reward is None or not any(kept):
        return state
    given = required_rewards(rewards)
    earned = [float(given.get(a, 0.0)) if x else 0.0 for a, x in zip(agents, kept, strict=True)]
    return state.add_reward(torch.tensor([earned], device=state.previous_reward.device))


def required_rewards(rewards: Any) -> Any:
    if rewards is None:
        raise UsageError("This policy was trained with model.previous_reward. Pass rewards= too.")
    return rewards


def _gathered(agents: tuple[AgentID, ...], kept: list[JointState]) -> ActorState:
    sources = list(dict.fromkeys(kept))
    starts = accumulate((len(x.agents) for x in sources), initial=0)
    places = {
        (source, agent): start + index
        for source, start in zip(sources, starts, strict=False)
        for index, agent in enumerate(source.agents)
    }
    wanted = [places[pair] for pair in zip(kept, agents, strict=True)]
    return tree_map(lambda *parts: torch.cat(parts, 1)[:, wanted], *(x.state for x in sources))
