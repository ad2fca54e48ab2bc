"""Checks that a user's model gets before training."""
