"""Tiny tensor tasks whose numbers, or whose best return, are known in advance."""

from math import inf, nan

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from mappo import EnvSpec, GroupSpec, Outcome, Slots, TimeStep, View


def numbers(*shape):
    return Box(-inf, inf, shape)


def group(name, size, observation_space, action_space, **more):
    agents = tuple(f"{name}_{i}" for i in range(size))
    return {name: GroupSpec(agents, observation_space, action_space, **more)}


class Task:
    """Everyone acts at every step. A subclass gives `spec`, `observe` and `pay`."""

    length, terminates = 1, True

    def __init__(self, num_envs, device, **settings):
        self.num_envs, self.device, self.rng = num_envs, device, torch.Generator(device)
        vars(self).update(settings)

    def reset(self, seed):
        self.rng.manual_seed(seed)
        self.age = torch.zeros(self.num_envs, device=self.device)
        self.episode = torch.zeros_like(self.age)
        return self.view()

    def step(self, actions):
        rewards = self.pay(actions)
        self.age = self.age + 1
        over = self.age >= self.length
        final = None if self.terminates else self.view()
        self.age, self.episode = self.age * ~over, self.episode + over
        outcomes = {}
        for name, reward in rewards.items():
            ends, never = self.each(over, name), self.each(over & False, name)
            flags = (ends, never) if self.terminates else (never, ends)
            outcomes[name] = Outcome(reward.float().expand(ends.shape), *flags, never)
        return TimeStep(self.view(), outcomes, final)

    def view(self):
        first = self.age == 0
        groups = {
            name: Slots.everyone(tree, self.each(first, name), self.mask(name))
            for name, tree in self.observe().items()
        }
        return View(groups, first, self.state())

    def each(self, per_env, name="agent"):
        return per_env[:, None].expand(-1, len(self.spec.groups[name].agents))

    def random(self, *shape):
        return torch.rand(self.num_envs, *shape, generator=self.rng, device=self.device)

    def mask(self, name):
        return None

    def state(self):
        return None


class Constant(Task):
    """Always the same observation and reward."""

    spec = EnvSpec(group("agent", 2, numbers(1), Discrete(2)))
    length, reward = 5, 1.0

    def observe(self):
        return {"agent": self.each(self.age * 0 + 0.3)[..., None]}

    def pay(self, actions):
        return {"agent": torch.tensor(self.reward)}


class Clock(Task):
    """Observation and state are the step count. Pays 1 in the first episode, then `later`."""

    spec = EnvSpec(group("agent", 2, numbers(1), Discrete(2)), numbers(1))
    length, terminates, later = 5, False, 1.0

    def observe(self):
        return {"agent": self.each(self.age)[..., None]}

    def state(self):
        return self.age[:, None]

    def pay(self, actions):
        return {"agent": self.each(torch.where(self.episode == 0, 1.0, self.later))}


class Stamped(Task):
    """Everything holds 1000 x environment + 10 x step + slot. Episodes last 2 + environment."""

    terminates, agents, width = False, 2, 7

    def __init__(self, num_envs, device, **settings):
        super().__init__(num_envs, device, **settings)
        self.spec = EnvSpec(
            group("agent", self.agents, numbers(self.width), Discrete(2)), numbers(1)
        )
        self.length, self.ticks = 2 + torch.arange(num_envs), 0

    def state(self):
        return 1000.0 * torch.arange(self.num_envs)[:, None] + 10 * self.ticks

    def observe(self):
        stamps = self.state() + torch.arange(self.agents)
        return {"agent": stamps[..., None].expand(-1, -1, self.width)}

    def pay(self, actions):
        stamps = self.observe()["agent"][..., 0]
        self.ticks += 1
        return {"agent": stamps}


class Secret(Task):
    """Each of two agents sees a random number, and is paid the other's."""

    spec = EnvSpec(group("agent", 2, numbers(1), Discrete(2)))

    def observe(self):
        self.secret = self.random(2)
        return {"agent": self.secret[..., None]}

    def pay(self, actions):
        return {"agent": self.secret.flip(1)}


class Match(Task):
    """Each agent is paid 1 for naming the one of three cues that it sees. Chance gets 1 / 3."""

    agents = 2

    def __init__(self, num_envs, device, **settings):
        super().__init__(num_envs, device, **settings)
        self.spec = EnvSpec(group("agent", self.agents, Discrete(3), Discrete(3)))

    def observe(self):
        self.cue = (3 * self.random(self.agents)).long()
        return {"agent": self.cue}

    def pay(self, actions):
        return {"agent": actions["agent"] == self.cue}


class Churn:
    """Two unlike groups in which, at random, agents end, come back, wait and have actions masked.

    Episodes last 3 to 6 steps, by environment. An empty slot observes, and is paid, `junk`.
    """

    def __init__(self, num_envs, device, deaths=True, turns=True, masks=True, junk=nan):
        self.num_envs, self.device, self.rng = num_envs, device, torch.Generator(device)
        self.deaths, self.turns, self.masks, self.junk = deaths, turns, masks, junk
        self.length = 3 + torch.arange(num_envs, device=device) % 4
        seen = Dict(place=numbers(4), kind=Discrete(3, start=1))
        hybrid = Tuple([MultiDiscrete([2, 3]), Box(-1, 1, (2,))])
        self.spec = EnvSpec(
            group("scout", 3, numbers(4), Discrete(5), masked=masks)
            | group("tank", 2, seen, hybrid, masked=masks),
            numbers(6),
        )

    def reset(self, seed):
        self.rng.manual_seed(seed)
        self.age = torch.zeros_like(self.length)
        self.alive = self.random(5) >= 0
        return self.view(self.alive, self.alive, self.alive)

    def step(self, actions):
        alive, self.age = self.alive, self.age + 1
        over = (self.age >= self.length)[:, None]
        reward = torch.where(alive, self.random(5), self.junk)
        terminated = alive & (self.random(5) < 0.15 * self.deaths)
        truncated = alive & ~terminated & (over | (self.random(5) < 0.1 * self.deaths))
        joins = ~alive & ~over & (self.random(5) < 0.4)
        moves = self.random(5) >= 0.5 * self.turns
        there = alive & ~terminated | joins
        final = self.view(there, moves, joins)
        self.alive, self.age = there & ~truncated | over, self.age % self.length
        fields = zip(*map(_split, (reward, terminated, truncated, there & ~moves)), strict=True)
        outcomes = {k: Outcome(*f) for k, f in zip(self.spec.groups, fields, strict=True)}
        return TimeStep(self.view(self.alive, moves, joins | over), outcomes, final)

    def view(self, live, moves, first):
        place = torch.where(live[..., None], 5 + 3 * self.random(5, 4), self.junk)
        kind = torch.where(live, 1 + 3 * self.random(5), 1 if self.junk == 0 else -99).long()
        trees = place[:, :3], {"place": place[:, 3:], "kind": kind[:, 3:]}
        mask = self.random(5, 5) < 0.5
        mask[..., 1:3].fill_(True)  # one legal choice in every part
        mask &= (live & moves)[..., None] | (self.junk == 0)
        masks = _split(mask) if self.masks else (None, None)
        fields = zip(trees, *map(_split, (live, live, live & moves, first)), masks, strict=True)
        groups = {k: Slots(*f) for k, f in zip(self.spec.groups, fields, strict=True)}
        return View(groups, self.age == 0, self.random(6))

    def random(self, *shape):
        return torch.rand(self.num_envs, *shape, generator=self.rng, device=self.device)


def _split(x):
    return x.split([3, 2], 1)
