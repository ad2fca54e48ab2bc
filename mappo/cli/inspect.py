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
    config = Config.load(*parser.parse_known_args(words)[1])

    from mappo.assembly import assemble
    from mappo.audit import audit
    from mappo.cli.anatomy import audit_text, inspection_text
    from mappo.inspection import inspect
    from mappo.models.networks import OwnModels

    parts = assemble(config, None, OwnModels())
    say(inspection_text(parts, inspect(config, parts)))
    found = audit(config.env, parts.source, parts.device)
    say(f"\n{audit_text(found)}")
    if errors := [breach for breach in found.breaches.values() if breach.fatal]:
        raise UsageError(f"Fix the environment before training on it, first {errors[0].where}.")
