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


# Of `small_trainer`, whose numbers must not move when the defaults are tuned.
SETTINGS = {
    "seed": 0,
    "device": "cpu",
    "threads": 1,
    "cpu_tapes": False,  # they give the same bits, and recording them takes longer than these runs
    "rollout.envs": 4,
    "rollout.length": 8,
    "rollout.workers": 0,
    "model.hidden": [16],
    "model.activation": "tanh",
    "model.layer_norm": False,
    "model.head_gain": 0.01,
    "model.log_std": -0.5,
    "model.memory_size": 8,
    "model.chunk": 5,
    "ppo.optimizer": "adam",
    "ppo.lr": 0.01,
    "ppo.lr_kl": None,
    "ppo.critic_share": 1,
    "ppo.magnet": 0,
    "ppo.lr_schedule": "constant",
    "ppo.gamma": 0.9,
    "ppo.gae_lambda": 0.9,
    "ppo.epochs": 2,
    "ppo.minibatches": 1,
    "ppo.clip": 0.2,
    "ppo.entropy": 0.01,
    "ppo.entropy_final": None,
    "ppo.target_kl": None,
    "ppo.value_clip": None,
    "ppo.huber_delta": None,
}


FROZEN = {"ppo.lr": 1e-30, "ppo.epochs": 1}  # goes through the update, and moves no weight


RAW = {"ppo.normalize_values": False, "ppo.normalize_advantages": False}


def small_trainer(env, *settings, **parts):
    """`env` is an id or a factory. `settings` are mappings of dotted keys, or override words."""
    config = Config(**SETTINGS).replace(*settings)
    if isinstance(env, str):
        return Trainer(config.replace({"env.id": env}), **parts)
    return Trainer(config, env=env, **parts)


def default_trainer(env, *settings, **parts):
    """The shipped defaults, on a rollout that is just large enough to be shared among threads."""
    small = {"seed": 0, "device": "cpu", "threads": 2, "rollout.envs": 48, "rollout.length": 8}
    named = isinstance(env, str)
    config = Config(**small, env={"id": env if named else None}).replace(*settings)
    return Trainer(config, env=None if named else env, **parts)
