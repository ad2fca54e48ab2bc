"""Names of agents and runs stay text, whatever characters they hold."""

import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from mappo import EnvSpec, Policy, Trainer
from mappo.groups import as_globs, assign_groups, auto_groups
from tests.support.runs import PYTHON
from tests.support.trainers import steps, trained

PLAYER = "खिलाड़ी"


def spec_of(agents):
    return EnvSpec(auto_groups(dict.fromkeys(agents, (Discrete(2), Discrete(2)))))


def members(spec):
    return {name: set(group.agents) for name, group in spec.groups.items()}


@given(
    st.lists(st.text("ab1_*?[]!ि", min_size=1, max_size=3), min_size=1, max_size=6, unique=True),
    st.sampled_from(["auto", "separate", "shared"]),
)
def test_stored_groups_give_the_same_groups(agents, rule):
    spec = assign_groups(spec_of(agents), rule)
    assert members(assign_groups(spec_of(agents), as_globs(spec))) == members(spec)


@pytest.mark.parametrize(
    ("agents", "groups"),
    [
        (["[red]", "r"], ["red", "r"]),
        (["a*", "ab"], ["a", "ab"]),
        ([f"{PLAYER}_0", f"{PLAYER}1", "दिन", "दान"], [PLAYER, "दिन", "दान"]),
    ],
)
@pytest.mark.filterwarnings("ignore:This environment's state cannot be saved")
def test_a_run_resumes_and_its_policy_opens(agents, groups):
    trained(*PYTHON, steps(1), f"env.kwargs.agents={agents}")
    with Trainer.resume("run", steps(2)) as trainer:
        assert f"kl/{groups[0]}" in trainer.step()
    assert list(Policy.load("run").groups) == groups


@pytest.mark.parametrize(
    ("stored", "groups"),
    [
        ({"a": ["a*"]}, {"a": {"a", "a*"}}),
        ({"ख_ल_ड": [f"{PLAYER}_*"]}, {"ख_ल_ड": {f"{PLAYER}_0", f"{PLAYER}_1"}}),
        ({"ख_ल_ड": ["ख*ल*ड*_*"]}, {"ख_ल_ड": {f"{PLAYER}_0", f"{PLAYER}_1"}}),  # as it is migrated
    ],
)
def test_groups_that_the_first_release_stored_still_hold(stored, groups):
    agents = sorted(set.union(*groups.values()))
    assert members(assign_groups(spec_of(agents), stored)) == groups


@pytest.mark.parametrize(
    ("name", "start"),
    [(PLAYER, f"{PLAYER}-1"), (PLAYER * 20, PLAYER * 11), ("a\x1b[2Jb", "a_2Jb-1")],
)
def test_a_runs_folder_keeps_the_letters_of_its_name(tmp_path, name, start):
    trained(steps(1), "run_dir=null", f"name={name}")
    [folder] = (tmp_path / "runs").iterdir()
    assert folder.name.startswith(start)
