"""Whether a config starts a new run, or continues the one that it started before."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from mappo.config import Config
from mappo.config.flat import differences, inherited, role_of, settings, value_text
from mappo.config.keys import file_of, of_run, opponents_named, revised, was_set
from mappo.config.roles import Role
from mappo.errors import UsageError, listing, warn
from mappo.run import trust
from mappo.run.folder import RUNS, holds_run, refuse_existing
from mappo.run.jobs import JobMark, left_by, take_run
from mappo.run.record import RunRecord
from mappo.run.resume import HORIZON, Origin, reopen
from mappo.system.attempts import Attempt
from mappo.system.ranks import Ranks

NOT_THERE = "This one does not go on there. If it should, use --resume, or run_dir with --continue."


@contextmanager
def start(
    config: Config,
    continue_run: bool | Literal["auto"],
    ranks: Ranks,
    program: Callable[[], object] = tuple,
) -> Iterator[Origin]:
    """`program` describes whatever else the command consists of, beside its config."""
    if continue_run not in (True, False, "auto"):
        raise UsageError(f"continue_run must be True, False or 'auto', but is {continue_run!r}.")
    if continue_run is True and not config.run_dir:
        raise UsageError("To continue a run, say which: add run_dir=DIR. It need not exist yet.")
    ranks.take_gpu(config.device)  # from which NCCL sends
    attempt = Attempt.current(ranks) if continue_run else None
    mark = JobMark.of([_texts(config), program()], attempt) if attempt else None
    run = ranks.gather(None if ranks.rank else _earlier_run(config, continue_run is True, mark))[0]
    if run is None:
        refuse_existing(config.run_dir)
        yield Origin(config, asked=config, job=mark)
        return
    with reopen(run, partial(_continued_config, config), ranks) as origin:
        is_marked = origin.job and origin.job.attempts[-1] == attempt
        yield replace(origin, continued=True, job=origin.job if is_marked else mark)


def asked_values(asked: Config, resolved: Config) -> dict[str, str]:
    """By key, what was asked for where the run has put something else, as it does for `auto`."""
    ours, theirs = _texts(asked), _texts(resolved)
    if asked.schedule_steps == asked.steps and file_of(asked) and not was_set(asked, HORIZON):
        ours[HORIZON] = "null"  # as in a run's config.yaml, where it only repeats steps
    return {key: text for key, text in ours.items() if theirs.get(key, text) != text}


def _earlier_run(config: Config, always: bool, mark: JobMark | None) -> Path | None:
    named = Path(os.path.expanduser(config.run_dir)) if config.run_dir else None
    left = left_by(mark.attempts[-1], [named] if named else RUNS.glob("*")) if mark else {}
    if own := mark and take_run(mark, left):
        return own
    if always and named:
        return named if holds_run(named) else None
    if left:
        others = listing(sorted(map(str, left)))
        warn([f"This job was started again, but other commands began {others}. {NOT_THERE}"])
    return None


def _continued_config(config: Config, record: RunRecord) -> Config:
    """`config`, with what the run chose for each key that still asks for the same."""
    stored, now = settings(record.current_config()), _texts(config)
    asked = record.asked
    if asked is None:  # an earlier release made it
        asked = {key: "null" if role_of(key) & Role.DERIVED else "auto" for key in now}
        asked |= {key: "auto" for key, text in now.items() if text == "auto"}
    chosen = {k: stored[k] for k, text in asked.items() if now.get(k) == text and k in stored}
    continued = revised(config, chosen)
    # Code that the user has just named needs no trust. An opponent's weights stay the run's own.
    held = opponents_named(config).keys() - trust.named_code(config).keys()
    named = {key for key, x in settings(config, Role.CODE).items() if x} - held
    words = named | set(differences(record.written, continued))
    words -= chosen.keys() | inherited(config).keys()
    own = {key: x for key, x in settings(config).items() if key in words}
    return revised(of_run(continued, record.folder, own), {"trust": config.trust})


def _texts(config: Config) -> dict[str, str]:
    """Of all keys but those that fit it to a machine, since a job may come back on another."""
    machine = settings(config, Role.MACHINE)
    return {k: value_text(x) for k, x in settings(config).items() if k not in machine}
