"""Lists, graphs and OneOfs as environments give them, and Simplex actions as they take them."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, OneOf, Sequence, Tuple

import mappo
from mappo.adapters.native import native_values, stack_values
from mappo.adapters.varying import Capacities, padded_space
from mappo.cli.summary import list_texts
from mappo.config.keys import EnvConfig
from mappo.diagnostics.random_play import play_randomly
from mappo.run.description import space_from_json, space_to_json
from mappo.trees import tree_map
from tests.support import varying_envs as envs
from tests.support.playing import run as play
from tests.support.playing import same, source_of
from tests.support.trainers import default_trainer
from tests.support.updates import run
from tests.support.varying_envs import PAIR, Repeated, Showing, everything, sample

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")
SMALL = {"threads": 1, "rollout.envs": 2, "rollout.length": 10, "rollout.workers": 0}


def padded(space, *most):
    return padded_space(space, Capacities(*most), "observation")


def lists(tree):
    return tree_map(lambda x: x[0].tolist(), tree)


def test_each_kind_is_padded_and_marked():
    space = Tuple([Sequence(Discrete(3, start=4)), Graph(PAIR, None), OneOf([PAIR, Discrete(9)])])
    value = (6, 5), GraphInstance(np.array([[1, 2], [3, 4]]), None, [[1, 0]]), (1, 7)
    row, graph, either = lists(stack_values(padded(space, 3, 2), [value]))
    assert row == {"items": [6, 5, 4], "present": [True, True, False]}
    assert graph == {
        "nodes": {"items": [[1, 2], [3, 4], [0, 0]], "present": [True, True, False]},
        "edges": {"items": {"ends": [[1, 0], [0, 0]]}, "present": [True, False]},
    }
    assert either == ({"items": [[0, 0]], "present": [False]}, {"items": [7], "present": [True]})


def test_values_and_spaces_come_back_as_they_were():
    space, rng = padded(everything(), 4), np.random.default_rng(0)
    values = [sample(everything(), rng) for _ in range(12)]
    stored = space_from_json(json.loads(json.dumps(space_to_json(space))))
    assert stored == space
    for value, back in zip(values, native_values(stored, stack_values(space, values)), strict=True):
        np.testing.assert_equal(back, value)
        assert all(back[key] in everything()[key] for key in ("rows", "words", "roads", "either"))


@pytest.mark.parametrize(
    "env", [envs.ListOfEntities, envs.ListAsState, envs.Shares, envs.NestedShares]
)
def test_the_return_is_that_of_the_game(env):
    keys = {"env.max_items": 3} if env is envs.ListAsState else {}
    trainer = default_trainer(env, SMALL, keys, {"replay": "off", "model.previous_action": True})
    assert run(trainer, 1)[0]["return/a"] == 7.5
    assert (trainer.config.critic.input == "state") == (env is envs.ListAsState)


def test_a_shorter_list_leaves_nothing_of_a_longer_one():
    steps = play(envs.ListOfEntities, 4)
    seen = [tree_map(lambda x: x[0, 0].tolist(), x.view.groups["a"].observation) for x in steps]
    assert seen[2] == {"items": [[3, 0], [3, 1], [3, 2]], "present": [True] * 3}
    assert seen[3] == {"items": [[0, 0]] * 3, "present": [False] * 3}


def test_workers_give_the_same_steps():
    def env():
        return Showing(everything())

    assert same(*(play(env, 6, envs=2, workers=workers, max_items=3) for workers in (0, 1)))


def test_a_list_that_starts_empty_is_not_taken_for_a_tuple_of_agents():
    source = source_of(lambda: Showing(Sequence(PAIR), lambda t: ((1, 2),) * t), max_items=4)
    assert source.spec.groups["agent"].agents == ("agent_0",)


def test_agents_that_come_and_go_may_see_lists():
    steps = play(envs.ListOfEntities, 2, capacity=3)
    assert steps[1].view.groups["a"].observation["present"][0, :2].sum() == 4


def test_knights_archers_zombies_trains_on_its_sequences():
    keys = {"env.kwargs.obs_method": "vector-sequence", "env.max_items": 32, "replay": "off"}
    trainer = default_trainer("butterfly/knights_archers_zombies", SMALL, keys)
    assert run(trainer, 1)[0]["kl/archer"] > 0
    space = trainer.policy.groups["archer"].observation_space
    assert list_texts(space) == ["observation is a set of up to 32 items (env.max_items)"]


def graph(nodes, edges, links):
    return GraphInstance(np.zeros((nodes, 2)), edges, links)


ROADS = Graph(PAIR, Discrete(2))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Dict(foes=Sequence(PAIR)), {"foes": [[0, 0]] * 4}, r"\['foes'\].*for 3 .* 4.*max_items"),
        (
            Dict(foes=Sequence(PAIR), n=Discrete(1)),
            {"n": 0},
            r"\['foes'\]: the space declares this part",
        ),
        (Repeated(PAIR, 1), [[0, 0]] * 2, "room for 1 items.*max_len"),
        (Sequence(PAIR), [[0, 0], [0, 0, 0]], r"observation\[1\]: .* shape \(2,\).*\(3,\)"),
        (Sequence(Dict(at=PAIR)), [{"to": 1}], r"observation\[0\]\['at'\]"),
        (Sequence(PAIR), 5, "declares a list"),
        (Sequence(Dict(a=PAIR, b=PAIR), stack=True), {"a": [[0, 0]], "b": []}, "0 and 1 rows"),
        (ROADS, graph(4, None, None), "3 nodes.* 4.*env.max_items"),
        (ROADS, graph(2, [0] * 4, [[0, 1]] * 4), "3 edges.* 4.*env.max_edges"),
        (ROADS, graph(2, [0], [[0, 2]]), "has 2 nodes.*a link to node 2"),
        (ROADS, graph(2, [0] * 3, [[0] * 3] * 2), r"edge_links.*\(edges, 2\).*\(2, 3\)"),
        (ROADS, graph(2, [0, 1], [[0, 1]]), "2 edges and 1 links"),
        (ROADS, np.zeros(3), "GraphInstance"),
        (OneOf([PAIR, PAIR]), (2, [0, 0]), "an index below 2"),
    ],
)
def test_a_wrong_value_is_named_as_the_user_has_it(space, value, message):
    with pytest.raises(mappo.UsageError, match=f"agent 'agent_0', .*{message}"):
        source_of(lambda: Showing(space, lambda _: value), max_items=3)


def test_a_list_that_outgrows_its_capacity_later_names_the_step():
    class Growing(envs.ListOfEntities):
        observation_space = Sequence(PAIR)

        def observe(self):
            return [[0, 0]] * self.t

    with pytest.raises(mappo.UsageError, match=r"step 4 of environment 0 returned 4.*max_items"):
        play(Growing, 4, max_items=3)


def test_inspection_checks_the_items_and_not_the_padding():
    def findings(value):
        def env():
            return Showing(Sequence(Box(1, 2, (1,))), lambda _: (value, value))

        source = source_of(env, max_items=3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(envs, "Made", env, raising=False)
            config = EnvConfig(id=f"{envs.__name__}:Made", max_items=3)
            return [x.where for x in play_randomly(config, source).findings.values()]

    assert findings([1.5]) == []
    assert findings([3.0]) == ["agent 'agent_0', observation[i]"]
