"""`mappo eval`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mappo.cli.terminal import Parser, complain, printing_to_stderr, say, table
from mappo.config import parse_overrides
from mappo.inference.eval_config import episode_count
from mappo.studies.text import counted

if TYPE_CHECKING:
    from mappo.inference.evaluation import Evaluation

KEYS = (
    ("env.id=ID env.kwargs.NAME=VALUE", "another environment with the same spaces"),
    ("env.metrics=[KEY]", "also show these keys of the infos at an episode's last step"),
    ("fixed.NAME=PLAYER", "a group or agent plays as: random, a run, module:callable"),
    ("fixed.NAME=null", "the policy plays for one that the run had fixed"),
    ("groups=...", "the run's by default, or auto where those do not fit"),
    ("device=cuda", "cpu by default, whatever the run used"),
)


def run(words: list[str]) -> None:
    parser = Parser(
        "eval",
        "RUN [options] [key=value ...]",
        "Play whole episodes, and show each group's return per agent with its 95% interval.",
        f"keys:\n{table(KEYS)}",
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, a policy file or a checkpoint")
    parser.add_argument("--episodes", type=float, default=100, metavar="N", help="100 by default")
    parser.add_argument("--sample", action="store_true", help="sample actions; greedy by default")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="0 by default")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.add_argument("--video", metavar="OUT", help="write one episode as a .gif or an .mp4")
    parser.add_argument("--trust", action="store_true", help="let the run import the code it names")
    flags, words = parser.parse_known_args(words)
    parse_overrides(words)
    flags.episodes = episode_count(flags.episodes)

    with printing_to_stderr():
        from mappo.inference.evaluation import evaluate

        options = ("episodes", "sample", "seed", "video", "trust")
        result = evaluate(flags.run, *words, **{name: getattr(flags, name) for name in options})
    say(json.dumps(_document(result, flags)) if flags.json else _text(result, flags))
    if not flags.sample and (reason := _trained_to_mix(flags.run) or _zero_sum(result)):
        complain(
            f"warning: Actions were greedy, but {reason}. The best policy may then be a mixed one, "
            "whose likeliest actions alone are easy to exploit. Add --sample to play it as it was "
            "trained."
        )


def _trained_to_mix(word: str) -> str | None:
    from mappo.config.keys import for_group
    from mappo.run.policy_file import run_around
    from mappo.run.record import RunRecord

    if not (folder := run_around(Path(word).expanduser())):
        return None
    config = RunRecord.read(folder).written
    groups = (for_group(config, name) for name in config.per_group)
    keys = {
        "ppo.magnet": any(each.ppo.magnet for each in (config, *groups)),
        "league.past": config.league.past,
        "eval.sample=true": config.eval.sample,
    }
    found = " and ".join(key for key, is_set in keys.items() if is_set)
    return f"the run has {found}" if found else None


def _zero_sum(result: "Evaluation") -> str | None:
    """By the environment's word, or as the returns cancel over the agents or over the groups."""
    from mappo.spec import cancel_out

    sizes = [len(result.lineup.spec.groups[name].agents) for name in result.scores]
    means = list(zip(*(score.returns for score in result.scores.values()), strict=False))
    sums = [[size * x for size, x in zip(sizes, episode, strict=True)] for episode in means]
    if result.lineup.source.zero_sum or cancel_out(sums) or cancel_out(means):
        return "this is a zero-sum game"
    return None


def _document(result: "Evaluation", flags: Namespace) -> dict[str, Any]:
    lineup = result.lineup
    groups = {
        name: {
            "agents": [str(agent) for agent in lineup.spec.groups[name].agents],
            "player": lineup.fixed.get(name, "policy"),
            **asdict(score),
        }
        for name, score in result.scores.items()
    }
    settings = {name: getattr(flags, name) for name in ("run", "episodes", "sample", "seed")}
    return {"format": 1, **settings, "env": lineup.env_id, "groups": groups, "final": result.final}


def _text(result: "Evaluation", flags: Namespace) -> str:
    from mappo.errors import listing

    lineup = result.lineup
    rows = [("group", "player", "return", "95% interval", "length", "agents")]
    for name, score in result.scores.items():
        interval = "-" if score.low is None else f"{score.low:,.3f} to {score.high:,.3f}"
        numbers = (f"{score.mean:,.3f}", interval, f"{score.length:,.1f}")
        agents = listing(lineup.spec.groups[name].agents, most=3)
        rows.append((name, lineup.fixed.get(name, "policy"), *numbers, agents))
    episodes = counted(flags.episodes, "episode")
    manner = "sampled" if flags.sample else "greedy"
    lines = [f"{episodes} of {lineup.env_id}, {manner} actions, seed {flags.seed}", table(rows)]
    if result.final:
        means = [(name, f"{mean:,.6g}") for name, mean in result.final.items()]
        lines += ["", table([("metric", "mean at an episode's last step"), *means])]
    return "\n".join(lines + ([f"Wrote {flags.video}."] if flags.video else []))
