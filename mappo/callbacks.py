"""Hooks into training, and loss terms of your own."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mappo.algorithm.batch import Estimates
from mappo.algorithm.loss_inputs import ActorPass, CriticPass, Terms
from mappo.algorithm.rollout import Rollout
from mappo.algorithm.schedules import Schedule
from mappo.errors import MappoWarning, UsageError
from mappo.groups import is_group_name
from mappo.run.in_code import KeepsArguments, name_of

if TYPE_CHECKING:
    from mappo.trainer import Trainer


class Callback(KeepsArguments):
    """Watches or changes training. Subclass it, and override the methods that you need.

    Each update calls `on_rollout`, `on_schedule` and `on_advantages`, then the four losses for each
    group and minibatch, and then `on_update`. A function `f(trainer, metrics)` serves as the last.
    A large minibatch reaches a loss in several calls.

    If a callback has a loss, that trains the modules and parameters among its attributes, also
    inside lists and dicts, by Adam at `ppo.lr`. It leaves alone those of a `Policy`, and those in
    an optimiser that is also an attribute, for which you run your own backward pass.

    Checkpoints hold whatever training has changed among its attributes, so make a new callback for
    each run. Its draws from torch, NumPy and `random` follow the run's seed. Each rank has a state
    of its own, but a checkpoint from Ctrl-C or a failure gives all ranks that of rank 0.
    """

    incidental: Sequence[str] = ()
    """Names of arguments and variables that make no other experiment, such as a log's folder.

    Reports keep runs apart that differ in any other. An environment or a model may list some too.
    """

    value_heads: Sequence[str] = ()
    """Names in `rollout.extras[GROUP]`. A further critic learns the discounted sum of each.

    Set it in the class or in the constructor. Its estimates and metrics go by `GROUP/HEAD`.
    Every trained group needs these extras, and `env.reward=team` does not share them.
    """

    def on_start(self, trainer: "Trainer") -> None:
        """Called before the first rollout, also of a resumed run.

        Modules that are built here get their first weights from the run's seed. If it changes a
        network's layers, a resumed run loads its weights after that change.
        """

    def on_rollout(self, trainer: "Trainer", rollout: Rollout) -> None:
        """Called between collection and the update.

        Change the rollout's tensors in place, or replace the entries of its dicts. Changed rewards
        are learned from, while the logged returns stay the environment's own. Tensors that you put
        into `rollout.extras[GROUP]` reach the losses as `batch.extras`.
        """

    def on_schedule(self, trainer: "Trainer", schedule: Schedule) -> None:
        """Called before each update, for each group's actor and then for the critic.

        What you assign to `schedule.lr` and `schedule.entropy` holds for that update. An actor
        still takes only the share of that rate which `ppo.lr_kl` allows, unless that key is null.
        """

    def on_advantages(self, trainer: "Trainer", batch: Estimates) -> None:
        """Called after GAE, and before anything is standardised.

        Changes to `batch.advantages` and `batch.targets` are learned from.
        """

    def on_update(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after each update and its evaluation, and before they are logged and saved.

        Numbers that you add to `metrics` are logged. `trainer.stop()` ends the run.
        """

    def on_end(self, trainer: "Trainer") -> None:
        """Called once the last update has been saved, but not if the run is interrupted."""

    def policy_loss(self, batch: ActorPass) -> Tensor | None:
        """Return a `[T, B, A]` loss in place of the clipped surrogate, or `None` to keep that.

        The trainer averages it over `batch.mask`. The entropy bonus and the KL penalty stay.
        """
        return None

    def actor_loss(self, batch: ActorPass) -> Tensor | None:
        """Return a term to add to the loss of one group's actor, or `None`.

        It is a scalar, or `[T, B, A]`, which the trainer averages over `batch.mask`. It trains that
        actor and the callbacks' own parameters.
        """
        return None

    def value_loss(self, batch: CriticPass) -> Tensor | None:
        """Return a `[T, B, A]` loss in place of the built-in value loss, or `None` to keep that.

        The trainer averages it over `batch.mask`. Further value heads keep the built-in one.
        """
        return None

    def critic_loss(self, batch: CriticPass) -> Tensor | None:
        """Return a term to add to the critic's loss for one group, or `None`.

        It is a scalar, or `[T, B, A]`, which the trainer averages over `batch.mask`. It trains the
        critic and the callbacks' own parameters.
        """
        return None

    def make_optimizer(
        self, group: str | None, parameters: list[Tensor], lr: float
    ) -> torch.optim.Optimizer | None:
        """Return an optimiser for a group's actor, or with `None` for the critic's parameters.

        It is called after `on_start` with the network's first learning rate, and again when
        parameters are frozen, thawed or replaced. Return `None` to keep the built-in optimiser.

        Yours gets the clipped gradient, is saved in checkpoints, and is never part of a CUDA graph.
        Build it with the `lr` that you are given, since its rates are scaled as the schedule moves
        from there. To leave them to one of torch's schedulers, set `ppo.lr_schedule=constant` and
        `ppo.lr_kl=null`.
        """
        return None

    def state_dict(self) -> dict[str, Any]:
        """Override this to choose what a checkpoint holds, in place of the changed attributes.

        It may hold tensors, NumPy arrays, numbers, text and `None`, in dicts, lists, tuples and
        sets, and is copied after each update. Override `load_state_dict` too.
        """
        return getattr(super(), "state_dict", dict)()  # a callback may also be an nn.Module

    def load_state_dict(self, state: dict[str, Any]) -> Any:
        """Take back what `state_dict` returned.

        A resume calls this before `on_start`, and again after it if `on_start` changed the state.
        """
        return getattr(super(), "load_state_dict", lambda _: None)(state)


LOSSES = ("policy_loss", "actor_loss", "value_loss", "critic_loss")
EDITS = ("on_rollout", "on_schedule", "on_advantages")
HOOKS = ("on_start", *EDITS, "on_update", "on_end", *LOSSES, "make_optimizer")


def overrides(callback: object, hook: str) -> bool:
    method = getattr(getattr(callback, hook, None), "__func__", None)
    return isinstance(callback, Callback) and method is not vars(Callback)[hook]


def by_name(callbacks: Callback | Iterable[Any], taken: Iterable[str]) -> dict[str, Any]:
    """Callbacks that are given in code go by the name of their class or function."""
    found: dict[str, Any] = {}
    for callback in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
        name = name_of(callback)
        names = (f"{name}_{n}" if n > 1 else name for n in count(1))
        found[next(x for x in names if x not in found and x not in taken)] = callback
    return found


class Hooks:
    """The callbacks' methods by name, leaving out those that nobody overrides."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in HOOKS}
        self.value_heads: list[str] = []
        for callback in callbacks:
            if isinstance(callback, type):
                raise UsageError(f"callbacks takes instances: write {callback.__name__}().")
            if not isinstance(callback, Callback):
                if not callable(callback):
                    raise UsageError(f"{callback!r} is neither a mappo.Callback nor a function.")
                if ignored := [name for name in HOOKS if hasattr(callback, name)]:
                    kind = type(callback).__name__
                    _warn(
                        f"{kind}.{ignored[0]} is never called. Derive {kind} from mappo.Callback."
                    )
                self._hooks["on_update"].append(callback)
                continue
            for name in _misnamed(callback):
                hooks = ", ".join(HOOKS)
                _warn(f"{type(callback).__name__}.{name} is never called. The hooks are {hooks}.")
            for name in HOOKS:
                if overrides(callback, name) and callable(hook := getattr(callback, name)):
                    self._hooks[name].append(hook)
            self.value_heads += [x for x in _value_heads(callback) if x not in self.value_heads]

    def has(self, name: str) -> bool:
        return bool(self._hooks[name])

    def call(self, name: str, *arguments: Any) -> None:
        for hook in self._hooks[name]:
            result = hook(*arguments)
            if name in EDITS and result is not None and result is not arguments[-1]:
                _warn(
                    f"What {_name(hook)} returns is not used. Change what it is given "
                    "in place, or replace the entries of its dicts."
                )

    def terms(self, watched: Callable[[Any], Any]) -> Terms:
        """The losses, each wrapped by `watched`."""
        policy, actor, value, critic = ([*map(watched, self._hooks[name])] for name in LOSSES)
        return Terms(
            _only_one(policy, "policy loss", "actor_loss") if policy else None,
            tuple(map(_checked, actor)),
            tuple(map(_checked, critic)),
            _only_one(value, "value loss", "critic_loss") if value else None,
        )


def _misnamed(callback: Callback) -> list[str]:
    """Methods that look like hooks. One named like a loss may serve a hook, if there is any."""
    others = [name for name in dir(callback) if name not in HOOKS]
    idle = not any(overrides(callback, name) for name in HOOKS)
    return [x for x in others if x.startswith("on_") or (idle and x.endswith("loss"))]


def _warn(message: str) -> None:
    warnings.warn(message, MappoWarning, stacklevel=3)


def _name(hook: object) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def _value_heads(callback: Callback) -> Sequence[str]:
    heads = (
        [callback.value_heads] if isinstance(callback.value_heads, str) else callback.value_heads
    )
    if not all(isinstance(head, str) and is_group_name(head) for head in heads):
        raise UsageError(
            f"{type(callback).__name__}.value_heads must be a list of names, such as ['cost'], "
            "made of letters, digits, _ and -."
        )
    return heads


def _only_one(
    hooks: list[Callable[..., Any]], what: str, further: str
) -> Callable[[Any], Tensor | None]:
    def main_loss(batch: ActorPass | CriticPass) -> Tensor | None:
        found = [(hook, loss) for hook in hooks if (loss := hook(batch)) is not None]
        if len(found) > 1:
            raise UsageError(
                f"{' and '.join(hook.__qualname__ for hook, _ in found)} each gave a {what} "
                f"for the group {batch.group!r}. Keep one, and add further terms with {further}."
            )
        for hook, loss in found:
            if not isinstance(loss, Tensor) or loss.shape != batch.mask.shape:
                raise UsageError(
                    f"{hook.__qualname__} returned {_described(loss)}. Return the loss of each "
                    f"row, [T, B, A] = {list(batch.mask.shape)}. The trainer takes their mean."
                )
        return found[0][1].float().where(batch.mask, 0.0) if found else None

    return main_loss


def _described(x: object) -> str:
    return str(list(x.shape)) if isinstance(x, Tensor) else f"a {type(x).__name__}"


def _checked(hook: Callable[[Any], Tensor | None]) -> Callable[[Any], Tensor]:
    def term(batch: ActorPass | CriticPass) -> Tensor:
        loss = hook(batch)
        if loss is None:
            return batch.mask.new_zeros(())
        if not isinstance(loss, Tensor) or loss.shape not in ((), batch.mask.shape):
            raise UsageError(
                f"{hook.__qualname__} returned {_described(loss)}. Return a scalar tensor, or one "
                f"of [T, B, A] = {list(batch.mask.shape)}."
            )
        return loss.float().where(batch.mask, 0.0)

    return term
