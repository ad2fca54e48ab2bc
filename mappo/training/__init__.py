"""From a config to a running loop: plan, build, restore, and evaluate on the way."""
