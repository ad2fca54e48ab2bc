"""Writes down what a run is made of, and holds a resumed run to what it was made of."""

import re
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from mappo.config import Config
from mappo.config.keys import as_stored, from_yaml, is_frozen, opponents_named, was_set
from mappo.errors import UsageError, listing
from mappo.inference.players import EarlierRun
from mappo.models.networks import OwnModels
from mappo.run import sources, trust
from mappo.run.experiment import Experiment
from mappo.run.in_code import describe, fingerprint
from mappo.run.record import MANUAL as BY_HAND
from mappo.run.record import RESUMED as HISTORY
from mappo.run.repeat import repeat_notes
from mappo.run.resume import Origin, chosen_values
from mappo.system.imports import found_at, loaded_source, source_of
from mappo.training.build import RunParts

UNTIL = " until "  # in the record of what a resume has replaced
OTHERS = "league.others."
OPPONENTS = ("fixed.", OTHERS)
NOTES = (HISTORY, BY_HAND)  # start the keys of `in_code` that name no object


@dataclass(frozen=True)
class Makeup:
    experiment: Experiment
    auto: dict[str, object]  # the values that were chosen to fit the machine
    code: list[str]  # what the run may import beside the names in its config
    modules: dict[str, ModuleType]  # by the file or module that an import string names
    notes: list[str]

    def entries(self, config: Config, run: Path) -> dict[str, Any]:
        """For `run.json`."""
        found = {"in_code": self.experiment.in_code, "sources": self.experiment.sources}
        files = sources.places(self.modules, run)
        return {"auto": self.auto} | found | trust.signed_entries(self.code, files)

    def with_in_code(self, entries: dict[str, str]) -> "Makeup":
        in_code = self.experiment.in_code | entries
        return replace(self, experiment=replace(self.experiment, in_code=in_code))

    def same_files(self) -> AbstractContextManager[None]:
        """A block in which the run's import strings mean the files that they meant at its start."""
        return found_at(
            {k: Path(x["path"]) for k, x in sources.places(self.modules, Path()).items()}
        )


def take_stock(origin: Origin, config: Config, parts: RunParts, given: Mapping[str, Any]) -> Makeup:
    """Once the run's parts are built. Its notes name whatever differs from before a resume."""
    players = {name: parts.networks.players[name] for name in config.fixed}
    players |= {OTHERS + k: next(iter(x.values())) for k, x in parts.league_others.items()}
    opponents = {name: x.saved for name, x in players.items() if isinstance(x, EarlierRun)}
    code = [name for x in opponents.values() for name in x.description["code"].values() if name]
    named = map(source_of, [*trust.named_code(config).values(), *code])
    modules = {source: module for source in named if (module := loaded_source(source))}
    homes = {
        k: sys.modules.get(getattr(getattr(x, "func", x), "__module__", ""))
        for k, x in given.items()
    }
    for role, name in parts.policy_code.items():
        code += [name] * (name in trust.named_code(config).values())
        if (home := homes.get(f"model.{role}")) and _can_be_imported(name, home):
            code.append(name)
            modules[source_of(name)] = home

    checksums = sources.checksums([*modules.values(), *filter(None, homes.values())])
    checksums |= {_opponent_key(name): x.checksum for name, x in opponents.items()}
    checksums |= {key: found for key, x in given.items() if (found := fingerprint(x))}
    in_code, notes = {key: describe(x) for key, x in given.items()}, list[str]()
    if origin.checkpoint:
        in_code |= {key: text for key, text in _earlier(origin).items() if key.startswith(BY_HAND)}
    if origin.run:
        in_code = _carried_on(origin, in_code, checksums, notes)
        before = origin.experiment.sources if origin.experiment else {}
        changed = [x for x in sources.changed(before, checksums) if not x.startswith(OPPONENTS)]
        notes += [sources.change_text(name, origin.run) for name in changed]
        if steps := origin.checkpoint and origin.checkpoint.counters.env_steps:
            checksums |= {f"{name}{UNTIL}{steps:,} steps": before[name] for name in changed}
        checksums |= {name: x for name, x in before.items() if UNTIL in name}
    else:
        notes += repeat_notes(origin.config, given)
    stored = as_stored(config).to_yaml()
    experiment = Experiment(stored, in_code, checksums, opponents)
    return Makeup(
        experiment,
        chosen_values(origin.config, config),
        trust.vouched_claims(config, code),
        modules,
        notes,
    )


def given_in_code(
    origin: Origin, env: object, own: OwnModels, callbacks: Mapping[str, Any]
) -> dict[str, Any]:
    """The objects that the caller passed, by key. Refuses a resume that lacks one of the run's."""
    given = {"env": env} | {f"model.{role}": maker for role, maker in own.common.items()}
    given |= {f"callbacks.{name}": x for name, x in callbacks.items()}
    given = {key: x for key, x in given.items() if x is not None}
    _refuse_unknown_drops(origin)
    for key, text in _earlier(origin).items():
        kind, _, role = key.partition(".")
        instead = key if kind == "model" else f"{key}.id"
        if key in given or key.startswith(NOTES) or was_set(origin.config, instead):
            continue
        argument = role if kind == "model" else kind
        without = f" To go on without it, add {key}=null." if kind == "callbacks" else ""
        raise UsageError(
            f"{origin.run} was given {text} in code, and needs it again. Pass it, as in "
            f"Trainer.resume(run, {argument}=...), or name it with {instead}=FILE.py:NAME.{without}"
        )
    return given


def _refuse_unknown_drops(origin: Origin) -> None:
    """With a misspelt `callbacks.NAME=null`, a resume would go on with the callback."""
    if not origin.record:
        return
    keys = [*_earlier(origin), *(origin.experiment.in_code if origin.experiment else ())]
    keys = [key.removeprefix(HISTORY) for key in keys]
    known = {key.removeprefix("callbacks.") for key in keys if key.startswith("callbacks.")}
    known |= origin.record.written.callbacks.keys()
    for name, entry in origin.config.callbacks.items():
        if entry is None and name not in known:
            has = f"Its callbacks are {listing(sorted(known))}." if known else "It has none."
            raise UsageError(f"callbacks.{name}=null: {origin.run} has no such callback. {has}")


def _opponent_key(name: str) -> str:
    return name if name.startswith(OTHERS) else f"fixed.{name}"


def _earlier(origin: Origin) -> dict[str, str]:
    """`run.json` is the newer of the two, as a resume writes it before the next checkpoint."""
    return (origin.record.in_code or {}) if origin.record else {}


def _carried_on(
    origin: Origin, now: dict[str, str], checksums: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """The run's `in_code` after this resume, with a mark of each change that a report must see."""
    if not (origin.checkpoint and origin.experiment and origin.checkpoint.counters.updates):
        return now  # an older run does not say, and one without an update starts over
    found = {key: text for key, text in _earlier(origin).items() if key.startswith(HISTORY)}
    earlier, steps = origin.experiment, origin.checkpoint.counters.env_steps
    had = _parts(from_yaml(earlier.config), earlier.in_code, earlier.sources)
    has = _parts(origin.config, now, checksums)
    for key in sorted(had.keys() | has.keys()):
        before, after = had.get(key, "nothing"), has.get(key, "nothing")
        # What moves between code and the config is known by its name alone.
        moved = (key in now) != (key in earlier.in_code)
        if before != after and not (moved and before.partition("(")[0] == after.partition("(")[0]):
            found[HISTORY + key] = f"{before}{UNTIL}{steps:,} steps"
            notes.append(f"{key} was {before}, and is now {after}. Reports will say so.")
    trained = from_yaml(origin.experiment.config)
    for name in trained.per_group | origin.config.per_group:
        if (was := is_frozen(trained, name)) != is_frozen(origin.config, name):
            key = f"{HISTORY}per_group.{name}.frozen"
            change = f"{was} until {steps:,} steps".lower()
            found[key] = f"{found[key]}, {change}" if key in found else change
    return now | found


def _parts(
    config: Config, in_code: Mapping[str, str], checksums: Mapping[str, str]
) -> dict[str, str]:
    """The environment, models, callbacks and opponents, each by what it is and not by its file."""
    named = {k.removesuffix(".id"): x for k, x in trust.named_code(config).items()}
    named |= {"env": config.env.id} if config.env.id else {}
    named |= opponents_named(config)
    found = {k: x.rpartition(":")[2] for k, x in named.items()}
    found |= {k: f"the policy {x[:8]}" for k, x in checksums.items() if k.startswith(OPPONENTS)}
    return found | {key: text for key, text in in_code.items() if not key.startswith(NOTES)}


def _can_be_imported(name: str, home: ModuleType) -> bool:
    """Importing a script that has no guard would start its training again."""
    if "<" in name or home.__name__ != "__main__":
        return "<" not in name
    file = Path(getattr(home, "__file__", ""))
    return file.is_file() and bool(re.search(rb"__name__\s*==\s*.__main__", file.read_bytes()))
