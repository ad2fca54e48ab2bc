"""Seeing which Python runs without replacing any of it, which would switch its replay off."""

import sys

REPLAYED = {"GroupPolicy.step", "ActorLearner.backward", "CriticLearner.backward", "Optimizer.step"}


def python_calls(trainer, names=REPLAYED):
    """Those of these functions whose Python runs in one more update."""
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_qualname))
    try:
        trainer.loop.step()
    finally:
        sys.setprofile(None)
    return called & names
