"""Collection: one actor call per group and step, and the critic over many steps at once."""

from dataclasses import replace
from math import ceil, nan
from typing import Any

import torch
from torch import Tensor

from mappo.algorithm.precision import tensor_cores
from mappo.algorithm.rollout import Rollout, StepWriter, allocate
from mappo.models.inputs import CriticInputs, Inputs
from mappo.models.networks import Networks
from mappo.models.players import ActorState, PolicyStep, initial_memory
from mappo.replay import Tapes
from mappo.spec import BatchedEnv, Outcome, TimeStep, View
from mappo.trees import Tree, tree_items, tree_map


class Collector:
    """Owns what lasts between rollouts: the current view and the memories."""

    def __init__(
        self,
        env: BatchedEnv,
        view: View,  # from `env.reset`
        networks: Networks,
        generator: torch.Generator,
        length: int,
        chunk: int,
        block_steps: int = 1 << 16,
        keep_outputs: bool = False,
        tf32: bool | None = None,
        taped: bool = False,
    ) -> None:
        self.env, self.networks, self.generator = env, networks, generator
        self.view = tree_map(torch.clone, view if networks.state else replace(view, state=None))
        self.length, self.tf32 = length, tf32
        self.players = {name: networks.players[name] for name in networks.players}
        self.recalls = {name: p.initial_state(env.num_envs) for name, p in self.players.items()}
        self.critic_memory = initial_memory(networks.critic, env.num_envs, view.first.device)
        self.metrics: dict[str, Tensor] = {}  # the environment's own: [sum, count] per rollout
        self._block = max(1, block_steps // env.num_envs)
        self._valued = 0  # steps of this rollout that the critic has seen
        self.rollout = rollout = self._allocate(chunk, keep_outputs)
        self.tapes = tapes = Tapes([networks], taped)
        self._act = tapes(self._choose)
        self._value, self._bootstrap = tapes(self._value_steps), tapes(self._value_view)
        seen = replace(rollout.inputs, state_features=None)  # made when the critic's turn comes
        self._write_before = StepWriter((seen, rollout.decisions), keep_time_axis=True)
        self._write_after = StepWriter((rollout.outcomes, rollout.done), keep_time_axis=False)

    @torch.no_grad()
    def collect(self) -> Rollout:
        """Fill the rollout. What is carried on goes back into the tensors that it came from."""
        carried = self.view, self.recalls, self.critic_memory
        try:
            self._collect(self.rollout)
            tree_map(Tensor.copy_, carried, (self.view, self.recalls, self.critic_memory))
        finally:
            self.view, self.recalls, self.critic_memory = carried
        return self.rollout

    def _collect(self, rollout: Rollout) -> None:
        self._valued, self.metrics = 0, {}
        self.tapes.review()
        for final_values in rollout.final_values.values():
            final_values.fill_(nan)  # so that a missing bootstrap cannot pass for a value of 0
        for t in range(self.length):
            if t % rollout.chunk == 0:
                for name, stored in rollout.actor_memory.items():
                    _store(stored, t // rollout.chunk, self.recalls[name].memory)
            moves, to_store = self._act(self.view, self.recalls)
            self._write_before(t, to_store)
            step = self.env.step({k: tree_map(torch.clone, m.action) for k, m in moves.items()})
            self._write_after(t, (step.outcomes, step.view.first))
            self.recalls = {
                k: m.state.add_reward(step.outcomes[k].reward) for k, m in moves.items()
            }
            if step.final is not None:
                self._value_final(t, step)
            self._add_metrics(step.metrics)
            self.view = step.view
        for name, outcome in rollout.outcomes.items():  # an empty slot may hold anything, even NaN
            reward, live = outcome.reward, rollout.inputs.groups[name].live
            reward.copy_(torch.where(live, reward, reward.nan_to_num(0, 0, 0)))
        self._value_until(self.length)
        _store(rollout.values, self.length, self._bootstrap(self.view, *self._memories))

    def _choose(
        self, view: View, recalls: dict[str, ActorState]
    ) -> tuple[dict[str, PolicyStep], Tree]:
        moves = self._moves(view, recalls)
        state = tree_map(lambda x: x[None], view.state)
        seen = CriticInputs(self._inputs(view, moves), view.first[None], state)
        return moves, (seen, {name: move.decisions for name, move in moves.items()})

    def _moves(self, view: View, recalls: dict[str, ActorState]) -> dict[str, PolicyStep]:
        with tensor_cores(self.tf32):
            return {
                name: player.step(view.groups[name], recalls[name], self.generator)
                for name, player in self.players.items()
            }

    def _inputs(self, view: View, moves: dict[str, PolicyStep]) -> dict[str, Inputs]:
        groups = {name: move.inputs for name, move in moves.items()}
        if self.networks.sees_actions:
            for name, move in moves.items():
                action = self.players[name].codec.encode(move.action, view.groups[name].acting)
                groups[name] = replace(move.inputs, action=action[None])
        return groups

    def _values(self, inputs: CriticInputs, memory: Tree) -> tuple[dict[str, Tensor], Tree]:
        with tensor_cores(self.tf32):
            values, memory = self.networks.values(inputs, memory)
        moments = self.networks.value_moments
        return {name: moments[name].restore(values[name]) for name in moments}, memory

    def _value_until(self, end: int) -> None:
        """Run the critic over the stored steps before `end`, stopping at each chunk's start."""
        rollout, chunk = self.rollout, self.rollout.chunk
        while (start := self._valued) < end:
            stop = min(end, start + self._block)
            if self.critic_memory is not None:
                stop = min(stop, start - start % chunk + chunk)
                if start % chunk == 0:
                    _store(rollout.critic_memory, start // chunk, self.critic_memory)
            self.critic_memory = self._value(start, stop, self.critic_memory)
            self._valued = stop

    def _value_steps(self, start: int, stop: int, memory: Tree) -> Tree:
        steps = slice(start, stop)
        inputs = tree_map(lambda x: x[steps], self.rollout.inputs)
        if self.networks.state is not None:
            features = self.networks.state(inputs.state, inputs.first, masked=False)
            _store(self.rollout.inputs.state_features, steps, features)
        values, memory = self._values(inputs, memory)
        _store(self.rollout.values, steps, values)
        return memory

    def _value_final(self, t: int, step: TimeStep) -> None:
        if self.critic_memory is not None:
            self._value_until(t + 1)
        assert step.final is not None
        groups = {  # whoever is valued here carries on with the memory from before the reset
            name: replace(slots, first=slots.first & ~step.outcomes[name].truncated)
            for name, slots in step.final.groups.items()
        }
        final = View(groups, torch.zeros_like(step.final.first), step.final.state)
        _store(self.rollout.final_values, t, self._bootstrap(final, *self._memories))

    def _value_view(
        self, view: View, recalls: dict[str, ActorState], memory: Tree
    ) -> dict[str, Tensor]:
        """Value a view that is not part of the rollout. No memory moves on."""
        if self.networks.sees_actions or self._needs_state:
            groups = self._inputs(view, self._moves(view, recalls))
        else:
            groups = {name: p.preprocess(view.groups[name]) for name, p in self.players.items()}
        inputs = self.networks.critic_inputs(view, groups)
        return {name: values[0] for name, values in self._values(inputs, memory)[0].items()}

    @property
    def _memories(self) -> tuple[dict[str, ActorState], Tree]:
        return self.recalls, self.critic_memory

    @property
    def _needs_state(self) -> bool:
        """Whether the inputs hold a previous action or reward, which only a move fills in."""
        recalls = self.recalls.values()
        return any(r.previous_action is not None or r.previous_reward is not None for r in recalls)

    def _add_metrics(self, metrics: dict[str, Tensor]) -> None:
        for name, values in metrics.items():
            sums = torch.stack([values.float().nansum(), (~values.isnan()).sum()])
            self.metrics[name] = self.metrics.get(name, 0) + sums

    @torch.no_grad()
    def _allocate(self, chunk: int, keep_outputs: bool) -> Rollout:
        """The shapes come from a move that is thought through but not played."""
        moves, trained = self._moves(self.view, self.recalls), self.networks.trained
        decisions: dict[str, Any] = {name: moves[name].decisions for name in trained}
        if not keep_outputs:
            decisions = {name: replace(d, outputs=None) for name, d in decisions.items()}
        inputs = self.networks.critic_inputs(self.view, self._inputs(self.view, moves))
        example = tree_map(lambda x: x[0], (inputs, decisions))
        masks = {name: self.view.groups[name].live for name in self.players}
        values = {name: masks[name].float() for name in trained}
        memory = {name: self.recalls[name].memory for name in trained}
        recurrent = any(tree_items((memory, self.critic_memory)))
        chunk = min(chunk, self.length) if recurrent else 1
        return Rollout(
            inputs=allocate(example[0], self.length),
            decisions=allocate(example[1], self.length),
            outcomes=allocate(
                {k: Outcome(m.float(), m, m, m) for k, m in masks.items()}, self.length
            ),
            done=allocate(self.view.first, self.length),
            values=allocate(values, self.length + 1),
            final_values=allocate(values, self.length),
            actor_memory=allocate(memory, ceil(self.length / chunk)),
            critic_memory=allocate(self.critic_memory, ceil(self.length / chunk)),
            chunk=chunk,
        )


def _store(storage: Tree, index: int | slice, value: Tree) -> None:
    tree_map(lambda stored, new: stored[index].copy_(new), storage, value)
