"""What a trace says about a game: how it is played, and what looks wrong in its episodes."""

from statistics import median

from mappo.adapters.probe import Trace
from mappo.errors import listing
from mappo.groups import stem
from mappo.spec import EnvSpec, GroupSpec, cancel_out

FEWEST_ENDINGS = 3  # at the same step, before they are taken for a time limit


def is_zero_sum(trace: Trace, declared: object = None) -> bool | None:
    """What the environment declares, or else what its rewards show. None if it has paid nothing."""
    if isinstance(declared, bool):
        return declared
    paid = [rewards for step in trace.steps for rewards in step.rewards if any(rewards)]
    return cancel_out(paid) if paid else None


def has_turns(trace: Trace) -> bool:
    return any(step.waited for step in trace.steps)


def step_seconds(trace: Trace) -> float:
    return median([step.seconds for step in trace.steps] or [0.0])


def idle_groups(trace: Trace, spec: EnvSpec) -> list[str]:
    """Those of which no agent has acted."""
    acted = {agent for step in trace.steps for agent in step.acted}

    def has_acted(group: GroupSpec) -> bool:
        if group.anonymous:  # its `agents` only name the slots
            return not set(map(stem, acted)).isdisjoint(map(stem, group.agents))
        return not acted.isdisjoint(group.agents)

    return [name for name, group in spec.groups.items() if not has_acted(group)]


def idle_group_doubts(trace: Trace, spec: EnvSpec) -> list[str]:
    if not trace.steps or not (idle := idle_groups(trace, spec)):
        return []
    return [
        f"{'Groups' if len(idle) > 1 else 'Group'} {listing(idle)} never acted in "
        f"{trace.step_count:,} steps and {trace.episodes:,} whole episodes, and cannot learn "
        "without that. Unless those agents come late, check that the observations use the same "
        "ids as possible_agents."
    ]


def brief_episode_doubts(trace: Trace) -> list[str]:
    if not trace.step_count == trace.episodes > 1:
        return []
    return [
        f"All {trace.episodes:,} episodes so far lasted one step. Look at the flags that "
        "step() returns and, in PettingZoo, at `agents`. If the game has only one move, "
        "say so with env.time_limit=terminal."
    ]


def may_hide_time_limit(trace: Trace) -> bool:
    """Whether every episode so far has terminated, and at the same step."""
    endings = [step for step in trace.steps if step.ended]
    return len({step.age for step in endings}) < 2 and not any(x.truncated for x in endings)


def time_limit_doubts(trace: Trace) -> list[str]:
    """For a Python environment that reports its time limit as a termination."""
    length = max((step.age for step in trace.steps if step.ended), default=0)
    if trace.episodes < FEWEST_ENDINGS or length < 2 or not may_hide_time_limit(trace):
        return []
    cure = f"set env.max_steps={length}, so that it is bootstrapped."
    if all(step.blank == bool(step.ended) for step in trace.steps):  # as SuperSuit's black_death
        cure = f"set env.max_steps={length - 1}, since that last step observes only zeros."
    return [
        f"All {trace.episodes} episodes terminated at step {length}. If that is a time limit, and "
        f"not the task's own end, {cure}"
    ]
