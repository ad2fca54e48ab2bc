"""The keys of the actors and the critic."""

from typing import Annotated, Literal

from pydantic import Field

from mappo.config.keys.field import (
    CHANGEABLE,
    CODE,
    DERIVED,
    MODEL,
    Auto,
    Count,
    Layout,
    Positive,
    key,
)
from mappo.config.section import Section
from mappo.config.values import NUMBER, Choice, Flag, Interval, Numbers, Text


class ModelConfig(Section):
    role = MODEL

    hidden: Numbers[Count] = key([128, 128], "Widths of the layers")
    activation: Choice[Literal["relu", "tanh"]] = key("relu", "After each hidden layer")
    layer_norm: Flag = key(True, "Layer norm after each hidden layer and after the memory")
    input_norm: Flag = key(False, "Layer norm on the input, if it is wider than two numbers")
    orthogonal: Flag = key(True, "Orthogonal initial weights; false keeps torch's own")
    head_gain: Positive = key(0.01, "Scale of the policy head's initial weights")
    log_std: Annotated[float, Field(ge=-5, le=2), NUMBER] = key(
        -0.5, "Initial log standard deviation of Box actions, where their range is -1 to 1"
    )
    action_range: Interval | Auto | None = key(
        "auto",
        "The part of a Box that the policy acts in; auto measures a size if the bounds are wide",
    )
    """With `[LOW,HIGH]` the policy never acts outside that part of any `Box`. With `null` the range
    is the bounds, and is 2 wide where one is missing. The range is stored with the policy.

    `auto` takes bounds that are at most 100 apart. For others, a new run of 6,400 steps or more
    first plays at random with the radii 1, 3, 10, 30 and so on, until the rewards get worse. Each
    trial takes up to 1% of `steps`, and does not count as training. Finite bounds stay unless they
    prove over ten times too wide, and the policy can still leave a measured range. The trials
    cannot find a size far below 1, and learn nothing if random play earns nothing.
    """
    normalize_observations: Flag = key(True, "Standardise Box inputs by running statistics")
    """Standardised values are clipped at ±10. Infinity, glitches and markers such as 9999 are left
    out of the statistics. The cells of a picture's channel share their statistics, and so do the
    items of one kind.

    A reading is left out if it lies about ten times further out than the feature's common values
    are spread. All such readings on one side look alike. A feature can have one frequent marker on
    each side, and a second finite one counts as a reading. Beside a single common value, so does
    the first, unless rare readings lie between the two and the marker is some 500 times as far
    out. If a value turns out to be a marker only after the first ten updates, the statistics let
    go of it gradually, so that the policy keeps up.

    A large offset, as of a timestamp, needs a `Box` of float64 or int64. A spread below 1e-14 is
    taken for rounding error.
    """
    layout: dict[Text, Layout] = key(
        {}, "model.layout.PATH reads it as vector, channels_first, channels_last or items"
    )
    """`PATH` names a leaf as in `env.drop`, such as `sensors.map`. The state is `state`, and the
    items of a list `foes` are `foes.items`. `all` applies wherever it fits. Where no key applies,
    the layout is that of the policy under `init_from`, or else what the environment declares, or
    else it is assumed.

    An array is assumed to be a picture if it has three or more axes, or two that are both 16 or
    longer, and also looks like one. That means bounds at most 16 apart (255 for integers and
    pixels), equal sides of 16 or more, or over 4,096 numbers. Any axes before its last three are
    further channels. A picture with a side of over 128 is averaged down first.

    Equal parts are assumed to be items if there are four or more, and each holds several numbers
    but no table. Such parts may be unlike things after all, so each also keeps weights of its own.
    The banner shows their `PATH`. It is that of the `Dict` or `Tuple` if that holds nothing else,
    and otherwise ends in `foe` for `foe_1` to `foe_5`, or in `1-5` for those parts of a `Tuple`.

    `model.layout.outputs` takes terms in the order of the actor's outputs, each a number of
    ordinary outputs or a name of items. A list or a graph counts as its capacity, so mask its empty
    places. Parts with names instead of numbers come in the order of the space's `keys()`, which
    Gymnasium may have sorted.

    A built-in actor plays with another number of items in `Policy.act`, in evaluation and under
    `init_from`, but not in `act_batch` or ONNX. That is refused with `model.previous_action`, if a
    `Box` action points, if a `Tuple` or `Dict` has only one such part left, or if the spaces do not
    show which items were added.
    """
    item_hidden: Numbers[Count] | None = key(
        None, "Widths of the layers for each of a fixed number of items; null goes by its size"
    )
    """With `null` there are two layers, about twice as wide as an item's features, from 32 up to
    the last of `model.hidden`. Each item is encoded beside its place and the observation's plain
    numbers, and the codes are pooled by attention and by their sum.
    """
    freeze_statistics: Flag = key(False, "Keep the observation statistics as loaded or fitted")
    """If none were loaded or fitted, they stay at those of the run's first observations."""
    memory: Choice[Literal["none", "gru", "lstm"]] = key("none", "Memory of actor and critic")
    memory_size: Count = key(64, "Width of the memory")
    memory_span: Count = key(
        100, "Steps that its slowest units remember at first; 1 starts all gate biases at 0"
    )
    """A memory can thus learn to keep a cue for much longer than `model.chunk`. With
    `model.orthogonal=false` it starts as torch's own cells do.
    """
    chunk: Count = key(10, "Steps that a gradient flows back through a memory")
    agent_id: Flag | Choice[Literal["auto", "digits"]] = key(
        "auto",
        "Give the actor a one-hot of its slot, or of each digit of it; auto takes digits if many",
        MODEL | DERIVED,
    )
    """`auto` takes the one-hot for groups of up to 32 agents, or 1,024 with an actor of your own,
    and digits in base 16 for larger ones. A lone agent gets no id, and nor do agents that take any
    free slot.

    In a larger team than that of training, a new agent borrows an id by the number in its name.
    After training with `red_0` to `red_9`, `red_13` plays as `red_3` does.
    """
    previous_action: Flag = key(False, "Give the actor its previous action")
    previous_reward: Flag = key(False, "Give the actor its reward since its previous action")
    share_encoder: Flag = key(False, "The critic reads each actor's encoder, and also trains it")
    """The actor's optimiser trains it on the actor's loss plus `ppo.value_weight` times the value
    loss. The memories stay apart. It works with the default encoder and with `model.encoder`.
    """
    encoder: Text | None = key(
        None, "Your own encoder, as module:Class or file.py:Class", MODEL | CHANGEABLE | CODE
    )
    """It gets raw observations, including any infinity that their `Box` allows. A policy file holds
    a model's weights and buffers, so keep a number that changes during training in a buffer.

    In Python you can also give a module that you have built, such as a pretrained one. That very
    module is then trained, and every network that needs one shares it.
    """
    actor: Text | None = key(
        None, "Your own whole actor, as module:Class or file.py:Class", MODEL | CHANGEABLE | CODE
    )
    """`Discrete(n)` takes `n` outputs, and a `MultiDiscrete` those of each entry in turn. A
    `MultiBinary` takes two for each entry, off and on. A `Box` or RLlib's `Simplex` takes one mean
    for each entry. The whole action has one PPO ratio. A memory is a tensor `[B, A, ...]`, or a
    dict or a tuple of them.

    In `choose_parts`, call `choose` once for every part, in any order. A part is a key or an index,
    a tuple of them such as `("arm", 2)`, or `()` for an action that is one leaf. The action mask
    still applies, and a logit of `-inf` rules out more. The entropy and the KL are estimated from
    the stored actions, and greedy play takes each part's likeliest value in turn.

    A torch distribution is in the units of the means, and its greedy value is its mean. One on a
    fixed interval, such as a `Beta`, is stretched over the range, and a `Dirichlet` gives the
    shares of a `Simplex`. Pass it `validate_args=False` for ONNX and for `replay=all`. ONNX samples
    those with an `icdf`, and also `Beta`, `Dirichlet`, `Gamma`, `MultivariateNormal` and their
    transforms.

    With `in_turn`, `inputs.action` has one-hots for discrete parts, and zeros for an agent that
    does not act. Drawing a team's action calls `choose_parts` once for each agent. With `in_turn`
    or `communicates`, a larger team than in training is given to the actor as one, so read `A` from
    the inputs.
    """
    critic: Text | None = key(
        None, "Your own whole critic, as module:Class or file.py:Class", MODEL | CHANGEABLE | CODE
    )
    """Its memory is a tensor `[B, ...]`, or a dict or a tuple of them. With only one trained group,
    it may return that group's tensor in place of a dict.
    """


class CriticConfig(Section):
    role = MODEL

    input: Choice[Literal["auto", "state", "observations", "local"]] = key(
        "auto", "The environment's state(), everyone's observations, or one's own (IPPO)"
    )
    """`auto` takes the state if there is one, and otherwise the observations. It also takes the
    observations in three cases, and the banner says why:

    - The state has as many numbers as all observations together, and there are over 8 agents.
    - The built-in models train in mpe2, whose state only repeats the observations.
    - The built-in critic would get a picture with a side of over 128, larger than all observations.
    """
    pool: Choice[Literal["auto", "none", "mean", "attention"]] = key(
        "auto",
        "Pool observations over agents instead of joining them; auto does past 8 agents",
        MODEL | DERIVED,
    )
    """A critic that pools does not grow with the number of agents. `auto` takes `mean`, unless
    `critic.own_observation` is false.
    """
    own_observation: Flag | Auto = key(
        "auto",
        "Give each value its agent's own observation; auto does if the input may lack it",
        MODEL | DERIVED,
    )
    actions: Flag = key(False, "Each agent's value also sees the other agents' current actions")
    """A value never sees its agent's own action. For a bootstrapped value, the actions are drawn
    from the current policies.
    """
