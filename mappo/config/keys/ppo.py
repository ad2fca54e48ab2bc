"""The keys of the update."""

from typing import Annotated, Literal

from pydantic import Field

from mappo.config.keys.field import MACHINE, Auto, Count, Fraction, NonNegative, Positive, key
from mappo.config.section import Section
from mappo.config.values import NUMBER, Choice, Flag


class PPOConfig(Section):
    optimizer: Choice[Literal["muon", "adam"]] = key(
        "muon", "muon orthogonalises the steps of weight matrices, and leaves the rest to Adam"
    )
    """Muon trains the matrices of each linear, convolutional, recurrent or attention layer whose
    output feeds another such layer. Adam trains heads, embeddings, biases and norms. The default
    `ppo.lr` suits Muon.
    """
    lr: Positive = key(8e-3, "The learning rate at the start")
    critic_lr: Positive | None = key(
        None, "The critic's learning rate; null takes ppo.critic_share x ppo.lr"
    )
    critic_share: Positive | Auto = key(
        "auto", "That share; auto is 1, or less if minibatches are small"
    )
    """`auto` is sqrt(a minibatch's agent steps / 1,024), and at most 1. *Agent steps* are steps x
    agents.
    """
    lr_schedule: Choice[Literal["linear", "cosine", "constant"]] = key(
        "linear", "How the learning rate falls over schedule_steps"
    )
    lr_final: Annotated[float, Field(gt=0, le=1), NUMBER] = key(
        0.02, "The share of the learning rate that is left when its schedule ends"
    )
    lr_kl: Positive | Auto | None = key(
        "auto", "Slow an actor to hold its KL below this, which falls with the rate; null is off"
    )
    """An actor starts at 1/8 of its scheduled rate. After each update that share moves to bring the
    KL to the limit, and never exceeds 1.

    `auto` is 0.06 x sqrt(a rollout's agent steps / 2,048), from 0.02 to 0.06.
    """
    gamma: Fraction | Auto = key(
        "auto", "Discount per decision; auto is 0.9 to 0.997, by how and when episodes end"
    )
    """For `auto`, a new run of 10,000 steps or more first plays at most 400 random steps from a
    fixed seed, which do not count as training. If most episodes meet a time limit of L decisions,
    gamma is 1 - 4 / L, from 0.9 to 0.99. If they end by themselves after 60 decisions or more on
    average, it is 0.997. Otherwise it is 0.99.

    A time limit counts as an episode's own end if its last step pays over a third of the rewards,
    or with `env.time_limit=terminal`. Set gamma yourself if a decision pays off after more than a
    quarter of the time limit.
    """
    gae_lambda: Fraction | Auto = key(
        "auto", "GAE's trade of bias (0) against variance (1); auto is 0.8 to 0.98"
    )
    """`auto` is 1 - 5 x (1 - gamma), from 0.8 to 0.98. From 500,000 `steps` on, it is at most
    0.9."""
    epochs: Count | Auto = key("auto", "Passes over each rollout; auto is 4, or down to 2 if long")
    """`auto` is 2,000,000 / (`steps` x agents) in a batched task, and three times that in a Python
    environment, rounded down and kept from 2 to 4.
    """
    minibatches: Count | Auto = key("auto", "Optimiser steps per epoch; auto is 2 to 8")
    """`auto` is 2, 4 or 8: the most that leave each minibatch 512 agent steps.

    A minibatch holds whole teams. Only the built-in actor of a group of 100 or more agents has each
    agent's chunks shuffled on their own, unless it has one-hot ids, or hooks or losses of yours.
    """
    order: Choice[Literal["together", "sequential"]] = key(
        "together", "Update the groups' actors at once, or one after another, which is HAPPO"
    )
    """`sequential` draws a new order for each update, and trains the critic last. A group passes on
    the product of the ratios of its agents that acted, as they stand after its epochs.
    """
    clip: Positive = key(0.2, "How far the probability ratio may move from 1")
    entropy: NonNegative | Auto = key(
        "auto", "First weight of the entropy bonus; auto follows the actions and the rewards"
    )
    """`auto` is 0.005 for a group with a `Box` action. For others it is 0.05, or 0.2 in zero-sum
    self-play.
    """
    entropy_final: NonNegative | Auto | None = key(
        "auto",
        "The weight moves linearly to this; null holds it, as does auto if you gave the first",
    )
    """With `ppo.entropy=auto`, this `auto` is 0, so that no bonus bends the final policy. Self-play
    with turns would then forget the lines that it no longer tries, so for discrete actions it ends
    at 0.05, or at 0.1 if the game is zero-sum.
    """
    entropy_max_std: Positive | None = key(
        1.0, "The bonus widens a Box action up to this deviation, in the units of model.log_std"
    )
    bounds_penalty: NonNegative = key(
        0.1, "Weight of the squared distance of a Box action's mean past its bounds; 0 is off"
    )
    """Past the bounds all actions have the same effect, so no reward could bring a mean back. A
    task that needs full force most of the time may learn sooner with a lower weight.
    """
    target_kl: Positive | None = key(
        None, "An actor stops after an epoch with more KL, and the critic when all have"
    )
    kl_penalty: NonNegative = key(0.0, "Initial weight of RLlib's adaptive KL penalty; 0 is off")
    kl_penalty_target: Positive = key(0.01, "The KL that the penalty's weight adapts towards")
    magnet: NonNegative | Auto = key(
        "auto", "Weight of the KL towards a copy of the actor; auto is 0, or 1.5 if zero-sum"
    )
    """The actor's loss gains this weight times KL(policy, copy). Between two refreshes the pull
    damps the circles of self-play, and the refreshes let the policy move on towards an equilibrium.

    `auto` is 1.5 if several agents play a zero-sum game and none is `fixed`. A game counts as
    zero-sum if the rewards of a few random episodes cancel. The environment's attribute `zero_sum`
    overrules that, and should be `True` also where the sum is another constant.

    To set it yourself, start from 0.2, with an entropy weight from 0.05 to 0.2. If the policy still
    goes in circles, raise the weight or refresh less often. If it learns too slowly, do the
    opposite.
    """
    magnet_grows: Flag | Auto = key(
        "auto", "That weight rises linearly from 0; auto is true unless you gave the weight"
    )
    """It reaches `ppo.magnet` at the end of the schedule, and so takes over as the entropy bonus
    fades.
    """
    magnet_every: Count | Auto = key(
        "auto",
        "Updates between two refreshes of that copy; auto is 4, or 40 if you gave the weight",
    )
    value_weight: Positive = key(
        0.5, "Weight of the value loss for weights that the critic shares with an actor"
    )
    """A weight that several networks hold takes one step per minibatch, by the sum of their
    gradients. It stays still while one of them is frozen or has stopped at `ppo.target_kl`. With
    `ppo.order=sequential`, the value loss does not train it.
    """
    value_clip: Positive | None = key(None, "Clip a value's change, in normalised units")
    huber_delta: Positive | None = key(10.0, "Huber value loss; null is half the squared error")
    normalize_values: Flag = key(True, "Standardise value targets by running statistics")
    """A rare huge reward reaches the actor in full, but does not set the critic's units, in which
    all ordinary returns would then look alike. A rollout stays out of the statistics if its largest
    reward is over 100 times both their scale and the largest reward of most of the last five
    rollouts. Huge rewards that keep coming are thus taken in. If they then stop for five rollouts,
    the statistics start afresh.
    """
    normalize_advantages: Flag = key(True, "Standardise advantages over a group's acting rows")
    balance_rewards: Flag = key(
        True, "With normalize_values, lift an agent's rewards that are far below its group's"
    )
    """Advantages and targets are standardised over a whole group, so an agent with far smaller
    rewards would learn nothing. They are multiplied up if both its typical reward and its largest
    are over five times smaller than another agent's, and in full from 25 times. Rewards of 0 do not
    count, and logged returns keep the environment's units.
    """
    max_grad_norm: Positive | None = key(10.0, "Clip each network's gradient to this norm")
    adam_eps: Positive = key(1e-5, "Adam's epsilon")
    weight_decay: NonNegative = key(
        0.0, "Each step shrinks the weight matrices by this times the learning rate, as in AdamW"
    )
    """Over thousands of steps, noisy gradients add up in the weights, and the policy acts oddly in
    states that it rarely meets. A decay of about 0.3 lets that noise fade.

    Parameters with one axis, such as biases and norms, do not decay, nor do a callback's modules.
    The key does not apply to an optimiser from `make_optimizer`.
    """
    block_steps: Count | Auto = key(
        "auto",
        "Environment steps per backward pass; a larger minibatch adds up its blocks",
        MACHINE,
    )
    """`auto` is as many steps as have 128 MiB of activations on a CPU. On a GPU they may take a
    quarter of its memory, rounded down to a power of two.
    """
