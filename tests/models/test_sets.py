"""The default encoder on lists and graphs."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence
from torch import nn

import mappo
from mappo.adapters.native import stack_values
from mappo.adapters.varying import Capacities, padded_space
from mappo.config.keys import ModelConfig
from mappo.models.features import Featurizer
from mappo.models.layers import DefaultEncoder
from mappo.models.sets import Messages, Pool
from mappo.padding import Padded, PaddedGraph, with_capacity
from mappo.spaces import Simplex
from mappo.trees import tree_get, tree_map
from tests.support.small_tasks import Task, group, numbers
from tests.support.trainers import FROZEN, default_trainer, small_trainer
from tests.support.updates import final, run, weights
from tests.support.varying_envs import PAIR, Showing, everything, sample
from tests.support.watching import python_calls

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")


def encoded(space, values, capacity, junk=0.0):
    """By an encoder whose weights depend only on the seed."""
    space = padded_space(space, Capacities(capacity), "observation")
    torch.manual_seed(0)
    featurizer = Featurizer(space, True)
    encoder, tree = DefaultEncoder(featurizer, 0, ModelConfig()), stack_values(space, values)
    tree = tree_map(lambda x: x.masked_fill(x == 0, junk) if x.is_floating_point() else x, tree)
    for pool in (x for x in encoder.modules() if isinstance(x, Pool)):
        nn.init.normal_(pool.score.weight, std=0.01)
    x = encoder(tree, featurizer(tree, torch.ones(len(values), dtype=torch.bool)))
    x.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
    return x.detach()


def test_neither_the_capacity_nor_the_padding_changes_the_result():
    space, rng = everything(), np.random.default_rng(0)
    space["images"] = Sequence(Box(1, 2, (4, 4, 2)))
    values = [sample(space, rng) for _ in range(8)]
    torch.testing.assert_close(encoded(space, values, 3), encoded(space, values, 7, junk=50))


def test_a_list_is_a_set_in_which_every_item_counts():
    a, b, c = [1, 2], [3, -1], [0.5, 4]
    x = encoded(Sequence(PAIR), [[a, b, c], [c, a, b], [a, b], [a, a, b], [a], [a, a], []], 4)
    torch.testing.assert_close(x[0], x[1])
    assert torch.pdist(x[1:]).min() > 0.01


def test_a_graph_is_told_by_its_edges_and_not_by_the_numbers_of_its_nodes():
    nodes = np.array([[1, 2], [3, -1], [0.5, 4]])
    graphs = [
        GraphInstance(nodes[[2, 0, 1]], [1, 0], [[2, 0], [1, 2]]),
        GraphInstance(nodes, [0, 1], [[0, 1], [1, 2]]),
        GraphInstance(nodes, [1, 1], [[0, 1], [1, 2]]),
        GraphInstance(nodes, [0, 1], [[1, 0], [1, 2]]),
        GraphInstance(nodes, [0, 1], [[0, 1], [0, 2]]),
        GraphInstance(nodes, None, None),
    ]
    x = encoded(Graph(PAIR, Discrete(2)), graphs, 4)
    torch.testing.assert_close(x[0], x[1])
    assert torch.pdist(x[1:]).min() > 0.01


def test_a_round_of_messages_is_that_of_a_plain_loop():
    torch.manual_seed(0)
    layers, x = Messages(8, 4, lambda inputs: nn.Linear(inputs, 4)), torch.randn(3, 4)
    links = [(0, 1), (2, 1), (1, 1)]
    linked = torch.tensor([True, True, True, False])[:, None]
    got = layers(x, torch.tensor([*links, (0, 0)]), [], linked)
    for node in range(3):
        received = []
        for end, layer in enumerate((layers.to_tail, layers.to_head)):
            mine = [layer(torch.cat([x[a], x[b]])) for a, b in links if (a, b)[end] == node]
            received.append(sum(mine, torch.zeros(4)) / max(len(mine), 1) ** 0.5)
        wanted = x[node] + layers.update(torch.cat([x[node], *received]))
        torch.testing.assert_close(got[node], wanted)


def test_statistics_come_from_the_present_items_of_observed_rows():
    featurizer = Featurizer(Dict(foes=Padded(numbers(1), 3)), True)
    items = torch.tensor([[1.0, 3, 50], [8, 50, 50], [50, 50, 50]])[None, ..., None]
    present = torch.tensor([[[1, 1, 0], [1, 0, 0], [1, 1, 1]]]) > 0
    observed = torch.tensor([[True, True, False]])
    featurizer.update({"foes": {"items": items, "present": present}}, observed)
    moments = featurizer.lists[0].featurizer.moments
    assert [moments.count, moments.mean, moments.variance] == pytest.approx([3, 4, 26 / 3])


class NearestSide(Task):
    """Name the side, left or right, on which the nearest of `fewest` to `most` points lies."""

    def __init__(self, num_envs, device, fewest=1, most=6):
        super().__init__(num_envs, device, fewest=fewest, most=most)
        self.spec = mappo.EnvSpec(group("agent", 1, Padded(PAIR, most), Discrete(2)))

    def observe(self):
        points = 2 * self.random(1, self.most, 2) - 1
        count = self.fewest + (self.random(1, 1) * (1 + self.most - self.fewest)).long()
        present = torch.arange(self.most) < count
        nearest = points.norm(dim=-1).masked_fill(~present, 9).argmin(-1, keepdim=True)
        self.side = points[..., 0].gather(-1, nearest)[..., 0] > 0
        return {"agent": {"items": points, "present": present}}

    def pay(self, actions):
        return {"agent": actions["agent"] == self.side}


LEARN = {
    "threads": 1,
    "replay": "off",
    "rollout.envs": 256,
    "rollout.length": 4,
    "model.hidden": [32, 32],
}


def test_what_is_learnt_on_six_points_holds_for_twelve():
    trainer = default_trainer(NearestSide, LEARN)
    run(trainer, 12)
    for sizes, least in (((1, 6), 0.9), ((12, 12), 0.85)):
        env = NearestSide(2000, "cpu", *sizes)
        slots, actor = (
            env.reset(1).groups["agent"],
            trainer.policy.actor_for(env.spec.groups["agent"]),
        )
        actions = actor.step(slots, actor.initial_state(2000), None).action
        assert (actions == env.side).float().mean() > least


class Linked(Task):
    """Say whether one of two edges joins the two marked nodes among four."""

    spec = mappo.EnvSpec(group("agent", 1, PaddedGraph(Discrete(2), None, 4, 2), Discrete(2)))

    def observe(self):
        marks = (self.random(1, 4).argsort(-1) < 2).long()
        ends = self.random(1, 2, 4).argsort(-1)[..., :2]
        self.linked = marks.gather(-1, ends.flatten(-2)).view_as(ends).all(-1).any(-1)
        nodes = {"items": marks, "present": marks >= 0}
        edges = {"items": {"ends": ends}, "present": ends[..., 0] >= 0}
        return {"agent": {"nodes": nodes, "edges": edges}}

    def pay(self, actions):
        return {"agent": actions["agent"] == self.linked}


def test_a_question_about_edges_is_learnt():
    history = run(default_trainer(Linked, LEARN, {"rollout.length": 1, "ppo.epochs": 2}), 12)
    assert final(history, "return/agent") > 0.9  # without the edges, 0.69 at best


@pytest.mark.tapes
def test_a_replay_gives_the_same_weights():
    keys = {
        "threads": 1,
        "rollout.envs": 8,
        "rollout.length": 2,
        "ppo.minibatches": 1,
        "ppo.epochs": 1,
    }
    plain, replayed = (default_trainer(Linked, keys, {"replay": x}) for x in ("off", "auto"))
    run(plain, 2), run(replayed, 2)
    calls = [python_calls(x, {"Pool.forward"}) for x in (plain, replayed)]
    assert calls == [{"Pool.forward"}, set()]
    torch.testing.assert_close(weights(plain.networks), weights(replayed.networks))


class Portfolio(Task):
    spec = mappo.EnvSpec(group("agent", 1, Discrete(1), Simplex((3,))))

    def observe(self):
        return {"agent": torch.zeros(self.num_envs, 1, dtype=torch.long)}

    def pay(self, actions):
        return {"agent": -(actions["agent"] - torch.tensor([0.7, 0.3, 0])).abs().sum(-1)}


def test_shares_are_learnt():
    trainer = default_trainer(Portfolio, LEARN, {"rollout.length": 1, "ppo.epochs": 2})
    run(trainer, 40)
    shares = trainer.policy.act({"agent_0": 0}, deterministic=True)["agent_0"]
    np.testing.assert_allclose(shares, [0.7, 0.3, 0], atol=0.1)


def trained(space, capacity, **parts):
    keys = {"env.max_items": capacity, "model.head_gain": 1.0, "ppo.epochs": 1}
    keys |= {"eval.sample": False}
    trainer = small_trainer(lambda: Showing(space, actions=Simplex((3,))), keys, **parts)
    run(trainer, 1)
    return trainer.policy


def test_a_saved_policy_takes_native_values_of_any_length(tmp_path):
    policy, rng = trained(everything(), 3), np.random.default_rng(0)
    loaded = mappo.Policy.load(policy.save(tmp_path))
    for most in (3, 9):
        value = sample(everything(), rng, most)
        space = padded_space(everything(), Capacities(9), "observation")
        tree = tree_map(lambda x: x[None], stack_values(with_capacity(space, 9), [value]))
        module, slots = policy.modules["agent"], mappo.Slots.everyone(tree, torch.ones(1, 1) > 0)
        wanted = module.step(slots, module.initial_state(1), None).action[0, 0].detach()
        np.testing.assert_allclose(loaded.act({"agent_0": value})["agent_0"], wanted, atol=1e-5)


def test_a_run_goes_on_with_a_larger_capacity():
    def env():
        return Showing(Sequence(PAIR), lambda t: [[t, 1]] * (t % 3))

    short = small_trainer(env, {"env.max_items": 2, "steps": 32, "name": "short"})
    short.train(progress=False)
    with pytest.warns(mappo.MappoWarning, match="episodes restart"):
        resumed = mappo.Trainer.resume("runs/short-1", "env.max_items=5", "steps=64", env=env)
    warm = small_trainer(env, {"env.max_items": 5, "init_from": "runs/short-1"}, FROZEN)
    warm.step()
    for trainer in (resumed, warm):
        torch.testing.assert_close(weights(trainer.networks), weights(short.networks))
    assert resumed.step()["return/agent"] == 4
    assert resumed.policy.groups["agent"].observation_space.capacity == 5


def test_an_encoder_of_the_users_gets_the_padded_form_at_its_own_capacity():
    class Joined(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = nn.Linear(2 * space["items"].shape[0], 4)

        def forward(self, obs):
            return self.layer((obs["items"] * obs["present"][..., None]).flatten(-2))

    policy = trained(Sequence(PAIR), 3, encoder=Joined)
    assert policy.act({"agent_0": [[1, 2]]})["agent_0"].sum() == pytest.approx(1)
    with pytest.raises(mappo.UsageError, match=r"room for 3 items.*gave 4.*env\.max_items"):
        policy.act({"agent_0": [[1, 2]] * 4})


def test_onnx_agrees_with_the_policy(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr("mappo.models.sets.ROUNDS", 1)  # each takes seconds to trace
    space = Dict(roads=Graph(PAIR, None))
    policy, rng = trained(space, 3), np.random.default_rng(0)
    values = [sample(space, rng) for _ in range(6)]
    values[0]["roads"] = GraphInstance(np.zeros((0, 2)), None, None)
    tree = stack_values(policy.groups["agent"].observation_space, values)
    session = onnxruntime.InferenceSession(mappo.export_onnx(policy, tmp_path)["agent"])
    feed = {x.name: tree_get(tree, x.name.split(".")[1:]).numpy() for x in session.get_inputs()}
    wanted = [policy.act({"agent_0": value})["agent_0"] for value in values]
    np.testing.assert_allclose(session.run(["action"], feed)[0], wanted, atol=1e-5)
