"""The arguments that give each task short episodes."""

LIMITS = {"warehouse": "max_steps", "foraging": "max_episode_steps"}


def lasting(name, steps):
    return {"delay": steps - 1} if name == "recall" else {LIMITS.get(name, "max_cycles"): steps}
