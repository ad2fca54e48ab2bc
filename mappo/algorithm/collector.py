"""Collection: one actor call per group and step, and the critic over many steps at once."""

from dataclasses import replace
from math import ceil, nan
from typing import Any

import torch
from torch import Tensor

from mappo.algorithm.execution import AS_WRITTEN, Replay
from mappo.algorithm.precision import tensor_cores
from mappo.algorithm.rollout import Rollout, allocate, store
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.networks import Networks
from mappo.models.players import ActorState, PolicyStep, initial_memory
from mappo.spec import BatchedEnv, Outcome, TimeStep, View
from mappo.trees import Tree, tree_items, tree_map

States = dict[str, ActorState]


class Collector:
    """Owns what lasts between rollouts: the current view, and the actors' and critic's memory."""

    def __init__(
        self,
        env: BatchedEnv,
        view: View,  # from `env.reset`
        networks: Networks,
        generator: torch.Generator,
        *,
        length: int,
        chunk: int,
        block_steps: int = 1 << 16,
        keep_outputs: bool = False,
        tf32: bool | None = None,
    ) -> None:
        self.env, self.networks, self.generator = env, networks, generator
        self.length, self.tf32 = length, tf32
        self.replay: Replay = AS_WRITTEN
        self.view = tree_map(torch.clone, view if networks.state else replace(view, state=None))
        self.states = {k: networks.players[k].initial_state(env.num_envs) for k in networks.players}
        self.critic_memory = initial_memory(networks.critic, env.num_envs, view.first.device)
        self.metrics: dict[str, Tensor] = {}  # the environment's own: [sum, count] per rollout
        self._block = max(1, block_steps // env.num_envs)  # steps that the critic takes at once
        self.rollout = self._allocate(chunk, keep_outputs)

    @torch.no_grad()
    def collect(self) -> Rollout:
        """Step every environment `length` times, and value all that was seen."""
        rollout, view, states = self.rollout, self.view, self.states
        seen = replace(rollout.inputs, state_features=None)  # those are made for the critic, later
        self._begin()

        for t in range(self.length):
            if t % rollout.chunk == 0:
                memories = {name: state.memory for name, state in states.items()}
                store(rollout.actor_memory, t // rollout.chunk, memories)
            chosen = self._act(view, states)
            store(seen, t, CriticInputs(self._inputs(view, chosen), view.first, view.state))
            store(rollout.decisions, t, {name: x.decisions for name, x in chosen.items()})

            step = self.env.step({name: x.action for name, x in chosen.items()})
            store((rollout.outcomes, rollout.done), t, (step.outcomes, step.view.first))
            self._add_metrics(step.metrics)
            view = step.view
            states = {k: x.state.add_reward(step.outcomes[k].reward) for k, x in chosen.items()}
            if step.final is not None:
                store(rollout.final_values, t, self._value_final(t, step, states))

        self._value_until(self.length)
        store(rollout.values, self.length, self._value_view(view, states))
        carried = self.view, self.states, self.critic_memory  # a CUDA graph needs them in place
        tree_map(Tensor.copy_, carried, (view, states, self._memory))
        return rollout

    def _begin(self) -> None:
        networks = self.networks
        networks.notice_own_code()
        players = {name: networks.players[name] for name in networks.players}
        self._step = {name: self.replay(player.step, player) for name, player in players.items()}
        self._critic = self.replay(networks.values, networks.critic)
        # How many steps of this rollout the critic has seen, and its memory after them.
        self._valued, self._memory = 0, self.critic_memory
        self.metrics = {}
        for final_values in self.rollout.final_values.values():
            final_values.fill_(nan)  # so that a missing bootstrap cannot pass for a value of 0

    def _act(self, view: View, states: States) -> dict[str, PolicyStep]:
        with tensor_cores(self.tf32):
            return {
                name: step(view.groups[name], states[name], self.generator)
                for name, step in self._step.items()
            }

    def _inputs(self, view: View, chosen: dict[str, PolicyStep]) -> dict[str, Inputs]:
        """What each actor saw, with its action if the critic is to see that."""
        groups = {name: x.inputs for name, x in chosen.items()}
        if self.networks.sees_actions:
            for name, x in chosen.items():
                action = self.networks.players[name].codec.encode(
                    x.action, view.groups[name].acting
                )
                groups[name] = replace(x.inputs, action=action[None])
        return groups

    def _values(self, inputs: CriticInputs) -> tuple[dict[str, Tensor], Tree]:
        """Values in the units of the return, and the critic's memory after these steps."""
        with tensor_cores(self.tf32):
            values, memory = self._critic(inputs, self._memory)
        moments = self.networks.value_moments
        return {name: moments[name].restore(values[name]) for name in moments}, memory

    def _value_until(self, end: int) -> None:
        """Value the stored steps before `end`. A memory is stored at each chunk's start."""
        rollout, chunk = self.rollout, self.rollout.chunk
        while (start := self._valued) < end:
            stop = min(end, start + self._block)
            if self._memory is not None:
                stop = min(stop, start - start % chunk + chunk)
                if start % chunk == 0:
                    store(rollout.critic_memory, start // chunk, self._memory)
            steps = slice(start, stop)
            inputs = tree_map(lambda x, steps=steps: x[steps], rollout.inputs)
            if self.networks.state is not None:
                features = self.networks.state(inputs.state, inputs.first, masked=False)
                store(rollout.inputs.state_features, steps, features)
            values, self._memory = self._values(inputs)
            store(rollout.values, steps, values)
            self._valued = stop

    def _value_final(self, t: int, step: TimeStep, states: States) -> dict[str, Tensor]:
        """Value the view from before a reset, to bootstrap the agents that were truncated."""
        if self._memory is not None:
            self._value_until(t + 1)
        assert step.final is not None
        groups = {  # a truncated agent is valued with the memory that it had, not a cleared one
            name: replace(slots, first=slots.first & ~step.outcomes[name].truncated)
            for name, slots in step.final.groups.items()
        }
        final = View(groups, torch.zeros_like(step.final.first), step.final.state)
        return self._value_view(final, states)

    def _value_view(self, view: View, states: States) -> dict[str, Tensor]:
        """Value a view that is not part of the rollout. No memory moves on."""
        previous = [(x.previous_action, x.previous_reward) for x in states.values()]
        if self.networks.sees_actions or any(
            tree_items(tuple(previous))
        ):  # only acting gives these
            groups = self._inputs(view, self._act(view, states))
        else:
            groups = {k: self.networks.players[k].preprocess(view.groups[k]) for k in states}
        values, _ = self._values(self.networks.critic_inputs(view, groups))
        return {name: x[0] for name, x in values.items()}

    def _add_metrics(self, metrics: dict[str, Tensor]) -> None:
        for name, values in metrics.items():
            sums = torch.stack([values.float().nansum(), (~values.isnan()).sum()])
            self.metrics[name] = self.metrics.get(name, 0) + sums

    @torch.no_grad()
    def _allocate(self, chunk: int, keep_outputs: bool) -> Rollout:
        """Run the actors once, without stepping the environment, to find the shapes."""
        networks, view, length = self.networks, self.view, self.length
        self._step = {name: networks.players[name].step for name in networks.players}
        chosen = self._act(view, self.states)
        decisions: dict[str, Any] = {name: chosen[name].decisions for name in networks.trained}
        if not keep_outputs:
            decisions = {name: replace(x, outputs=None) for name, x in decisions.items()}
        inputs = networks.critic_inputs(view, self._inputs(view, chosen))
        inputs, decisions = tree_map(lambda x: x[0], (inputs, decisions))
        masks = {name: view.groups[name].live for name in chosen}
        values = {name: masks[name].float() for name in networks.trained}
        memory = {name: self.states[name].memory for name in networks.trained}
        chunk = min(chunk, length) if any(tree_items((memory, self.critic_memory))) else 1
        return Rollout(
            inputs=allocate(inputs, length),
            decisions=allocate(decisions, length),
            outcomes=allocate({k: Outcome(m.float(), m, m, m) for k, m in masks.items()}, length),
            done=allocate(view.first, length),
            values=allocate(values, length + 1),
            final_values=allocate(values, length),
            actor_memory=allocate(memory, ceil(length / chunk)),
            critic_memory=allocate(self.critic_memory, ceil(length / chunk)),
            chunk=chunk,
        )
