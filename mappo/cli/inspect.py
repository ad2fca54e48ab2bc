"""`mappo inspect`."""

from mappo.cli.terminal import Parser, say, table
from mappo.config import Config, presets
from mappo.errors import UsageError


def run(words: list[str]) -> None:
    parser = Parser(
        "inspect",
        "[PRESET | FILE.yaml] [key=value ...]",
        "Show what `mappo train` would do with these words, and check the environment against its\n"
        "spaces. It trains nothing and writes nothing.",
        f"presets:\n{table(presets().items())}\n\n`mappo train --help` lists the keys.",
    )
    parser.add_argument("--trust", action="store_true", help="let another's run import its code")
    flags, words = parser.parse_known_args(words)
    config = Config.load(*words).replace({"trust": True} if flags.trust else {})

    from mappo.cli.inspect_text import inspection_text, random_play_text
    from mappo.diagnostics.model_shapes import inspect
    from mappo.diagnostics.random_play import play_randomly
    from mappo.models.networks import OwnModels
    from mappo.training.build import build_parts
    from mappo.training.warm_start import warm_start

    parts = build_parts(config, None, OwnModels())
    say(inspection_text(parts, inspect(config, parts)))
    if config.init_from:
        notes = warm_start(parts.networks, config.init_from) or ["Every network fits."]
        say("\n".join([f"\nWarm start from {config.init_from}", *(f"  {x}" for x in notes)]))
    found = play_randomly(config.env, parts.source)
    say(f"\n{random_play_text(found)}")
    if errors := [finding for finding in found.findings.values() if finding.fatal]:
        raise UsageError(f"Fix the environment before training on it, first {errors[0].where}.")
