"""Python environments for whole runs. Workers import this, so nothing here imports torch."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Mortal(ParallelEnv):
    """Noisy observations, and agents that die by chance, all drawn from the episode's seed."""

    def __init__(self, agents=("agent_0", "agent_1"), length=5, risk=0.1):
        self.possible_agents, self.length, self.risk = list(agents), length, risk
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return Box(-100, 100, (2,), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.agents = 0, list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        return {a: self.rng.normal(10 * self.risk, 2, 2).astype(np.float32) for a in self.agents}

    def step(self, actions):
        self.t += 1
        seen, over = self.observe(), self.t >= self.length
        dead = {agent: self.rng.random() < self.risk for agent in seen}
        self.agents = [agent for agent in seen if not dead[agent] and not over]
        rewards = {agent: float(actions[agent] + self.rng.random()) for agent in seen}
        return seen, rewards, dead, dict.fromkeys(seen, over), {agent: {} for agent in seen}


class Breaking(Mortal):
    """Has the accident `how` at its seventh step, or in its first reset."""

    def __init__(self, how, early=False):
        super().__init__(length=20, risk=0)
        self.how, self.early = how, early

    def reset(self, seed=None, options=None):
        if self.early:
            accident(self.how)
        return super().reset(seed)

    def step(self, actions):
        if self.t == 6:
            accident(self.how)
        return super().step(actions)


def Faulty(num_envs, device):
    """Our spread task, with the accident that the variable FAULT names as `how:step`.

    It is no key, so that a resumed run can be spared. The variable INFO names a metric to report.
    """
    from dataclasses import replace

    from mappo_envs.spread import Spread

    how, _, when = os.environ.get("FAULT", "none:0").partition(":")

    class Task(Spread):
        taken = 0

        def step(self, actions):
            step = super().step(actions)
            self.taken += 1
            if self.taken == int(when) and how == "nan":
                step.outcomes["agent"].reward[2, 1] = float("nan")
            elif self.taken == int(when):
                accident(how)
            if name := os.environ.get("INFO"):
                step = replace(step, metrics={name: step.view.first * 0.0 + len(name)})
            return step

    return Task(num_envs, device)


def accident(how):
    if how == "raise":
        raise ValueError("an accident")
    if how == "pipe":
        raise BrokenPipeError("an accident")
    if how == "quit":
        sys.exit(0)
    if how == "exit":
        os._exit(3)
    if how == "sleep":
        time.sleep(600)
    if how.startswith("SIG"):
        signal.raise_signal(getattr(signal, how))
    if how.startswith("full"):  # from now on a write fails, as on a full disk, once a file outgrows
        name = "metrics.jsonl" if how == "full log" else "checkpoints/best.safetensors"
        size = Path("run", name).stat().st_size
        size += 20 if how == "full log" else -1000
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
