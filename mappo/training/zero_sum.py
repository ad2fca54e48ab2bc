"""What to tell the user of a zero-sum game in which all move at once."""

from mappo.config import Config

ADVICE = (
    "The rewards sum to zero, so plain self-play may go round in circles, and the return shows no "
    "progress. Set ppo.magnet=0.2 against the circles, and league.past=0.5 for a rating."
)


def needs_advice(config: Config, turn_based: bool) -> bool:
    return not (turn_based or config.ppo.magnet or config.league.past or config.fixed)
