"""`env.reward=team`: each agent learns from its team's mean reward, also after its own death."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mappo.groups import match_globs
from mappo.models.replayable import replayable
from mappo.spec import BatchedEnv, EnvSpec, Outcome, TimeStep, View
from mappo.trees import Tree


@replayable
class Teams:
    def __init__(
        self, spec: EnvSpec, globs: Mapping[str, list[str]] | None, device: torch.device
    ) -> None:
        agents = [agent for group in spec.groups.values() for agent in group.agents]
        globs = globs or {"everyone": ["*"]}
        team = match_globs(agents, globs, "env.teams")
        self._sizes = {name: len(group.agents) for name, group in spec.groups.items()}
        members = [[team[agent] == name for name in globs] for agent in agents]
        self._members = torch.tensor(members, dtype=torch.float32, device=device)  # [slots, teams]

    def share_rewards(self, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        rewards = torch.cat([outcomes[name].reward for name in self._sizes], -1)
        means = rewards @ self._members / self._members.sum(0)
        shared = (means @ self._members.T).split(list(self._sizes.values()), -1)
        return {k: replace(outcomes[k], reward=r) for k, r in zip(self._sizes, shared, strict=True)}


@replayable
class DeathMasking:
    """Keeps a dead agent `live`, though not `acting`, until the episode ends or it comes back."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env, self.spec, self.num_envs = env, env.spec, env.num_envs
        self.dead: dict[str, Tensor] = {}  # [B, A]

    def reset(self, seed: int) -> View:
        view = self.env.reset(seed)
        self.dead = {name: torch.zeros_like(slots.live) for name, slots in view.groups.items()}
        return view

    def step(self, actions: dict[str, Tree]) -> TimeStep:
        step = self.env.step(actions)
        done = step.view.first[:, None]
        cut = [(o.truncated & ~o.terminated).any(1) for o in step.outcomes.values()]
        timed_out = done & torch.stack(cut).any(0)[:, None]
        outcomes, still_open = {}, {}
        for name, outcome in step.outcomes.items():
            gone = self.dead[name] | outcome.terminated | outcome.truncated
            back = step.view.groups[name].first & ~done
            cut_short = timed_out | (back & outcome.truncated & ~outcome.terminated)
            terminated = gone & (done | back) & ~cut_short
            waits = outcome.waits & ~self.dead[name]
            outcomes[name] = Outcome(outcome.reward, terminated, gone & cut_short, waits)
            still_open[name] = gone & ~terminated
            self.dead[name].copy_(gone & ~done & ~back)
        final = step.final and _also_live(step.final, still_open)
        return replace(step, view=_also_live(step.view, self.dead), outcomes=outcomes, final=final)


def _also_live(view: View, dead: dict[str, Tensor]) -> View:
    groups = {k: replace(slots, live=slots.live | dead[k]) for k, slots in view.groups.items()}
    return replace(view, groups=groups)
