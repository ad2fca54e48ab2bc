"""A fixed number of items: how they are found, encoded and pointed at, and played in any number."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import mappo
from mappo.cli.summary import overview
from mappo.layouts import layouts_in
from mappo.models.features import Featurizer
from mappo.models.pointer import Pointer
from mappo.padding import Padded
from mappo.structure import assumed_outputs, structure
from tests.support.small_tasks import Task, group, numbers
from tests.support.trainers import default_trainer, small_trainer
from tests.support.updates import run

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")
PAIR, JOB = numbers(2), Dict(kind=Discrete(2), worth=numbers(1))
COMPASS = ("north", "east", "south", "west")
LEARN = {"threads": 1, "replay": "off", "rollout.envs": 256, "rollout.length": 4}


def numbered(stem, count, space=PAIR):
    return {f"{stem}_{i}": space for i in range(count)}


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Tuple([JOB] * 4), {"all": 4}),
        (Tuple([Discrete(3), *[PAIR] * 5]), {"1-5": 5}),
        (Dict(me=PAIR, **numbered("foe", 4), **numbered("friend", 5)), {"foe": 4, "friend": 5}),
        (Dict(**numbered("foe", 4), **numbered("friend", 4)), {"foe": 4, "friend": 4}),
        (Dict(team=Dict(dict.fromkeys("abcd", JOB))), {"team": 4}),
        (Tuple([PAIR] * 3), {}),
        (Dict(dict.fromkeys(["place", "speed", "goal", "wind"], PAIR)), {}),
        (Tuple([Discrete(5)] * 6), {}),
        (Tuple([Box(0, 1, (3, 8, 8))] * 4), {}),
        (Tuple([MultiDiscrete([500, 500])] * 4), {}),
        (numbers(6, 3), {}),
    ],
)
def test_parts_are_taken_for_items_only_if_their_space_speaks_for_that(space, expected):
    assert {x.name: x.count for x in structure(space, {}).rows} == expected


def test_the_parts_of_a_dict_go_by_their_numbers():
    ((block, _),) = layouts_in(Dict(dict(sorted(numbered("job", 11).items()))), {})
    assert block.keys == tuple(numbered("job", 11))


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (Tuple([JOB] * 4), Discrete(4), "all"),
        (Tuple([JOB] * 4), Discrete(5), "vector"),
        (Dict(numbered("job", 4)), Discrete(4), "all"),
        (Dict(dict.fromkeys(COMPASS, JOB)), Discrete(4), "vector"),
        (Dict(jobs=Tuple([JOB] * 4)), Tuple([numbers(4), MultiDiscrete([3, 4])]), "3+jobs+jobs"),
        (Dict(**numbered("foe", 4), **numbered("friend", 4)), Discrete(4), "vector"),
        (Tuple([PAIR, Tuple([JOB] * 4)]), Tuple([Discrete(4), numbers(1)]), "part_1+1"),
        (Dict(jobs=Padded(JOB, 4, "list")), Discrete(4), "jobs"),
        (Dict(jobs=Padded(JOB, 4)), Discrete(4), "vector"),  # whose capacity is only a key
    ],
)
def test_an_action_points_at_the_only_items_that_are_as_many(space, actions, expected):
    assert assumed_outputs(space, {}, actions) == expected


def test_items_are_encoded_by_common_statistics_and_leave_the_features_as_they_are():
    plain, featurizer = (Featurizer(numbers(6), True, {"all": x}) for x in ("vector", "1+2x2+1"))
    seen = torch.tensor([[[0.0, 1, 10, 1, 30, 7], [2, 3, 10, 3, 30, 9], [99, 99, 99, 99, 99, 99]]])
    observed = torch.tensor([[True, True, False]])
    plain.update(seen, observed), featurizer.update(seen, observed)
    features = featurizer(seen, observed)
    assert torch.equal(features, plain(seen, observed))
    expected = [[[-1.0, -1], [-1, 1]], [[1, -1], [1, 1]]]
    torch.testing.assert_close(featurizer.rows[0](features)[1][0, :2], torch.tensor(expected))
    assert featurizer.others.tolist() == [0, 5]


def test_a_pointer_scores_each_item_from_its_own_code():
    head = Pointer(1, [(None, 1), ("foes", 3)], {"foes": 4}, [], mappo.Config().model)
    head.weight.data = torch.tensor([[5.0], [7], [1], [0], [2], [0]])
    codes = {"foes": torch.tensor([[[1.0, 9, 0, 9], [0, 9, 1, 9], [0, 0, 0, 0]]])}
    expected = torch.tensor([[5, 7 + 0.85, 7 + 1.7, 7]])
    torch.testing.assert_close(head(torch.ones(1, 1), codes), expected)


FORMS = {  # the space of so many jobs, the keys that it needs, and its value from [..., jobs, 2]
    "tuple": (lambda n: Tuple([PAIR] * n), {}, lambda x: x.unbind(-2)),
    "dict": (
        lambda n: Dict(numbered("job", n)),
        {},
        lambda x: {f"job_{i}": y for i, y in enumerate(x.unbind(-2))},
    ),
    "rows": (lambda n: numbers(n, 2), {"model.layout.all": "items"}, lambda x: x),
    "flat": (lambda n: numbers(2 * n), {}, lambda x: x.flatten(-2)),
    "terms": (lambda n: numbers(2 * n), {"model.layout.all": "5x2"}, lambda x: x.flatten(-2)),
}


class BestJob(Task):
    """Take the job whose two numbers differ most. Declares the layout of the flat form."""

    def __init__(self, num_envs, device, form="tuple", jobs=5):
        super().__init__(num_envs, device, form=form, jobs=jobs)
        layouts = {"all": f"jobs:{jobs}x2"} if form == "flat" else {}
        space = FORMS[form][0](jobs)
        self.spec = mappo.EnvSpec(group("agent", 1, space, Discrete(jobs), layouts=layouts))

    def observe(self):
        jobs = self.random(1, self.jobs, 2)
        self.best = jobs.diff().abs()[..., 0].argmax(-1)
        return {"agent": FORMS[self.form][2](jobs)}

    def pay(self, actions):
        return {"agent": actions["agent"] == self.best}


def share_right(policy, form, jobs):
    keys = [f"env.kwargs.form={form}", f"env.kwargs.jobs={jobs}"]
    return (
        mappo.evaluate(policy, *keys, env=BestJob, episodes=500, sample=False).scores["agent"].mean
    )


def test_what_is_learnt_on_five_jobs_holds_for_ten():
    trainer = default_trainer(BestJob, LEARN, {"model.hidden": [32]})
    run(trainer, 15)
    assert share_right(trainer.policy, "tuple", 5) > 0.85
    assert share_right(trainer.policy, "tuple", 10) > 0.7


@pytest.mark.parametrize("form", FORMS)
def test_a_stored_policy_plays_and_warms_a_start_with_another_number_of_items(form):
    keys = {"env.kwargs.form": form, "steps": 32, "model.head_gain": 1} | FORMS[form][1]
    trainer = small_trainer(BestJob, keys)
    trainer.train(progress=False)
    assert "outputs point at items" in "".join(text for _, text in overview(trainer.parts))
    policy, env = mappo.Policy.load(trainer.run_dir), BestJob(20, "cpu", form, 8)
    slots, actor = env.reset(0).groups["agent"], policy.actor_for(env.spec.groups["agent"])
    chosen = actor.step(slots, actor.initial_state(20), None).action
    assert actor.distribution(slots, actor.initial_state(20)).probs.shape == (20, 1, 8)

    assert 0 < share_right(policy, form, 8) < 1

    keys = {"env.kwargs": {"form": form, "jobs": 8}, "init_from": str(trainer.run_dir)}
    warnings.filterwarnings("ignore", ".*the critic starts afresh")  # if it has weights by place
    with small_trainer(BestJob, keys) as warm:
        assert torch.equal(warm.policy.act_batch({"agent": slots}, True)["agent"], chosen)
    for row in range(20):
        seen = mappo.trees.tree_map(lambda x, row=row: x[row, 0].numpy(), slots.observation)
        assert policy.act({"agent_0": seen}, deterministic=True) == {"agent_0": chosen[row, 0]}


def test_other_items_are_refused():
    policy = small_trainer(BestJob).policy
    wider = group("agent", 1, Tuple([numbers(3)] * 8), Discrete(8))["agent"]
    with pytest.raises(mappo.UsageError, match="cannot play for"):
        policy.actor_for(wider)


def test_actions_that_do_not_follow_the_items_are_named_as_the_cause():
    policy = small_trainer(BestJob, {"model.layout.outputs": "vector"}).policy
    with pytest.raises(mappo.UsageError, match=r"action is Discrete\(5\).*train with model.layout"):
        policy.actor_for(BestJob(1, "cpu", jobs=8).spec.groups["agent"])


def test_named_items_may_be_given_in_any_order():
    class Roads(BestJob):
        def __init__(self, num_envs, device):
            super().__init__(num_envs, device, jobs=4)
            space = Dict({name: Tuple([PAIR]) for name in COMPASS})
            self.spec = mappo.EnvSpec(group("agent", 1, space, Discrete(4)))

        def observe(self):
            jobs = super().observe()["agent"]
            return {"agent": {name: (x,) for name, x in zip(COMPASS, jobs, strict=True)}}

    policy = small_trainer(Roads, {"model.head_gain": 1}).policy
    seen = {name: (np.float32([i, -i]),) for i, name in enumerate(COMPASS)}
    given, by_name = (
        policy.distribution({"agent_0": x}) for x in (seen, dict(sorted(seen.items())))
    )
    assert np.array_equal(given["agent_0"].probs, by_name["agent_0"].probs)


def test_each_agent_is_given_as_many_choices_as_it_has_items():
    policy, job = small_trainer(BestJob).policy, np.ones(2, np.float32)
    found = policy.distribution({"agent_0": (job,) * 4, "agent_1": (job,) * 6})
    assert [x.probs.shape for x in found.values()] == [(4,), (6,)]


@pytest.mark.parametrize(
    ("keys", "seen"),
    [
        ({"env.kwargs.form": "dict"}, {f"job_{i}": [0, 0] for i in (0, 2, 3, 4)}),
        ({"model.previous_action": True}, ([0, 0],) * 8),
    ],
)
def test_items_that_would_be_dropped_or_renumbered_are_refused(keys, seen):
    with pytest.raises(mappo.UsageError, match="Give the items that it was trained with"):
        small_trainer(BestJob, keys).policy.act({"agent_0": seen})


def test_a_warm_start_keeps_the_layouts_for_regrouped_agents_and_for_the_state():
    keys = {"steps": 32, "critic.input": "state", "env.kwargs.N": 2}
    trainer = small_trainer(
        "mappo/spread", keys, {"model.layout": {"all": "4+4x2", "state": "2x12"}}
    )
    trainer.train(progress=False)
    keys["init_from"] = str(trainer.run_dir)
    assert small_trainer("mappo/spread", keys).networks.state.rows
    with pytest.warns(mappo.MappoWarning, match="no critic that fits"):
        assert small_trainer("mappo/spread", keys, "groups=separate").networks.featurizers()[0].rows


def test_the_key_for_pointing_is_refused_with_an_encoder_of_ones_own():
    keys = {"env.kwargs.form": "flat", "model.layout.outputs": "jobs"}
    with pytest.raises(mappo.UsageError, match="needs the default encoder and actor"):
        small_trainer(BestJob, keys, encoder=lambda _: torch.nn.Linear(10, 3))


class FirstOrLast(Task):
    """Name the sign of the first item if the cue is 0, and else that of the last."""

    space = Dict(cue=Discrete(2), rows=Tuple([PAIR] * 5))
    spec = mappo.EnvSpec(group("agent", 1, space, Discrete(2)))

    def observe(self):
        rows, cue = self.random(1, 5, 2) - 0.5, (self.random(1) < 0.5).long()
        self.right = torch.where(cue > 0, rows[..., -1, 0], rows[..., 0, 0]) > 0
        return {"agent": {"cue": cue, "rows": rows.unbind(-2)}}

    def pay(self, actions):
        return {"agent": actions["agent"] == self.right}


def test_items_keep_their_places():
    assert (
        run(default_trainer(FirstOrLast, LEARN, {"model.hidden": [32]}), 15)[-1][
            "step_reward/agent"
        ]
        > 0.85
    )


def test_an_exported_policy_points_as_the_policy_does(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Shows(gymnasium.Env):
        observation_space, action_space = numbers(7), Discrete(4)

        def reset(self, *, seed=None, options=None):
            return np.ones(7, np.float32), {}

        def step(self, action):
            return np.ones(7, np.float32), 0.0, False, False, {}

    keys = {"model.layout": {"all": "foes:3x2+1", "outputs": "1+foes"}, "model.head_gain": 1}
    policy = small_trainer(Shows, keys).policy
    policy.mode = "greedy"
    (file,) = mappo.export_onnx(policy, tmp_path).values()
    seen = np.random.default_rng(0).normal(size=(30, 7)).astype(np.float32)
    session = onnxruntime.InferenceSession(file)
    assert [x.name for x in session.get_inputs()] == ["observation"]
    expected = policy.act_batch({"agent": torch.from_numpy(seen)[:, None]}, True)["agent"][:, 0]
    assert session.run(["action"], {"observation": seen})[0].tolist() == expected.tolist()
