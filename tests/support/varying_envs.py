"""Environments whose observations vary in size, and stand-ins for RLlib's two spaces."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, OneOf, Sequence, Tuple

PAIR = Box(-100, 100, (2,), np.float32)


class Repeated(gymnasium.Space):
    def __init__(self, child_space, max_len):
        super().__init__()
        self.child_space, self.max_len = child_space, max_len


class Simplex(gymnasium.Space):
    pass


def sample(space, rng, most=3):
    """A native value whose lists have from 0 to `most` items."""
    count = int(rng.integers(most + 1))
    if isinstance(space, Dict):
        return {key: sample(child, rng, most) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(sample(child, rng, most) for child in space)
    if isinstance(space, Repeated):
        return [sample(space.child_space, rng, most) for _ in range(count)]
    if isinstance(space, Sequence) and not space.stack:
        return tuple(sample(space.feature_space, rng, most) for _ in range(count))
    if isinstance(space, OneOf):
        return (index := int(rng.integers(len(space)))), sample(space[index], rng, most)
    space.seed(int(rng.integers(1 << 30)))
    if isinstance(space, Sequence):
        return space.sample((max(count, 1), None))
    if isinstance(space, Graph):
        if space.edge_space is None:
            nodes = space.sample(num_nodes=most).nodes
            return gymnasium.spaces.GraphInstance(nodes, None, rng.integers(most, size=(count, 2)))
        return space.sample(num_nodes=most, num_edges=count)
    return space.sample()


def everything():
    """Each kind of space that varies, also one inside another."""
    unit = Dict(at=PAIR, holds=Repeated(MultiDiscrete([2, 3], start=[1, 5]), 3))
    return Dict(
        me=PAIR,
        units=Repeated(unit, 3),
        rows=Sequence(Dict(at=PAIR, kind=Discrete(3, start=2)), stack=True),
        words=Sequence(Discrete(500)),
        roads=Graph(PAIR, Discrete(2)),
        either=OneOf([Discrete(3), PAIR]),
    )


class Showing(gymnasium.Env):
    """Shows `show(step)`, or else samples of its space, for four steps."""

    def __init__(self, space, show=None, actions=None):
        self.observation_space, self.action_space = space, actions or Discrete(2)
        self.show = show or (lambda _: sample(space, self.np_random))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(0), {}

    def step(self, action):
        self.t += 1
        return self.show(self.t), self.pay(action), False, self.t == 4, {}

    def pay(self, action):
        return 1.0


class Pair:
    """In RLlib's style. Two agents earn 1 and 2 for five steps, so the return is 7.5."""

    possible_agents = ("a_0", "a_1")
    observation_space, action_space = PAIR, Discrete(3)

    def observe(self):
        return np.array([self.t, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {agent: self.observe() for agent in self.possible_agents}, {}

    def step(self, actions):
        self.t += 1
        seen = {agent: self.observe() for agent in self.possible_agents}
        return seen, {"a_0": 1.0, "a_1": 2.0}, {"__all__": self.t == 5}, {"__all__": False}, {}


class ListOfEntities(Pair):
    observation_space = Repeated(PAIR, max_len=3)

    def observe(self):
        return [np.array([self.t, k], np.float32) for k in range(self.t % 4)]


class ListAsState(ListOfEntities):
    state_space = Sequence(PAIR)

    def state(self):
        return self.observe()


class Shares(Pair):
    action_space = Simplex((3,), np.float32)

    def step(self, actions):
        assert all(x.shape == (3,) and np.isclose(x.sum(), 1) for x in actions.values())
        return super().step(actions)


class NestedShares(Pair):
    action_space = Dict(split=Simplex((2, 4), np.float64), move=Discrete(2))

    def step(self, actions):
        for split in (action["split"] for action in actions.values()):
            assert split.dtype == np.float64 and split.min() >= 0 and np.allclose(split.sum(1), 1)
        return super().step(actions)
