"""What an actor or a critic is built from, and what it is called with.

The axes are always `[T, B, A, ...]`: time, environments or chunks, and the agents of one group.
Acting is the same call with `T = 1`.
"""

from dataclasses import dataclass

from gymnasium import Space
from torch import Tensor

from mappo.spec import AgentID
from mappo.trees import Tree


@dataclass(frozen=True)
class ActorSpec:
    """One group, as a model sees it."""

    agents: tuple[AgentID, ...]
    observation_space: Space
    action_space: Space
    features: int  # the width of `Inputs.features`
    outputs: int  # the width an actor returns, and of `Inputs.action` and `.previous_action`


@dataclass(frozen=True)
class CriticSpec:
    groups: dict[str, ActorSpec]
    trained: tuple[str, ...]  # the groups that need a value; the others are fixed
    state_space: Space | None  # None unless critic.input=state
    state_features: int


@dataclass(frozen=True)
class Inputs:
    """One group's inputs. Rows that are not `observed` are blank."""

    observation: Tree  # [T, B, A, ...] with the space's own nesting, dtypes and values
    features: Tensor  # [T, B, A, features] every leaf but grids, normalised or one-hot
    live: Tensor  # [T, B, A]
    observed: Tensor  # [T, B, A]
    acting: Tensor  # [T, B, A] an actor's memory moves only here
    first: Tensor  # [T, B, A] memory starts afresh here, also inside a chunk
    action_mask: Tensor | None = None  # [T, B, A, choices] applied for you to the outputs
    agent_id: Tensor | None = None  # [T, B, A, A] one-hot, with model.agent_id
    previous_action: Tensor | None = None  # [T, B, A, outputs] with model.previous_action
    previous_reward: Tensor | None = None  # [T, B, A] with model.previous_reward
    action: Tensor | None = None  # [T, B, A, outputs] for a critic, with critic.actions


@dataclass(frozen=True)
class CriticInputs:
    groups: dict[str, Inputs]
    first: Tensor  # [T, B] an episode starts here
    state: Tree = None  # [T, B, ...] with critic.input=state
    state_features: Tensor | None = None  # [T, B, state_features]
