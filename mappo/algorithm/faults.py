"""Faults in a rollout. One flag is kept on the device; only if it is up is the fault named."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mappo.algorithm.rollout import Rollout
from mappo.errors import RunError
from mappo.models.features import Featurizer
from mappo.models.networks import Networks
from mappo.trees import Tree, path_name, tree_get

_AT_SOURCE = "Fix it where the environment computes it."
_IN_MODEL = (
    "Its space allows that, but a model that reads it raw gave NaN. Clamp it in your own model, or "
    "keep model.normalize_observations=true for the built-in ones."
)
_IN_OUTPUT = (
    "Look at the output of your own encoder or model on that step: attention in which every key is "
    "masked, a mean over no items, a division by zero and the logarithm of zero all give NaN."
)


def any_fault(rollout: Rollout, networks: Networks) -> Tensor:
    return torch.stack([rows.any() for _, rows, _ in _suspects(rollout, networks)]).any()


def name_fault(rollout: Rollout, networks: Networks, steps_before: int) -> RunError:
    """The earliest fault, since later ones tend to follow from it."""
    found = [
        (rows.nonzero()[0].tolist(), group, problem)
        for group, rows, problem in _suspects(rollout, networks)
        if rows.any()
    ]
    if not found:
        return RunError("Another rank found a fault in its rollout; its message names it.")
    (t, env, *slot), group, problem = min(found, key=lambda fault: fault[0][0])
    who = f"agent {networks.players[group].group.agents[slot[0]]!r}, " if group else ""
    return RunError(f"{who}step {steps_before + t} of environment {env}: {problem}")


def name_non_finite_loss(
    culprits: Sequence[str], rollout: Rollout, networks: Networks, steps_before: int, env_steps: int
) -> RunError:
    """Why the loss or gradient of these networks was not finite, in a rollout with no fault."""
    for name in networks.trained:
        group, player = rollout.inputs.groups[name], networks.players[name]
        outputs = {
            f"The actor of group {name!r}": (rollout.decisions[name].log_prob, group.acting),
            "The critic": (rollout.values[name][:-1], group.live),
        }
        for model, (output, counted) in outputs.items():
            if (rows := ~output.isfinite()).any():
                real = rows & counted
                t, env, slot = (real if real.any() else rows).nonzero()[0].tolist()
                absent = "" if real.any() else " The agent was absent, so its inputs were zeros."
                return RunError(
                    f"{model} gave a NaN or infinite output for agent "
                    f"{player.group.agents[slot]!r} at step {steps_before + t} of environment "
                    f"{env}, although its inputs were finite.{absent} {_IN_OUTPUT}"
                )
    return RunError(
        f"The loss or gradient of {' and '.join(culprits)} became NaN or infinite after "
        f"{env_steps:,} steps. That step was not taken. Lower ppo.lr, or look for a "
        "division or a logarithm in a model or loss term of your own, which also gets rows "
        "of zeros for absent agents, and any infinity that an observation's Box allows. "
        "A reward or an advantage that a callback has changed can be the cause too."
    )


def _suspects(rollout: Rollout, networks: Networks) -> Iterator[tuple[str | None, Tensor, str]]:
    """Each check as its group, the `[T, B]` or `[T, B, A]` rows that fail it, and what to say."""
    if networks.state is not None:
        state, raw = rollout.inputs.state, networks.reads_state_tree
        for rows, problem in _bad_numbers(rollout, "state", state, networks.state, raw):
            yield None, rows, problem
    for name, group in rollout.inputs.groups.items():
        tree, player = group.observation, networks.players[name]
        found = _bad_numbers(rollout, "observation", tree, player.featurizer, player.reads_tree)
        for rows, problem in found:
            yield name, rows & group.observed, problem
        if group.action_mask is not None:
            sizes = [
                size for count, size in networks.players[name].codec.runs for _ in range(count)
            ]
            legal = torch.stack([part.any(-1) for part in group.action_mask.split(sizes, -1)]).all(
                0
            )
            problem = "the action mask allows nothing. Allow an action, such as one that waits."
            yield name, group.acting & ~legal, problem
    for name, outcome in rollout.outcomes.items():
        yield name, ~outcome.reward.isfinite(), f"the reward is NaN or infinite. {_AT_SOURCE}"
    for name, extras in rollout.extras.items():
        for key, signal in extras.items():
            rows = ~signal.isfinite() & rollout.inputs.groups[name].live
            yield name, rows, f"the signal {key!r} is NaN or infinite. {_AT_SOURCE}"
    for name in networks.trained:
        final_values = rollout.final_values[name]
        outcome, live = rollout.outcomes[name], rollout.inputs.groups[name].live
        needed = (
            live & outcome.truncated & ~outcome.terminated & rollout.values[name][:-1].isfinite()
        )
        problem = (
            "it was truncated, but its final observation or state is missing or NaN. Return what "
            "stood before the reset as TimeStep.final."
        )
        yield name, needed & ~final_values.isfinite(), problem


def _bad_numbers(
    rollout: Rollout, root: str, tree: Tree, featurizer: Featurizer, read_raw: bool
) -> Iterator[tuple[Tensor, str]]:
    """An infinity inside its Box is a fault only if a model made NaN of it on that step."""
    axes, spoilt = 2 if root == "state" else 3, None
    if read_raw or not featurizer.normalize:
        trained = [k for k in rollout.decisions if k in rollout.values]
        outputs = [rollout.values[k][:-1] + rollout.decisions[k].log_prob for k in trained]
        spoilt = _not_finite(torch.cat(outputs, 2), 2).view(*rollout.done.shape, *[1] * (axes - 2))
    for index, leaf in enumerate(featurizer.leaves):
        if leaf.dtype.is_floating_point:
            x, name = tree_get(tree, leaf.path), path_name(root, leaf.path)
            rows = _not_finite(featurizer.hide_allowed_infinity(index, x, axes), axes)
            yield rows, f"{name} is NaN or infinite. {_AT_SOURCE}"
            if spoilt is not None:
                yield _not_finite(x, axes) & spoilt, f"{name} is infinite. {_IN_MODEL}"


def _not_finite(x: Tensor, axes: int) -> Tensor:
    # A row's sum tells, with no copy of the rollout. It is scaled so as not to overflow.
    rows = x.unsqueeze(axes).flatten(axes).to(torch.promote_types(x.dtype, torch.float32))
    width = rows.shape[-1]
    return (rows @ rows.new_full((width,), 0.5 / max(width, 1)) * 0).isnan()
