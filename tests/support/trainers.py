"""The tiny trainer: the shipped defaults, at a few milliseconds per update."""

from mappo import Config, Trainer

# Episodes of 25 steps do not end with rollouts of 7, and chunks do not fill them.
UPDATE = 28  # steps
TINY = (
    *("env.id=mappo/spread", "rollout.envs=4", "rollout.length=7", "seed=3", "threads=1"),
    *("device=cpu", "model.hidden=[8]", "ppo.epochs=1", "ppo.minibatches=2", "run_dir=run"),
    f"steps={4 * UPDATE}",
)


def steps(updates):
    return f"steps={updates * UPDATE}"


def tiny(*words):
    return Config.load(*TINY, *words)


def trained(*words, **code):
    trainer = Trainer(tiny(*words), **code)
    trainer.train(progress=False)
    return trainer
