"""Batched tensor tasks. They use only the public protocol, as a task of your own would."""
