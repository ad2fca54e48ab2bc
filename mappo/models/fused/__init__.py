"""Hand-written backward passes. Each has a plain version that `replay=off` runs."""
