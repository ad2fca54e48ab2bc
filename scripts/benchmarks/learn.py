"""Train a preset, and fail unless greedy play reaches a return: PRESET RETURN [key=value ...]."""

import json
import sys
import tempfile
from time import perf_counter

import mappo


def main(preset: str, least: str, *overrides: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        config = mappo.Config.load(preset, "seed=0", *overrides).replace({"run_dir": folder})
        trainer, began = mappo.Trainer(config), perf_counter()
        trainer.train(progress=False)
        speed = trainer.env_steps / (perf_counter() - began)
        result = mappo.evaluate(folder, f"device={config.device}", episodes=500, sample=False)
    (score,) = result.scores.values()
    print(json.dumps({"return": score.mean, "steps_per_second": speed}))
    return None if score.mean >= float(least) else f"The return is below {least}."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
