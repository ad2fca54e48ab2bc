"""The keys of a whole run, and `Config`, which holds every section."""

import dataclasses
import os
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, ValidationError

from mappo.config import documents, sources
from mappo.config.keys.envs import EnvConfig, RolloutConfig
from mappo.config.keys.field import (
    CHANGEABLE,
    CODE,
    DERIVED,
    LEARNING,
    LOGGING,
    MACHINE,
    MODEL,
    MOST_EPISODES,
    PLAY,
    RUN,
    SCORING,
    Auto,
    Count,
    Device,
    Fraction,
    Globs,
    NonNegative,
    Positive,
    key,
)
from mappo.config.keys.models import CriticConfig, ModelConfig
from mappo.config.keys.ppo import PPOConfig
from mappo.config.overrides import read_overrides
from mappo.config.provenance import Provenance
from mappo.config.section import Section, keys_of, some_keys
from mappo.config.settings import apply, read_settings
from mappo.config.values import NUMBER, Choice, Flag, Plain, Text
from mappo.errors import UsageError

GroupPPO = some_keys(
    PPOConfig,
    "GroupPPO",
    but={"critic_lr", "critic_share", "value_weight", "epochs", "minibatches", "order"}
    | {"block_steps"},
)
GroupModel = some_keys(ModelConfig, "GroupModel", but={"critic", "chunk", "share_encoder"})


class GroupConfig(Section):
    ppo: GroupPPO | None = key(None, "The ppo keys that differ for this group")  # type: ignore[valid-type]
    model: GroupModel | None = key(None, "The model keys that differ for its actor", MODEL)  # type: ignore[valid-type]
    frozen: Flag = key(
        False, "It acts from its weights, which stay as they are", LEARNING | CHANGEABLE
    )


class LeagueConfig(Section):
    past: Fraction = key(
        0.0, "The share of environments in which one of the pool plays one side; 0 is off"
    )
    """Two rivals play at a time, and each is replaced by a new draw once its episodes have ended.
    Each has its own observation statistics and memory. A side under `fixed` stays with its fixed
    player, and at least two sides must be trained.
    """
    partners: Flag = key(False, "The pool's members are partners in a cooperative task, not rivals")
    """Each agent is a side, unless `league.sides` says otherwise, and a member of the pool plays
    one side at a time. Eight are drawn at once, each for its share of the environments. Under
    `env.reward=team`, a partner's reward counts towards the team's. There are no ratings, so the
    return picks the best checkpoint.
    """
    size: Annotated[int, Field(ge=0, le=256), NUMBER] = key(16, "The most snapshots in the pool")
    """A full pool drops the snapshot that leaves the smallest gap for its age. With 0, a pool of
    partners holds only the players under `league.others`.
    """
    every_steps: Count | None = key(None, "Steps between snapshots; null is schedule_steps / 32")
    sampling: Choice[Literal["uniform", "hard"]] = key(
        "uniform", "Draw opponents evenly, or by the squared chance of losing to them"
    )
    sides: Globs | None = key(
        None, "{name: [glob, ...]}; null goes by env.teams, the agents' names, or their turns"
    )
    """With null, the first of these rules that gives two sides or more decides: `env.teams` has
    several teams; the agents' names differ in more than a number; the agents take turns or there
    are only two, and each is a side.

    If the sides' returns rise and fall together in the first games, the league stops with an error.
    Rivals can look like that too, as when all pay a cost for every step. Name their sides here, and
    it only warns, unless their returns are always equal.
    """
    others: dict[Text, Text] = key(
        {},
        "league.others.NAME is also in the pool: random, a run, or module:script",
        LEARNING | CODE,
    )
    """Such a player takes every side in turn, so a run must have trained them all. It plays in its
    own mode, while snapshots sample. A rollout in which it plays is not replayed from a CUDA graph.
    """

    @property
    def lanes(self) -> int:
        """The most members that are drawn at once. Partners that came one by one would each teach
        the learner their own habit, and it would keep that of the last.
        """
        return 8 if self.partners else 1


class CheckpointConfig(Section):
    role = LOGGING

    every_seconds: NonNegative = key(120.0, "Time between checkpoints; 0 saves every update")
    """A checkpoint is also written after each evaluation, at the end, on a signal and on a failure.
    None can be written after a device-side assert, since the GPU then refuses every call. That
    loses at most this much training and one update, and the run must be resumed in a new process.
    """
    keep: Annotated[int, Field(ge=2), NUMBER] = key(
        3, "Newest checkpoints to keep, beside the best"
    )
    best: Text | None = key(
        None, "The metric whose highest value is the best, or -METRIC for its lowest; null: return"
    )
    """It names any logged metric, also one that a callback adds. A name such as `eval/return`
    stands for the mean over the trained groups that are not frozen. With null, a league goes by its
    rating, and other self-play in a zero-sum game keeps the newest checkpoint.

    The weights that earned the score are kept, which for a rollout's metrics are those from before
    its update. Of equal values, the newest counts. A resume that changes the scoring starts the
    choice anew.
    """


class EvalEnvConfig(Section):
    kwargs: dict[Text, Plain] = key(
        {}, "Entries of env.kwargs that differ in evaluation", SCORING | CODE
    )
    """They also replace entries inside nested mappings. Every agent must match one of the run's
    `groups`, and new ones borrow an id. Settings that do not fit are refused before training.
    """


class EvalConfig(Section):
    role = LOGGING

    every_steps: Count | None = key(None, "Evaluate this often and at the end; null never does")
    """Each evaluation plays in the mode that is saved with that update's weights, which
    `eval/sampled` logs. An episode is given up after 10,000 steps, or ten training episodes' length
    if that is more; with `eval.env.kwargs`, or before any training episode has ended, after
    100,000. That logs `eval/unfinished` and no score. The environments are kept, and are built anew
    if their first observations change. Other state that outlasts `reset(seed=...)` is not noticed.
    """
    episodes: Annotated[int, Field(ge=1, le=MOST_EPISODES), NUMBER] = key(
        32, "Whole episodes per evaluation"
    )
    sample: Flag | Auto = key(
        "auto",
        "Whether the policy samples or plays greedily; auto measures which is better",
        SCORING,
    )
    video: Flag = key(False, "Put one episode of each evaluation in TensorBoard")
    env: EvalEnvConfig = Field(default_factory=EvalEnvConfig)


class CallbackConfig(Section):
    id: Text | None = key(
        ...,
        "A class or function, as file.py:Name; null switches it off",
        LEARNING | CHANGEABLE | CODE,
    )
    kwargs: dict[Text, Plain] = key({}, "Passed to its constructor", LEARNING | CODE)


class Config(Section):
    """The settings of one run. Each key is an attribute, as in `config.ppo.lr`, and is fixed."""

    steps: Count = key(
        1_000_000, "Environment steps to train for, over all ranks", LEARNING | CHANGEABLE
    )
    """The keys that are `auto` follow this budget, or `schedule_steps` if that is set."""
    max_seconds: Positive | None = key(
        None,
        "End the run and its schedules after this much time, unless steps comes first",
        LEARNING | CHANGEABLE,
    )
    """It is the total over all resumes, and includes warm-up, evaluation, saving and whatever your
    script does between updates. The learning rate, the entropy, reward shaping and a league's
    snapshots follow the limit that is nearer, so the run does not repeat bit for bit. The keys that
    follow `steps` count on 500,000 at most, apart from `rollout.envs` on a GPU.
    """
    schedule_steps: Count | None = key(
        None,
        "The horizon of every schedule; null follows steps, also when a run is extended",
        LEARNING | CHANGEABLE | DERIVED,
    )
    """A horizon that you give stays when the run is extended. Past it, the learning rate holds at
    the share `ppo.lr_final` of its first value.
    """
    seed: Annotated[int, Field(ge=0, lt=2**63), NUMBER] | Auto = key(
        "auto", "Seeds the weights, the sampling and the environments; auto draws one", RUN
    )
    device: Device = key(
        "auto", "cpu, cuda or cuda:N; auto takes CUDA where it works", MACHINE | PLAY
    )
    """If torch sees a GPU but cannot run a kernel on it, `auto` warns and takes the CPU, and `cuda`
    is refused. Under `torchrun` both are refused, since all ranks need the same kind of device.
    """
    threads: Annotated[int, Field(ge=1, le=1024), NUMBER] | Auto = key(
        "auto", "Torch's CPU threads", MACHINE
    )
    """`auto` takes `OMP_NUM_THREADS` if you set it, and otherwise one thread per core, up to 8. The
    ranks of one machine divide its cores. Another number of threads changes the rounding, but
    repeats exactly.

    The command line sets `GOMP_SPINCOUNT=10000`, so that idle threads give way, and tells glibc to
    keep freed memory. A script gets the same if it is started with that variable,
    `MALLOC_MMAP_THRESHOLD_=33554432` and `MALLOC_TRIM_THRESHOLD_=536870912`.
    """
    silence_seconds: Positive = key(
        60.0, "A rank from which nothing is heard for so long is lost, which ends the run", MACHINE
    )
    """A rank whose simulator holds Python's GIL sends no sign of life. It counts as busy while its
    machine answers at a TCP port that the rank opens. If a firewall blocks that port, set this
    above the simulator's longest call.
    """
    precision: Choice[Literal["tf32", "float32", "bfloat16"]] = key(
        "tf32",
        "Of the networks' products. On a CPU, tf32 is float32 on the fastest kernels",
        LEARNING | CHANGEABLE,
    )
    """`tf32` allows TensorFloat-32 on a GPU. On an AMD CPU with AVX-512 it gives large products to
    oneDNN, where they stay float32, and `torch.get_float32_matmul_precision()` reads `"medium"`
    while the networks run. `float32` leaves torch's own choice. `bfloat16` autocasts the networks,
    apart from the memory. It pays only on hardware that has such instructions, and its effect on
    learning has not been measured there.
    """
    replay: Choice[Literal["auto", "all", "off"]] = key(
        "auto",
        "Replay the built-in models and losses, all also your own, or off: plain PyTorch",
        MACHINE,
    )
    """`auto` covers the built-in models and losses, and stacks of torch's common layers in
    `nn.Sequential`. A subclass of a built-in class counts as your own. `off` also does without the
    fused layers, and without leaving dead and waiting agents out of an actor's passes.

    A change to a model's layers, settings or methods takes effect at the next rollout or update.
    These always run as written: a model with a hook or a replaced method, a group that is fixed to
    a script or an earlier run, and your environments and callbacks.

    The second update, and then every 500th, runs the Python again. If that makes other calls than
    the recording, or reads a tensor's values, training warns and goes on without the recording.
    """
    cpu_tapes: Flag = key(
        True, "Replay recorded kernel calls on a CPU; false keeps the fused GRU", MACHINE
    )
    """A tape is the recording of one function's kernel calls. Long functions, and all in a run of
    under five updates, are recorded only after 200 calls. A built-in task's whole rollout is one
    tape if `rollout.length` is a multiple of its episodes' length. Up to four `threads` each take a
    share of a minibatch. With `threads=1`, a run has the same bits with tapes and without.
    """
    cuda_graphs: Flag = key(False, "Replay the rollout and the update as CUDA graphs", MACHINE)
    """The second and the third update must call the same kernels on the same memory. The third is
    then run from one state both eagerly and as a graph. Integers and random streams must come out
    equal, and floats within 1% of their change. This proof briefly takes two more copies of the
    rollout's memory. It starts again after 500 updates, and whenever a model changes or the task is
    changed through `trainer.envs`.

    A task of your own gets a graph if its class declares `fits_cuda_graph = True`, which a subclass
    or a wrapper must declare again. With that you promise that it keeps all that lasts between
    steps in tensors that it changes in place, and reads none of them back. A subclass of `Lockstep`
    may keep its `clock`, if `rollout.length` is a multiple of its episodes' length.

    One graph holds all models, so a single model or loss term that is not replayed leaves its whole
    rollout or update eager.
    """
    compile: Flag = key(
        False, "Fuse acting, the losses and built-in tasks with torch.compile", MACHINE
    )
    """Each function is traced whole, and your own models and loss terms only under `replay=all`.
    What torch cannot compile runs as written, with a warning. On a CPU it takes the place of tapes,
    and needs a C++ compiler. A memory's loop is unrolled, so a long `model.chunk` compiles slowly.
    It works with torch 2.11 and 2.13, but not with 2.6.
    """
    histograms: Flag = key(
        False, "Put histograms of actions, values and advantages in TensorBoard", LOGGING
    )
    """`actions/GROUP` has the actions as the environment got them, with a tag for each part and for
    each entry of a short array. `values/GROUP` has the critic's values in the units of the return,
    and `advantages/GROUP` those that the actor trained on. They cover the trained groups on rank 0.
    """
    name: Text | None = key(
        None, "Names the run folder; null takes the environment's name", LOGGING
    )
    run_dir: Text | None = key(None, "The run folder; null takes the next free runs/NAME-N", RUN)
    """A trainer follows its folder if you rename it. On a file system without locks, nothing keeps
    a second trainer from resuming a run that is still going.
    """
    init_from: Text | None = key(
        None, "A run or checkpoint whose weights this new run starts from", LEARNING | CODE
    )
    """Unless you give them, the new run takes the source's `model.hidden`, `model.item_hidden`,
    `model.layer_norm`, `model.normalize_observations` and `model.freeze_statistics`.

    An actor carries over to another number of agents or items, to another `model.agent_id`, and to
    each part of a group that is split. Other sizes of its spaces need a model of your own whose
    weights do not depend on them. A group that the source did not train starts afresh, and so do
    callbacks. The critic carries over if all its weights fit, but a policy file holds none.
    """
    groups: Choice[Literal["auto", "shared", "separate"]] | Globs = key(
        "auto",
        "Who shares an actor; auto joins agents with equal spaces and names but a number",
        MODEL | PLAY | DERIVED,
    )
    fixed: dict[Text, Text] = key(
        {},
        "fixed.GROUP or .AGENT is not trained and plays as: random, a run, or module:script",
        LEARNING | CHANGEABLE | CODE | PLAY,
    )
    """Where a `Box` lacks a bound, `random` draws from a range of width 2. `trust=true` lets a run
    import its model code. No checkpoint holds the instances of a script's class, so a resume begins
    new episodes. With `critic.actions`, `model.previous_action` or `model.previous_reward`, a deep
    copy of an instance is also asked about the views that are only valued.
    """
    per_group: dict[Text, GroupConfig | None] = key(
        {},
        "per_group.GROUP.ppo.* and .model.* are one group's own keys; .frozen=true holds it still",
    )
    """The groups share their minibatches and the critic, so the keys for those cannot differ. The
    critic keeps the common layers, but gets an encoder of the class that a group names. With `null`
    as its `encoder` or `actor`, a group gets the built-in one.

    A frozen group still samples its actions, and the critic still learns its values. Its actor,
    optimiser and observation statistics stay as they are. Once thawed, it learns at the rate to
    which the run's schedule has fallen.
    """
    callbacks: dict[Text, CallbackConfig | None] = key(
        {},
        "callbacks.NAME.id=file.py:Class adds one, and callbacks.NAME.kwargs.* are its arguments",
    )
    """`id` names a class, a function that returns a callback, or a function `f(trainer, metrics)`.
    `callbacks.NAME=null` switches one off. These run before the callbacks that are given in code.
    """
    trust: Flag = key(
        False, "Let other people's runs choose code and paths; it is never stored", MACHINE
    )
    env: EnvConfig = Field(default_factory=EnvConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    critic: CriticConfig = Field(default_factory=CriticConfig)
    ppo: PPOConfig = Field(default_factory=PPOConfig)
    league: LeagueConfig = Field(default_factory=LeagueConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    _provenance: Provenance = PrivateAttr(Provenance())

    def __init__(self, /, **values: Any) -> None:
        """Give keys, sections as dicts, or dotted keys: `Config(steps=5e6, ppo={"lr": 1e-3})`."""
        tree = apply(read_settings(values, keys_of(type(self))), {})
        try:
            super().__init__(**tree)
        except ValidationError as error:  # Entries that pass alone may fail together.
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                message = "this is not set. Set it to file.py:Class, or check the callback's name."
            raise UsageError(f"{where}: {message}" if where else message) from None

    @classmethod
    def load(cls, *words: str | os.PathLike[str]) -> "Config":
        """Read the arguments of `mappo train`, as in `Config.load("spread", "ppo.lr=1e-3")`.

        The first may name a preset, a file or a run folder. The others override single keys.
        """
        tree, origin = sources.load(words, keys_of(cls))
        return cls(**sources.override(tree, list(origin.changes)))._with(origin)

    def replace(self, *changes: str | Mapping[str, Any]) -> "Config":
        """Return a copy with some keys changed, by `"KEY=VALUE"` or by `{"KEY": value}`."""
        keys, settings = keys_of(type(self)), []
        for are_words, run in groupby(changes, lambda change: not isinstance(change, Mapping)):
            parts: list[Any] = list(run)
            if are_words:
                settings += read_overrides(parts, keys)
            else:
                settings += [setting for part in parts for setting in read_settings(part, keys)]
        origin = self._provenance
        origin = dataclasses.replace(origin, changes=(*origin.changes, *settings))
        tree = sources.override(self.model_dump(exclude_unset=True), settings)
        return type(self)(**tree)._with(origin)

    def to_yaml(self) -> str:
        """Every key, as text that `load` reads back to an equal config. Save it as UTF-8."""
        return documents.write(self.model_dump())

    def _with(self, origin: Provenance) -> "Config":
        copy = self.model_copy()
        copy._provenance = origin
        return copy
