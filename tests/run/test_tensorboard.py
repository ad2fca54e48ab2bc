"""What TensorBoard shows of runs, read through its own plugins, and logs with gaps."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from mappo import Config, MappoWarning, Trainer
from mappo.run.checkpoints import Counters
from mappo.run.metrics import MetricsLog
from tests.support.runs import events, logged, resume
from tests.support.stored import rows
from tests.support.trainers import UPDATE, steps, trained

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")


def board():
    runs = EventMultiplexer().AddRunsFromDirectory(".").Reload()
    return TBContext(data_provider=MultiplexerDataProvider(runs, "."))


def table(**column):
    """The HParams table's keys and metrics by run, sorted or filtered by one column."""
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(), slice_size=99, col_params=[column] * bool(column)
    )
    context = backend_context.Context(board())
    found = list_session_groups.Handler(RequestContext(), context, "", request).run()
    return {
        run.name: (
            {k: getattr(x, x.WhichOneof("kind")) for k, x in run.hparams.items()},
            {x.name.tag: x.value for x in run.metric_values},
        )
        for run in found.session_groups
    }


def opened(config=None, counters=None, **record):
    Path("run").mkdir(exist_ok=True)
    Path("run/run.json").write_text(json.dumps(record))
    return MetricsLog(SimpleNamespace(path=Path("run")), counters or Counters(), config or Config())


def test_runs_with_different_keys_share_a_table_that_follows_a_resume():
    trained("run_dir=a")
    other = ("ppo.target_kl=0.5", "env.kwargs.N=2", "eval.every_steps=1000", "eval.episodes=1")
    trained("run_dir=b", *other)
    assert resume(steps(8), run="a") == 0
    (a, a_scores), (b, b_scores) = table().values()
    assert (a["steps"], b["steps"], b["env.kwargs.N"]) == (8 * UPDATE, 4 * UPDATE, 2)
    assert "env.kwargs.N" not in a and a["model.hidden"] == "[8]"
    assert a_scores["Scores/return/agent"] == pytest.approx(rows("a")[-1]["return/agent"])
    assert b_scores["Scores/eval/return/agent"] == pytest.approx(rows("b")[-1]["eval/return/agent"])
    assert [*b_scores][:2] == ["Scores/eval/return/agent", "Scores/return/agent"]
    assert [*table(hparam="ppo.target_kl", order="ORDER_ASC")] == ["b", "a"]
    assert [*table(hparam="ppo.target_kl", filter_discrete=["0.5"])] == ["b"]


def test_callbacks_and_code_are_columns():
    config = Config.load("callbacks.bonus.id=f.py:Bonus", "callbacks.bonus.kwargs.scale.of=0.5")
    log = opened(config, in_code={"model.actor": "mine.Actor"})
    log.write({"env_steps": 1, "seconds": 1.0, "final/won": 0.25, "eval/final/won": 0.5})
    log.close()
    keys, scores = table()["run"]
    assert (keys["callbacks"], keys["callbacks.bonus.kwargs.scale.of"]) == ("[bonus]", 0.5)
    assert (keys["in_code"], keys["in_code.model.actor"]) == ("[model.actor]", "mine.Actor")
    assert (scores["Scores/final/won"], scores["Scores/eval/final/won"]) == (0.25, 0.5)


def test_every_chart_of_the_layout_has_a_curve():
    league = ("env.id=mappo/tag", "env.kwargs.max_cycles=3", "league.past=0.5")
    trained(*league, callbacks=[lambda _, metrics: metrics.update({"final/won": 1})])
    layout = json.loads(CustomScalarsPlugin(board()).layout_impl(RequestContext(), ""))
    patterns = [x["multiline"]["tag"][0] for part in layout["category"] for x in part["chart"]]
    assert patterns and all(any(re.match(x, name) for name in rows()[-1]) for x in patterns)


@pytest.mark.parametrize(
    ("kept", "named"),
    [
        (None, "4 of the run's 4 updates: steps 1 to 112"),
        ([0, 1], "2 of the run's 4 updates: steps 57 to 112"),
        ([1, 3], "2 of the run's 4 updates: steps 1 to 28, 57 to 84"),
    ],
    ids=["missing", "cut", "gaps"],
)
def test_lost_lines_are_named_and_tensorboard_keeps_them(kept, named):
    trained()
    log, before = Path("run/metrics.jsonl"), events().Scalars("entropy/agent")
    lines = log.read_text().splitlines(keepends=True)
    log.unlink()
    if kept:
        log.write_text("".join(lines[i] for i in kept) + lines[2][:50])
    with pytest.warns(MappoWarning, match=rf"metrics.jsonl lacks {named}\."):
        Trainer.resume("run", steps(5)).train(progress=False)
    with pytest.warns(MappoWarning, match="lacks"):
        Trainer.resume("run", steps(6)).train(progress=False)
    after = events().Scalars("entropy/agent")
    assert [event.step // UPDATE for event in after] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in after[:4]] == [event.value for event in before]
    assert logged() == [*(i + 1 for i in kept or ()), 5, 6]


def test_a_resume_neither_deletes_nor_replaces_the_events_as_windows_would_not_let_it():
    opened().close()
    (path,) = Path("run").glob("events.*")
    with path.open("rb") as held:
        opened().close()
        assert os.path.samestat(os.fstat(held.fileno()), path.stat())


def test_more_ranks_after_a_resume_are_no_gap():
    log = opened()
    for step in (10, 20, 30, 50, 70, 110, 130):
        log.write({"env_steps": step, "seconds": 1.0})
    log.close()
    with pytest.warns(MappoWarning, match=r"steps 71 to 90\."):
        opened(counters=Counters(8, 130)).close()


@pytest.mark.parametrize("tail", [b"\xff" * 30, b"\0" * 64, b"\5" + b"\0" * 11 + b"\xff" * 9])
def test_torn_and_doubled_events_are_mended(tail):
    log = opened()
    log.write({"env_steps": 10, "seconds": 1.0})
    log.close()
    (old,) = Path("run").glob("events.*")
    Path("run/events.out.tfevents.1.mappo").write_bytes(old.read_bytes() + tail)
    Path("run/metrics.jsonl").unlink()
    with pytest.warns(MappoWarning, match="steps 1 to 10"):
        opened(counters=Counters(1, 10)).close()
    assert [event.step for event in events().Scalars("seconds")] == [10]


def test_a_tensorboard_that_is_open_follows_a_resume():
    trained(steps(2))
    watching = plugin_event_accumulator.EventAccumulator("run").Reload()
    assert resume(steps(4)) == 0
    shown = [event.step // UPDATE for event in watching.Reload().Tensors("lr")]
    assert shown == [1, 2, 3, 4]
