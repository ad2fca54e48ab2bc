"""Small environments with the habits of home-made ones. Episodes last four steps."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from pettingzoo import ParallelEnv

from tests.support.small_envs import NUMBER, MultiAgentEnv, number
from tests.support.trainers import FROZEN, small_trainer

LENGTH = 4


def logged(env, **keys):
    """The metrics of one rollout, with these `env.*` keys."""
    settings = {f"env.{name}": value for name, value in keys.items()}
    with small_trainer(env, FROZEN, {"rollout.envs": 2, "rollout.length": 16}, settings) as trainer:
        return trainer.loop.step()


def returned(env, **keys):
    """The logged return of an environment with one group."""
    (value,) = (x for name, x in logged(env, **keys).items() if name.startswith("return/"))
    return round(value, 5)


class Quiz(ParallelEnv):
    """Each agent has an answer, which changes every step and earns 1. `legal` marks it."""

    possible_agents = ("p_0", "p_1")
    seen, does = NUMBER, Discrete(3)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.does

    def answer(self, agent):
        return (self.t + self.possible_agents.index(agent)) % 3

    def legal(self, agent):
        return np.arange(3) == self.answer(agent)

    def observe(self, agent):
        return number(self.t)

    def infos(self):
        return {}

    def pay(self, agent, action):
        return float(action == self.answer(agent))

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.each(self.observe), self.infos()

    def step(self, actions):
        rewards = self.each(lambda agent: self.pay(agent, actions[agent]))
        self.t += 1
        return self.each(self.observe), rewards, {}, {"__all__": self.t == LENGTH}, self.infos()

    def each(self, value):
        return {agent: value(agent) for agent in self.possible_agents}


class Wages(MultiAgentEnv):
    """RLlib's style. The two earn 1 and 3 a step, so the return is 8."""

    ids = ("w_0", "w_1")

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = list(self.ids)
        self.observation_space, self.action_space = NUMBER, Discrete(2)

    def observe(self):
        return dict.fromkeys(self.ids, number(self.t))

    def pay(self, actions):
        return dict(zip(self.ids, (1.0, 3.0), strict=True))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, actions):
        self.t += 1
        return self.observe(), self.pay(actions), {"__all__": self.t == LENGTH}, {}, {}


class Shifts(Wages):
    """Each is there between its two `hours`, and earns its wage for each action."""

    def __init__(self, hours, end=9):
        super().__init__()
        self.hours, self.end = dict(zip(self.ids, hours, strict=True)), end

    def observe(self):
        return {a: number(self.t) for a, (come, go) in self.hours.items() if come <= self.t <= go}

    def step(self, actions):
        self.t += 1
        rewards = {agent: wage for agent, wage in self.pay(actions).items() if agent in actions}
        ended = {agent: self.t == go for agent, (_, go) in self.hours.items()}
        return self.observe(), rewards, ended | {"__all__": self.t == self.end}, {}, {}


class Crew(gymnasium.Env):
    """Gymnasium's style, with any spaces. It checks that each action lies in its space."""

    def __init__(self, seen=None, does=None, reward=(1.0, 3.0), flags=bool):
        self.observation_space = seen or Tuple([NUMBER] * 2)
        self.action_space = does or Tuple([Discrete(2)] * 2)
        self.reward, self.flags = reward, flags

    def observe(self):
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        return self.observe(), self.reward, self.flags(self.t == LENGTH), False, {}


def box(*shape):
    return Box(-1, 1, shape)
