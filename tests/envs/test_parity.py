"""The particle tasks against the real mpe2 package, step for step."""

import numpy as np
import pytest
import torch

from mappo_envs import TASKS

pytest.importorskip("mpe2")
import pettingzoo

IDS = {
    "spread": "mpe/simple_spread-v4",
    "reference": "mpe/simple_reference-v3",
    "speaker_listener": "mpe/simple_speaker_listener-v4",
    "tag": "mpe/simple_tag-v4",
}
CASES = [
    ("spread", {}),
    ("spread", {"N": 1}),
    ("spread", {"N": 5, "local_ratio": 0.2, "max_cycles": 12}),
    ("spread", {"N": 4, "num_agent_neighbors": 2, "num_landmark_neighbors": 3}),
    ("spread", {"N": 2, "num_agent_neighbors": 3, "num_landmark_neighbors": 4}),
    ("reference", {}),
    ("reference", {"local_ratio": 0.9}),
    ("speaker_listener", {}),
    ("tag", {}),
    ("tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 0}),
]
SCALES = (1.0, 0.15, 1.8)  # of the starting positions: as drawn, in a pile, and out of the arena


def start_alike(task, theirs):
    """Reset mpe2's environments, and give ours their positions and goals."""
    task.reset(0)
    state = task.state_dict()
    for b, (env, scale) in enumerate(zip(theirs, SCALES, strict=True)):
        env.reset(seed=b)
        world = env.unwrapped.world
        for i, body in enumerate(world.entities):
            body.state.p_pos *= scale
            state["position"][i, :, b] = torch.tensor(body.state.p_pos)
        for goal, agent in zip(state.get("goal", []), world.agents, strict=False):
            goal[:, b] = torch.tensor([mark is agent.goal_b for mark in world.landmarks])
    task.load_state_dict(state)
    task.world.measure()


def compare_an_episode(name, kwargs, float64, tolerance, steps=None):
    """Returns whether two of the first three agents touched."""
    task = TASKS[name](num_envs=len(SCALES), float64=float64, **kwargs)
    theirs = [pettingzoo.make("parallel", IDS[name], **kwargs) for _ in SCALES]
    start_alike(task, theirs)
    groups = task.spec.groups
    slots = [(g, a, agent) for g in groups for a, agent in enumerate(groups[g].agents)]
    assert [agent for *_, agent in slots] == theirs[0].possible_agents
    assert task.spec.state_space == theirs[0].state_space
    for g, _, agent in slots:
        assert groups[g].observation_space == theirs[0].observation_space(agent)
        assert groups[g].action_space == theirs[0].action_space(agent)
        groups[g].action_space.seed(1)

    def close(ours, expected):
        np.testing.assert_allclose(ours.numpy(), expected, rtol=tolerance, atol=tolerance)

    touched = False
    for _ in range(steps or task.length):
        drawn = {
            g: np.array([[group.action_space.sample() for _ in group.agents] for _ in SCALES])
            for g, group in groups.items()
        }
        step = task.step({g: torch.tensor(actions) for g, actions in drawn.items()})
        view = step.final or step.view
        touched |= bool((task.world.agent_distance[:3, :2] < 2 * task.world.bodies[0].radius).any())
        for b, env in enumerate(theirs):
            actions = {agent: drawn[g][b, a].copy() for g, a, agent in slots}
            observations, rewards, terminated, truncated, _ = env.step(actions)
            close(view.state[b], env.state())
            for g, a, agent in slots:
                close(view.groups[g].observation[b, a], observations[agent])
                close(step.outcomes[g].reward[b, a], rewards[agent])
                assert step.outcomes[g].terminated[b, a] == terminated[agent]
                assert step.outcomes[g].truncated[b, a] == truncated[agent]
    assert steps or not theirs[0].agents
    return touched


@pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])
@pytest.mark.parametrize(("name", "kwargs"), CASES, ids=str)
def test_a_whole_episode_agrees_in_float64(name, kwargs, continuous):
    touched = compare_an_episode(name, kwargs | {"continuous_actions": continuous}, True, 2e-6)
    if name in ("spread", "tag") and not kwargs:
        assert touched


@pytest.mark.parametrize("name", IDS)
def test_ten_steps_agree_in_float32(name):
    compare_an_episode(name, {}, False, 1e-4, steps=10)


@pytest.mark.parametrize(
    ("name", "group", "mpe2_return", "margin"),
    [
        ("spread", "agent", -27.2, 1.5),
        ("reference", "agent", -29.0, 2.2),
        ("speaker_listener", "listener", -41.6, 6.2),
        ("tag", "agent", -14.7, 4.0),
    ],
)
def test_random_play_from_our_own_starts_scores_as_in_mpe2(name, group, mpe2_return, margin):
    """The margins are two standard errors of 100 episodes in mpe2."""
    task, generator = TASKS[name](num_envs=2000), torch.Generator().manual_seed(0)
    task.reset(0)
    total = 0.0
    for _ in range(25):
        actions = {
            g: torch.randint(spec.action_space.n, (2000, len(spec.agents)), generator=generator)
            for g, spec in task.spec.groups.items()
        }
        total += task.step(actions).outcomes[group].reward.mean().item()
    assert total == pytest.approx(mpe2_return, abs=margin)


def test_bodies_start_where_mpe2_puts_them():
    task = TASKS["tag"](num_envs=2000)
    task.reset(0)
    for position, edge in ((task.world.agent_position, 1.0), (task.world.landmark_position, 0.9)):
        assert position.min().item() == pytest.approx(-edge, abs=0.01)
        assert position.max().item() == pytest.approx(edge, abs=0.01)
