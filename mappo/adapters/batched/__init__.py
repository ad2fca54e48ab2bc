"""Environments that are batched already: tensor tasks and VMAS."""
