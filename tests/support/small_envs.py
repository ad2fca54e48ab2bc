"""Small Python environments whose every number is known in advance. Nothing here imports torch."""

import ctypes
import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

NUMBER = Box(-1e6, 1e6, (1,), np.float32)


def number(value):
    return np.array([value], np.float32)


class Counting(ParallelEnv):
    """Observation and state are the step count. Agent i is paid i + 1. Truncated at `length`."""

    def __init__(self, agents=2, length=5):
        self.possible_agents = [f"agent_{i}" for i in range(agents)]
        self.length = length

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(3)

    def state(self):
        return number(self.t)

    def observe(self, agent):
        return number(self.t)

    def info(self, agent):
        return {}

    def reward(self, agent):
        return int(agent.rpartition("_")[2]) + 1

    def reset(self, seed=None, options=None):
        self.t, self.seed = 0, seed
        self.agents = self.present()
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def present(self):
        return list(self.possible_agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), "actions are for exactly the agents present"
        self.t += 1
        staying = self.present()
        everyone = list(dict.fromkeys(self.agents + staying))
        self.agents = staying if self.t < self.length else []
        return (
            {a: self.observe(a) for a in everyone},
            {a: self.reward(a) for a in everyone},
            {a: a not in staying for a in everyone},
            dict.fromkeys(everyone, self.t >= self.length),
            {a: self.info(a) for a in everyone},
        )


class Dying(Counting):
    """Agent i ends at step 2 + 2i and leaves every dict."""

    def __init__(self, agents=3):
        super().__init__(agents, length=100)

    def present(self):
        return [a for i, a in enumerate(self.possible_agents) if self.t < 2 + 2 * i]


class Scheduled(Counting):
    """`schedule[t]` holds the numbers of the agents that are there after step t."""

    def __init__(self, schedule, listed=True):
        super().__init__(1 + max(max(row) for row in schedule), len(schedule) - 1)
        self.schedule = schedule
        if not listed:
            del self.possible_agents

    def present(self):
        return [f"agent_{i}" for i in self.schedule[self.t]]


class Breaking(Counting):
    """Breaks at step 7, in the way that `how` names."""

    def __init__(self, how):
        super().__init__(length=20)
        self.how = how

    def observe(self, agent):
        if self.t == 7 and agent == "agent_1":
            wrong = {"nan": number(np.nan), "shape": np.zeros(3, np.float32), "absent": None}
            return wrong.get(self.how, number(7))
        return number(self.t)

    def state(self):
        return number(np.nan if (self.t, self.how) == (7, "state") else self.t)

    def reward(self, agent):
        wrong = {"reward": np.inf, "rewards": [1, 2]}
        return wrong.get(self.how, 0) if (self.t, agent) == (7, "agent_1") else 0

    def info(self, agent):
        if self.how == "mask":
            return {"action_mask": np.full(3, (self.t, agent) != (7, "agent_1"))}
        return {"action_mask": [1, 0, 0]} if (self.t, self.how) == (7, "late mask") else {}

    def step(self, actions):
        if self.t == 6 and self.how == "raise":
            raise KeyError("the seventh step")
        if self.t == 6 and self.how == "exit":
            os._exit(3)
        if self.t == 6 and self.how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.t == 6 and self.how == "sleep":
            time.sleep(600)
        if self.t == 6 and self.how == "hold the GIL":
            print("hanging", flush=True)
            ctypes.PyDLL(None).sleep(600)
        return super().step(actions)


class Duel(AECEnv):
    """a and b alternate. PolicyStep t pays the mover t and the other -10t. Ends after `moves`."""

    def __init__(self, moves=3, truncate=False):
        self.possible_agents = ["a", "b"]
        self.moves, self.truncate = moves, truncate

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return number(self.t)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, ["a", "b"], "a"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict(self.rewards)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict(self.terminations)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.t += 1
        self.agent_selection = "b" if mover == "a" else "a"
        self.rewards = {mover: self.t, self.agent_selection: -10 * self.t}
        if self.t == self.moves:
            flags = self.truncations if self.truncate else self.terminations
            flags.update(a=True, b=True)
        self._cumulative_rewards[mover] = 0
        self._accumulate_rewards()
        self._deads_step_first()


class Reach(gymnasium.Env):
    """RLlib style, told only by its `Dict`s keyed by agent. Each agent walks to its target."""

    def __init__(self, config=None):
        self.length = config.get("length", 50)
        self.ids = ("0", "65537")
        place = Box(-100, 100, (2,), np.float32)
        self.observation_space = Dict({a: Dict(current_pos=place, target=place) for a in self.ids})
        self.action_space = Dict({a: Box(-2, 2, (2,), np.float32) for a in self.ids})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.position, self.target = self.np_random.uniform(-30, 30, (2, 2, 2)).astype(np.float32)
        return self.observe(), {}

    def observe(self):
        return {
            agent: {"target": self.target[i], "current_pos": self.position[i]}
            for i, agent in enumerate(self.ids)
        }

    def step(self, actions):
        self.t += 1
        self.position = np.clip(self.position + [actions[a] for a in self.ids], -100, 100)
        distance = np.linalg.norm(self.position - self.target, axis=1)
        rewards = dict(zip(self.ids, -distance, strict=True))
        return self.observe(), rewards, {"__all__": False}, {"__all__": self.t >= self.length}, {}


class MultiAgentEnv(gymnasium.Env):
    """The attributes that RLlib's class of this name gives its subclasses."""

    observation_spaces = action_spaces = observation_space = action_space = None

    def __init__(self):
        self.agents, self.possible_agents, self._agent_ids = [], [], set()


class TwoStep(MultiAgentEnv):
    """Integer ids known only from `_agent_ids`, a required config, and `state` as plain data."""

    def __init__(self, env_config):
        super().__init__()
        self.observation_space, self.action_space = Discrete(6), Discrete(2)
        self._agent_ids, self.state = {1, 0}, None

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return {0: 0, 1: 3}, {}

    def step(self, actions):
        pay = [0, 7, [[0, 1], [1, 8]][actions[0]][actions[1]]][self.state]
        over = self.state > 0
        self.state = self.state or 1 + actions[0]
        seen = {0: self.state, 1: self.state + 3}
        return seen, {0: pay / 2, 1: pay / 2}, {"__all__": over}, {"__all__": False}, {}


class RockPaperScissors(MultiAgentEnv):
    """Needs a config despite its default, and returns no truncations at all."""

    def __init__(self, config=None):
        super().__init__()
        self.rounds = config.get("rounds", 10)
        self.agents = self.possible_agents = ["player1", "player2"]
        self.observation_spaces = self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"player1": 0, "player2": 0}, {}

    def step(self, actions):
        self.t += 1
        one, two = actions["player1"], actions["player2"]
        win = [0, 1, -1][(one - two) % 3]
        seen, rewards = {"player1": two, "player2": one}, {"player1": win, "player2": -win}
        return seen, rewards, {"__all__": self.t >= self.rounds}, {}, {"__common__": {"win": win}}


class Nim(MultiAgentEnv):
    """Turns, as in RLlib's TicTacToe: only the next player is observed, and both are paid."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["player1", "player2"]
        self.observation_spaces = dict.fromkeys(self.agents, NUMBER)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stones, self.mover = 7, self.agents[self.np_random.integers(2)]
        return {self.mover: number(self.stones)}, {}

    def step(self, actions):
        assert list(actions) == [self.mover]
        mover, self.mover = self.mover, self.agents[self.mover == "player1"]
        self.stones -= 1 + actions[mover]
        over = self.stones <= 0
        rewards = {mover: 5.0, self.mover: -5.0} if over else {self.mover: 0.25}
        return {self.mover: number(self.stones)}, rewards, {"__all__": over}, {}, {}


class GuessTheNumber(MultiAgentEnv):
    """Agent 0 picks once, and agent 1 guesses. At the limit, agent 0 gets no final observation."""

    def __init__(self, config):
        super().__init__()
        self._agent_ids, self.limit = {0, 1}, config.get("max_steps", 4)
        self.observation_space, self.action_space = Discrete(4), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t, self.secret = 0, None
        return {0: 3}, {}

    def step(self, actions):
        self.t += 1
        if self.secret is None:
            self.secret = actions[0]
            return {1: 0}, {}, {"__all__": False}, {"__all__": False}, {}
        found = actions[1] == self.secret
        rewards = {0: -100, 1: 100} if found else {0: 1, 1: -1}
        limit = not found and self.t >= self.limit
        return {1: 1}, rewards, {"__all__": found}, {"__all__": limit}, {}


class Several(MultiAgentEnv):
    """Copies of a Gymnasium environment, with the flags of RLlib's `make_multi_agent`."""

    def __init__(self, config=None):
        super().__init__()
        name, limit = config.get("id", "CartPole-v1"), config.get("limit")
        self.envs = [gymnasium.make(name, max_episode_steps=limit) for _ in range(2)]
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = {i: env.observation_space for i, env in enumerate(self.envs)}
        self.action_spaces = {i: env.action_space for i, env in enumerate(self.envs)}

    def reset(self, *, seed=None, options=None):
        self.terminated, self.truncated = set(), set()
        return {i: env.reset(seed=seed)[0] for i, env in enumerate(self.envs)}, {}

    def step(self, actions):
        seen, rewards, terminated, truncated, infos = {}, {}, {}, {}, {}
        for i, action in actions.items():
            assert i not in self.terminated | self.truncated
            seen[i], rewards[i], terminated[i], truncated[i], infos[i] = self.envs[i].step(action)
            self.terminated |= {i} if terminated[i] else set()
            self.truncated |= {i} if truncated[i] else set()
        terminated["__all__"] = len(self.terminated | self.truncated) == 2
        truncated["__all__"] = len(self.truncated) == 2
        return seen, rewards, terminated, truncated, infos


class Lists(gymnasium.Env):
    """As pogema: one agent's spaces, and lists. Agent 0 finishes at step 1 and stays flagged."""

    observation_space, action_space = NUMBER, Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return [number(0), number(0)], [{}, {}]

    def step(self, actions):
        assert len(actions) == 2 and all(map(self.action_space.contains, actions))
        self.t += 1
        seen = [number(self.t), number(self.t)]
        return seen, [float(self.t == 1), 0.5], [True, False], [self.t == 3] * 2, [{}, {}]


class Echo(gymnasium.Env):
    """One agent with any spaces, who observes its own last action."""

    def __init__(self, space=None):
        self.observation_space = self.action_space = space or Tuple([Discrete(2), Discrete(3)])

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}
