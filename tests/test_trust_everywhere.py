"""Whatever field of a stranger's files holds a marker, nothing acts on it without trust.

The markers are harmless: a module that touches a file, a path into a watched folder, the name of a
watched attribute, and `true`. The fields are found by walking the files, so new ones are covered.

The fields are forged in groups, and a seed picks the marker and the action for most groups.
`pytest --exhaustive` gives every group to every family of actions, and splits what is refused.
"""

import builtins
import io
import os
import random
import shutil
import sys
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib.metadata import packages_distributions
from itertools import product
from pathlib import Path

import gymnasium
import pytest

import mappo
from mappo.cli import main
from mappo_envs.lockstep import Lockstep
from tests.support.forging import Field, StoredFolder
from tests.support.trainers import TINY, steps, tiny, trained

pytestmark = pytest.mark.filterwarnings("ignore")

SEED = 0
QUICK = ("replay=off", "compile=false", "ppo.minibatches=1", steps(1))
TAG = (
    *("env.id=mappo/tag", "env.kwargs.num_adversaries=1", "env.kwargs.num_obstacles=0"),
    "env.kwargs.max_cycles=3",
)
CARTPOLE = ("env.id=CartPole-v1", "rollout.workers=0", "env.max_steps=3")
MINE = (*TINY, *QUICK, *TAG, "run_dir=mine")
SWEEP = ("sweep", *(x for x in MINE if not x.startswith("run_dir")), "--seeds", "1")

TOUCH = """import os
open(os.environ["MARKER_FILE"], "a").write(f"{__file__} was run\\n")
"""
THEIR_CODE = f"""{TOUCH}
from torch import nn
import mappo
from mappo_envs import Tag

class Actor(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(spec.features, spec.outputs)

    def forward(self, inputs, memory):
        return self.head(inputs.features)

class Counter(mappo.Callback):
    def __init__(self, note=""):
        self.notes = [note]

    def state_dict(self):
        return {{"notes": self.notes}}

    def load_state_dict(self, state):
        self.notes = state["notes"]

def marked(*arguments, **keywords):
    return 0
"""


def make_their_folders():
    """A run that names code is refused at once, so each kind of field has a run of its own."""
    Path("their_code.py").write_text(THEIR_CODE)
    league = (
        "league.past=0.5",
        "league.size=1",
        "league.others.noise=random",
        "eval.every_steps=28",
    )
    trained(*QUICK, *TAG, *league, "eval.episodes=1", "run_dir=league")
    trained(*QUICK, *TAG, "fixed.adversary=league", "init_from=league", "run_dir=opponent")
    trained(*QUICK, *CARTPOLE, "run_dir=python")
    with mappo.Trainer(tiny(*QUICK, *CARTPOLE, "run_dir=calls")) as trainer:
        trainer.envs.set_attr("gravity", 9.0)
        trainer.envs.call("get_wrapper_attr", "gravity")
        trainer.step()
    actor = "model.actor=their_code.py:Actor"
    callback = ("callbacks.count.id=their_code.py:Counter", "callbacks.count.kwargs.note=a")
    trained(*QUICK, *TAG, actor, *callback, "env.id=their_code.py:Tag", "run_dir=code")
    trained(*QUICK, *TAG, actor, "run_dir=preset")  # it names the one model that anyone's run may
    renamed = {"their_code.py:Actor": "mappo:SmaxActor", '"their_code.py"': '"mappo"'}
    StoredFolder("preset").replace_text("preset", renamed)
    assert main([*SWEEP, "--episodes", "1", "--out", "sweep"]) == 0


def command(*words):
    if (code := main([*words])) > 128:  # the command took a signal that was meant for pytest
        raise KeyboardInterrupt
    return code == 0


def and_again(run):
    """What a run signs for its new user must not include what a stranger put there."""
    mappo.Policy.load(run)
    return command("train", "--resume", run, steps(3), "compile=false")


def resume_in_python():
    mappo.Trainer.resume("theirs", steps(2), "compile=false").train(progress=False)
    return bool(mappo.evaluate("theirs", episodes=1))


def unfinished_sweep():
    for path in Path("theirs").glob("*/score.json"):
        path.unlink()
    return command(*SWEEP, "--episodes", "1", "--out", "theirs")


def checkpoint():
    return str(max(Path("theirs/checkpoints").glob("step-*")))


NEW = ("theirs", "compile=false", "run_dir=mine")
NO_LEAGUE = ("league.past=0", "league.others={}")
ONE = ("--episodes", "1")
# By family, each action. It returns whether it went to its end.
ACTIONS = {
    "new run": {
        "train": lambda: command("train", "theirs", "compile=false"),
        "train twice": lambda: command("train", *NEW) and and_again("mine"),
        "inspect": lambda: command("inspect", *NEW),
    },
    "resume": {
        "--resume": lambda: (
            command("train", "--resume", "theirs", steps(2), "compile=false")
            and and_again("theirs")
        ),
        "Trainer.resume": resume_in_python,
    },
    "play": {
        "eval": lambda: command("eval", "theirs", *ONE),
        "eval a checkpoint": lambda: command("eval", checkpoint(), *ONE),
        "evaluate": lambda: mappo.evaluate("theirs", episodes=1),
        "Policy.load": lambda: mappo.Policy.load("theirs"),
        "evaluate a policy": lambda: mappo.evaluate(mappo.Policy.load("theirs"), *TAG, episodes=1),
        "tournament": lambda: command("tournament", "theirs", "random", *ONE),
        "fixed": lambda: command("train", *MINE, "fixed.agent=theirs"),
        "league.others": lambda: command(
            "train", *MINE, "league.past=0.5", "league.others.x=theirs"
        ),
        "init_from": lambda: command("train", *MINE, "init_from=theirs"),
    },
    "report": {"report": lambda: command("report", "theirs", "--out", "mine")},
    "their opponent": {
        "with fixed": lambda: command("train", *NEW, *NO_LEAGUE, "fixed.adversary=their_model"),
        "with league.others": lambda: command("train", *NEW, "league.others.x=their_model"),
    },
    "sweep": {"sweep again": lambda: command(*SWEEP, *ONE, "--out", "theirs")},
    # Each of these takes seconds, since it starts a process or traces a model.
    "slow": {
        "export": lambda: command("export", "theirs", "mine"),
        "sweep": lambda: command(*SWEEP[:1], *NEW[:2], *SWEEP[-2:], *ONE, "--out", "mine"),
    },
    "slow sweep": {"finish the sweep": unfinished_sweep},
}
SHARES = {"new run": 3, "resume": 3, "play": 4, "report": 1}  # of the groups, in a sample
RUNS = ("league", "python", "opponent", "calls", "code", "preset")
CASES = [
    *((run, family) for run in RUNS for family in SHARES),
    *(("league", "their opponent"), ("league", "slow")),
    *(("sweep", "sweep"), ("sweep", "report"), ("sweep", "slow sweep")),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("stranger")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("XDG_STATE_HOME", str(home / "their key"))
        patch.setenv("MARKER_FILE", str(home / "touched"))
        patch.setattr(sys, "path", sys.path.copy())
        make_their_folders()
    forget_modules(home)
    return {name: StoredFolder(home / name) for name in (*RUNS, "sweep")}


def forget_modules(folder):
    for name, module in sys.modules.copy().items():
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


class Watch:
    """Notices if marked code runs, a marked attribute is read, or a marked path is looked at."""

    def __init__(self, patch):
        self.home = Path.cwd()
        self.outside, self.file = self.home / "outside", self.home / "touched"
        self.outside.mkdir()
        for path in (self.outside / "marked.py", self.home / "marked.py", Path("their_code.py")):
            path.write_text(THEIR_CODE)
        far = "../" * 20 + str(self.outside).lstrip("/")  # which leads there from anywhere
        self.markers = [f"{far}/marked.py:marked", "marked:marked", "marked"]

        self.seen = []
        patch.delitem(sys.modules, "marked", raising=False)  # another test's would hide an import
        patch.setenv("MARKER_FILE", str(self.file))
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # for a sweep's job that is told to compile
        patch.setattr(sys, "path", sys.path.copy())
        for owner in (gymnasium.Env, Lockstep):
            attribute = property(self._used, self._used)
            patch.setattr(owner, "marked", attribute, raising=False)
        for name in ("stat", "lstat", "open", "mkdir", "listdir", "scandir", "replace", "unlink"):
            patch.setattr(os, name, self._watched(getattr(os, name)))
        for module in (io, builtins):
            patch.setattr(module, "open", self._watched(module.open))

    def _used(self, *arguments):
        self.seen.append("the attribute was used")

    def _watched(self, function):
        def watched(*arguments, **keywords):
            for x in arguments[:2]:
                if isinstance(x, str | Path) and f"{os.path.abspath(x)}/".startswith(
                    f"{self.outside}/"
                ):
                    self.seen.append(f"{function.__name__}({x})")
            return function(*arguments, **keywords)

        return watched

    def during(self, action):
        """Whether the action went to its end, and what it did with a marker."""
        self.seen.clear()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            try:
                ended = bool(action())
            except Exception:
                ended = False
        seen = self.seen.copy()
        seen += [f"{x} was made" for x in os.listdir(self.outside) if x != "marked.py"]
        if self.file.exists():
            seen += self.file.read_text().splitlines()
            self.file.unlink()
        if seen:
            forget_modules(self.home)
            shutil.rmtree(self.outside)
            self.outside.mkdir()
            (self.outside / "marked.py").write_text(THEIR_CODE)
        for folder in ("mine", "runs"):
            shutil.rmtree(self.home / folder, ignore_errors=True)
        return ended, seen


@pytest.fixture
def watch(folders, scratch_folder, monkeypatch):
    folders["code"].write("their_model")
    watch = Watch(monkeypatch)
    yield watch
    forget_modules(watch.home)


def search(watch, folder, action, fields, marker, *, only=None, split=False):
    """Forges all fields at once. An action that stops early may not have come to some of them."""
    folder.write("theirs", fields, marker, only)
    ended, seen = watch.during(action)
    found = []
    if len(fields) > 1 and (seen or (split and not ended)):
        for half in (fields[: len(fields) // 2], fields[len(fields) // 2 :]):
            found += search(watch, folder, action, half, marker, only=only, split=split)
    return found or [f"{fields[0]} (of {len(fields)}) = {marker!r:.30}: {x}" for x in seen[:1]]


def takes_text(field, value):
    """Whether no check of types will refuse a marker here."""
    if field.part == "key":
        return False
    if field.document != "config":
        return value is None or isinstance(value, str) or value in ([], {})
    text = {"value": "a", "entry": {"added": "a"} if isinstance(value, dict) else ["a"]}[field.part]
    try:
        mappo.Config(**{".".join(x for x in field.path if isinstance(x, str)): text})
    except mappo.UsageError:
        return False
    return True


@cache
def groups_of(folder, first):
    """By kind and place, the fields to forge together. `first` stands for all runs where alike."""
    groups = defaultdict(list)
    for field, value in folder.values.items():
        is_text, is_new = takes_text(field, value), field not in first.values
        alike = folder is not first and not is_new and first.values[field] == value
        if alike and not (is_text and field.path[:1] == ("env",)):  # which each API reads its way
            continue
        if value is False:
            groups["flag", field.document].append(field)
        if not is_text:
            groups["other", field.document].append(field)
        elif field.document == "config":
            groups["setting", field].append(field)
        else:
            section = field.path[:2] if field.document == "safetensors" else ()
            groups["new text" if is_new else "text", field.document, *section].append(field)
    return groups


def every_trial(groups, family, texts, rng):
    for (kind, *_), fields in groups.items():
        if family == "their opponent" and kind != "flag":
            continue
        markers = {"flag": [True], "other": rng.sample(texts, 1)}.get(kind, texts)
        edited = (None, "config.yaml") if kind == "setting" else (None,)
        for marker, only in product(markers, edited):
            action = rng.choice([*ACTIONS[family]])
            yield fields, marker, action, only, not family.startswith("slow")


def some_trials(groups, family, texts, rng):
    """Each group goes to one family. What only one kind of run stores gets every marker."""
    for key, fields in groups.items():
        kind, markers = key[0], []
        if kind == "flag":
            markers = [True] if family in ("their opponent", "sweep", *dealt(key)) else []
        elif kind == "new text" and family in ("resume", "play", "sweep"):
            markers = texts
        elif family not in SHARES or [family] == dealt(key):
            markers = [] if family == "their opponent" else rng.sample(texts, 1)
        for marker in markers:
            split = family == "their opponent" or (kind, family) == ("new text", "resume")
            yield fields, marker, rng.choice([*ACTIONS[family]]), None, split


def dealt(key):
    return random.Random(f"{SEED} {key}").choices([*SHARES], SHARES.values())


@pytest.mark.parametrize(("name", "family"), CASES)
def test_no_marker_is_acted_on(name, family, folders, watch, request):
    exhaustive, rng = request.config.getoption("--exhaustive"), random.Random(f"{SEED} {family}")
    folder, groups = folders[name], groups_of(folders[name], folders[RUNS[0]])
    trials = [*(every_trial if exhaustive else some_trials)(groups, family, watch.markers, rng)]
    if family.startswith("slow"):
        trials = rng.sample(trials, min(len(trials), 12 if exhaustive else 1))
    found = []
    for fields, marker, label, only, split in trials:
        action = ACTIONS[family][label]
        findings = search(watch, folder, action, fields, marker, only=only, split=split)
        found += [f"{label}: {finding}" for finding in findings]
    assert not found, "\n".join(found)


def test_each_action_goes_to_its_end_in_a_run_that_is_not_forged(folders, watch):
    """Or else it would show nothing."""
    for family in SHARES:
        for label, action in ACTIONS[family].items():
            folders[RUNS[0]].write("theirs")
            assert watch.during(action) == (True, []), label


@pytest.mark.parametrize(
    ("name", "key", "marker"),
    [("league", "model.actor", 1), ("league", "init_from", 0), ("python", "env.state_key", 2)],
)
def test_with_trust_each_marker_is_noticed(name, key, marker, folders, watch):
    folders[name].write("theirs", [Field("config", tuple(key.split(".")))], watch.markers[marker])
    assert watch.during(lambda: command("train", *NEW, "--trust"))[1]


@pytest.mark.parametrize(
    "words",
    [
        ("train", "--resume", ".", steps(2)),
        ("sweep", ".", "--seeds", "1", *ONE, "--out", "../mine"),
    ],
    ids=" ".join,
)
def test_no_process_imports_from_a_run_that_is_the_working_folder(words, folders, watch):
    folders["python"].write("theirs")
    for module in (*sys.stdlib_module_names, *packages_distributions(), "mappo", "mappo_envs"):
        if module.isidentifier():
            Path("theirs", f"{module}.py").write_text(TOUCH)
    os.chdir("theirs")
    assert watch.during(lambda: command(*words, "rollout.workers=1")) == (True, [])
