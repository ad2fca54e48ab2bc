"""A trained policy that stands alone: it needs no trainer and no environment."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mappo.acting.agents import takes_any_capacity
from mappo.acting.batches import as_slots, check_batch
from mappo.acting.memory import JointState, required_rewards
from mappo.acting.roster import Roster
from mappo.acting.transformed import PaddedMapping, TransformedPlay
from mappo.config.keys import Config
from mappo.errors import UsageError, listing
from mappo.groups import difference, is_padded, stem
from mappo.layouts import OUTPUTS
from mappo.models.action_distribution import ActionDistribution
from mappo.models.copies import copied
from mappo.models.fused.small_conv import SmallConv2d
from mappo.models.memory import Memory
from mappo.models.networks import Maker, OwnModels
from mappo.models.placement import move_action, move_input, move_policy
from mappo.models.players import ActorState, GroupPolicy
from mappo.models.resizing import resized, resized_group
from mappo.models.slot_mapping import SlotMapping
from mappo.padding import with_capacity
from mappo.run import policy_file
from mappo.run.atomic import write_atomically, writing
from mappo.run.files import pack
from mappo.run.policy_file import MODES, Mode, SavedPolicy
from mappo.spec import AgentID, GroupSpec, Slots
from mappo.trees import Tree, tree_map


@dataclass(frozen=True)
class PolicyOrigin:
    """Where a policy came from, so that `evaluate` plays it by the same rules. No file holds it."""

    run: Path | None = None  # that it was loaded from
    config: Config | None = None  # of the trainer that gave it
    opponents: Mapping[str, SavedPolicy] = field(default_factory=dict)  # of that trainer, by key


class Policy:
    """Each trained group's actor, with its spaces and normalisers. It keeps each agent's memory.

    Get one from `Policy.load`, `Trainer.train` or `Trainer.policy`. The last two are on the run's
    device.

    On Apple's `mps`, which has no float64, such observations are read as float32. Actions of an
    integer or float64 `Box` are scaled on the CPU, and `act_batch` leaves the float64 ones there.
    That path is tested on a CPU stand-in, and has not been run on Apple hardware.
    """

    groups: dict[str, GroupSpec]
    """Each group's agents and spaces."""
    modules: dict[str, GroupPolicy]
    """Each group's torch module. Called on another model's `Inputs`, it standardises them anew.

    Its `actor` is the bare network, which takes the features as they come.
    """
    device: torch.device
    """The device on which it computes."""

    def __init__(
        self,
        policies: Mapping[str, GroupPolicy],
        code: Mapping[str, str],
        mode: Mode = "greedy",
        provenance: PolicyOrigin | None = None,
    ) -> None:
        """Use `Policy.load` or `Trainer.policy`."""
        self.mode, self.provenance = mode, provenance or PolicyOrigin()
        self.modules = {name: policy.eval() for name, policy in policies.items()}
        for policy in policies.values():
            policy.autocast, policy.stands_alone = False, True
            for layer in policy.modules():  # so that a callback's teacher is not trained with it
                vars(layer)["belongs_to_policy"] = True
                if isinstance(layer, Memory | SmallConv2d):  # so that it plays as its file does
                    layer.fused = False
        self.groups = {name: policy.group for name, policy in policies.items()}
        self.device = next(iter(policies.values())).codec.starts.device
        self._code = dict(code)
        self._roster = Roster(self.groups, self.device)
        has_transforms = any(group.transforms for group in self.groups.values())
        self._transformed = TransformedPlay(self.modules, self._roster) if has_transforms else None
        self._generator = torch.Generator(self.device)
        self._generator.seed()
        self._states: dict[AgentID, JointState] = {}  # of `act`
        self._batch_states: dict[str, ActorState] = {}  # of `act_batch`

    @property
    def mode(self) -> Mode:
        """`"sampled"` or `"greedy"`: how it plays unless told otherwise. You may set it.

        Under `eval.sample=auto`, a policy samples until its run ends, also by `trainer.stop()`, and
        `trainer.mode_reason` then says what was chosen. It stays sampled in a zero-sum game, with a
        league or a magnet, and where the agents' returns show them to be rivals.

        Otherwise the final weights play up to about 256 episodes each way, in the training
        environments. That needs a run of about 400 episodes, and 25 in each environment. A tensor
        task that is saved with the run gets a new batch instead, and needs only the 400. A shorter
        run of a Python environment opens one more copy, and takes greedy if at least three greedy
        episodes clearly beat the training return. That is left out with several ranks, under 4
        environments, `env.per_process` or `env.restarts`.

        Earlier checkpoints, and the best one, keep the mode in which they earned their score. A
        resumed run chooses again at its new end. Files of formats 1 to 3 are greedy.
        """
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        if mode not in MODES:
            raise UsageError(f"A policy's mode is 'sampled' or 'greedy', not {mode!r}.")
        self._mode = mode

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device = "cpu",
        encoder: Maker | None = None,
        actor: Maker | None = None,
        trust: bool = False,
        prepare: Callable[[dict[str, GroupPolicy]], object] | None = None,
    ) -> "Policy":
        """Open a run folder, a policy file or a checkpoint.

        A run of your own imports the encoder or actor that it names. For any other file, pass that
        class, or allow the import with `trust=True`. A file whose spaces have over 2^27 entries
        together is refused.

        A policy whose layers or hooks were changed after it was built needs `prepare`. It is called
        with the new `modules` before the weights are loaded, and makes the same changes.
        """
        saved = policy_file.read(path)
        policies, code, mode = policy_file.build(saved, OwnModels(encoder, actor), trust, prepare)
        moved = {name: move_policy(policy, device) for name, policy in policies.items()}
        return cls(moved, code, mode, PolicyOrigin(run=saved.run and saved.run.absolute()))

    def to(self, device: str | torch.device) -> "Policy":
        """A copy on that device, with no memory yet."""
        modules = {name: move_policy(copied(x), device) for name, x in self.modules.items()}
        return Policy(modules, self._code, self.mode, self.provenance)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file: at `path` if that ends in `.safetensors`, or else in that folder."""
        file = Path(path).expanduser()
        file = file if file.suffix == ".safetensors" else file / policy_file.POLICY
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        document = {"policy": policy_file.describe(self.modules, self._code, self.mode)}
        write_atomically(file, pack(document, policy_file.weights(self.modules)))
        return file

    def seed(self, seed: int) -> None:
        """Make sampled actions repeatable."""
        self._generator.manual_seed(seed)

    def reset(self, agents: Iterable[AgentID] | None = None) -> None:
        """Clear the memory, the frames and the repeated action of these agents, or of all.

        Call it when an episode starts, and for an agent that comes back to life.
        """
        pasts = self._transformed.pasts if self._transformed else {}
        if agents is None:
            self._states, self._batch_states = {}, {}
            pasts.clear()
            return
        for agent in [agents] if isinstance(agents, str | int) else agents:
            self._states.pop(agent, None)
            pasts.pop(agent, None)

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        deterministic: bool | None = None,
        *,
        rewards: Mapping[Any, float] | None = None,
    ) -> dict[Any, Any]:
        """`{agent: action}` for the agents given, in the environment's own types.

        It plays in its `mode`, unless `deterministic` asks for the likeliest actions (true) or for
        samples (false). `infos` is read for action masks: `{agent: info}`, or a lone agent's own
        info. `rewards` holds each agent's reward since it was last given, and is needed only by a
        policy that was trained with `model.previous_reward`. It counts as 0 at the first action.

        An agent that was not there in training joins the group whose agents have its name apart
        from a number, and borrows an id if they have ids. Under `env.pad` it is refused.

        On a CPU, after 50 calls for the same agents, the step's kernel calls are replayed without
        their Python. The actions stay the same, and a changed weight, layer or hook takes effect at
        once. An actor of your own, or one with hooks, always runs as it is written.
        """
        self._check_by_agent(observations)
        generator = self._draws(deterministic)
        if (transformed := self._transformed) is None:
            return self._decide(observations, infos, rewards, generator)
        call = transformed.read(observations, infos, rewards)
        chosen = self._decide(call.observations, call.infos, call.rewards, generator, call.waiting)
        return dict.fromkeys(observations) | transformed.actions(call, chosen)

    def distribution(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        rewards: Mapping[Any, float] | None = None,
    ) -> dict[Any, ActionDistribution]:
        """What `act` would sample each agent's action from, in NumPy. It moves nobody's memory.

        Where parts of an action depend on earlier ones, those have their likeliest values. A torch
        distribution of your own gives its greedy value and its standard deviation, which is NaN
        where torch knows none. Under `env.repeat`, it is as if every agent decided now.
        """
        self._check_by_agent(observations)
        if transformed := self._transformed:
            call = transformed.read(observations, infos, rewards, all_decide=True)
            observations, infos, rewards = call.observations, call.infos, call.rewards
        found: dict[Any, ActionDistribution] = {}
        for members in self._roster.by_group(observations, self.modules):
            each = members.distributions(observations, infos, rewards, self._states)
            found.update(zip(members.agents, each, strict=True))
        if transformed:
            found = {agent: transformed.own_distribution(agent, x) for agent, x in found.items()}
        return {agent: found[agent] for agent in observations}

    @torch.no_grad()
    def act_batch(
        self,
        observations: Mapping[str, Tree | Slots],
        deterministic: bool | None = None,
        *,
        rewards: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tree]:
        """`{group: actions [B, A, ...]}` for each group's observation tree `[B, A, ...]`.

        Give `Slots` instead of a tree, such as a tensor task's `view.groups`, to mask actions or
        to say who acts and whose memory starts afresh. `rewards` are the last step's, `[B, A]`.
        Inputs may be on any device, and a group's actions are on that of its observations.

        Its memory is separate from that of `act`. It works in the spaces of `groups`, and does not
        pad, resize, stack or repeat.
        """
        actions = {}
        for name, given in observations.items():
            if name not in self.groups:
                raise UsageError(f"The policy has no group {name!r}, only {listing(self.groups)}.")
            state = self._batch_states.get(name)
            slots, origin = as_slots(name, self.groups[name], given, self.device, state is None)
            if state is None:
                state = self.modules[name].initial_state(len(slots.first))
            else:
                check_batch(state, slots)
                if state.previous_reward is not None:
                    reward = move_input(required_rewards(rewards)[name], self.device, torch.float32)
                    state = state.add_reward(reward)
            choice = self.modules[name].step(slots, state, self._draws(deterministic))
            actions[name] = tree_map(partial(move_action, device=origin), choice.action)
            self._batch_states[name] = choice.state
        return actions

    def actor_for(self, group: GroupSpec) -> SlotMapping:
        """The actor that can play for a group of some environment."""
        module = self.group_for(group)[1]
        if is_padded(group) or is_padded(module.group):
            return PaddedMapping(module, group)
        return SlotMapping(module, group.agents)

    def group_for(self, group: GroupSpec) -> tuple[str, GroupPolicy]:
        """Which of its groups plays for one of some environment, with the module that does."""
        fitting = {k: x for k in self.groups if (x := self._fitted(k, group)) is not None}
        by_name = {self._roster.group_names.get(str(agent), "") for agent in group.agents} & set(
            fitting
        )
        alike = {k for k in fitting if stem(self.groups[k].agents[0]) == stem(group.agents[0])}
        names = list(by_name or alike or fitting)
        if len(names) == 1:
            return names[0], fitting[names[0]]
        if names:
            raise UsageError(
                f"The policy's groups {listing(sorted(names))} could all play for "
                f"{listing(group.agents)}. Set `groups` as in the run that trained it."
            )
        closest = self._roster.group_names.get(str(group.agents[0]), next(iter(self.groups)))
        raise UsageError(
            f"The policy cannot play for {listing(group.agents)}: from training to here, "
            f"{self._misfit(closest, group)}. Use an environment with the same spaces, "
            f"or name another player, as in fixed.{group.agents[0]}=random."
        )

    def _decide(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None,
        rewards: Mapping[Any, float] | None,
        generator: torch.Generator | None,
        waiting: Collection[AgentID] = (),
    ) -> dict[Any, Any]:
        actions, states = dict.fromkeys(observations), {}
        for members in self._roster.by_group(observations, self.modules):
            chosen, state = members.act(
                observations, infos, rewards, self._states, generator, waiting=waiting
            )
            actions.update(zip(members.agents, chosen, strict=True))
            states.update(dict.fromkeys(members.agents, state))
        self._states.update(states)  # only now, so that a refused call moves nobody's memory
        return actions

    def _check_by_agent(self, observations: Any) -> None:
        if not isinstance(observations, Mapping):
            raise UsageError(
                f"Policy.act takes {{agent: observation}}, not a {type(observations).__name__}. "
                f"Its agents are {listing(a for g in self.groups.values() for a in g.agents)}."
            )

    def _draws(self, deterministic: bool | None) -> torch.Generator | None:
        greedy = self.mode == "greedy" if deterministic is None else deterministic
        return None if greedy else self._generator

    def _fitted(self, name: str, group: GroupSpec) -> GroupPolicy | None:
        module = self.modules[name]
        if self._difference(name, group) is None:
            return module
        wanted = self._with_items_of(name, group)
        return None if self._difference(name, group, wanted) else resized(module, wanted)

    def _with_items_of(self, name: str, group: GroupSpec) -> GroupSpec:
        if is_padded((module := self.modules[name]).group):
            return self.groups[name]
        return resized_group(module, group.observation_space, group.layouts)

    def _misfit(self, name: str, group: GroupSpec) -> str | None:
        """What still differs once the actor has taken the group's number of items."""
        wanted = self._with_items_of(name, group)
        found = self._difference(name, group, wanted) or self._difference(name, group)
        if points := wanted.layouts.get(OUTPUTS):
            return f"{found} (its actions follow its items, by model.layout.outputs={points})"
        if self._difference(name, wanted):
            return (
                f"{found} (to have its actions follow its items, train with model.layout.outputs)"
            )
        return found

    def _difference(self, name: str, group: GroupSpec, own: GroupSpec | None = None) -> str | None:
        pair = [own or self.groups[name], group]
        if takes_any_capacity(self.modules[name]):
            pair = [
                replace(x, observation_space=with_capacity(x.observation_space, 1)) for x in pair
            ]
        return difference(*pair)
