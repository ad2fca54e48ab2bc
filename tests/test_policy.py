import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from mappo import Callback, Config, GroupSpec, MappoWarning, Policy, Slots, Trainer, UsageError
from mappo.adapters.native import native_values, stack_values
from mappo.run.files import pack, unpack
from mappo.trees import tree_map
from tests.support.games import HERE, TINY, Encoder, Hybrid, lively_policy

SEEN = np.array([0.5, -0.2], np.float32)
PAIR = {"a": GroupSpec(("a_0", "a_1"), Box(-1, 1, (2,)), Box(-np.inf, np.inf, (2,)))}

LEAVES = st.sampled_from(
    [
        Box(-1, 3, ()),
        Box(-np.inf, np.inf, (2, 1), np.float64),
        Box(np.float32([0, -np.inf]), np.float32([0.1, 2])),
        Box(-3, 7, (2,), np.int16),
        Box(0, 255, (3, 3, 2), np.uint8),
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [1, 4]], start=[[1, 0], [5, -2]]),
        MultiBinary([2, 2]),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["z", "é.x", 7]), inner, min_size=1).map(
            lambda parts: Dict(list(parts.items()))
        )
    ),
    max_leaves=4,
)


@settings(max_examples=30)
@given(SPACES, SPACES, st.sampled_from(["none", "gru", "lstm"]))
def test_a_saved_policy_has_the_same_spaces_and_acts_the_same(sees, does, memory):
    group = GroupSpec((0, 65537), sees, does)
    policy = lively_policy({"agent": group}, memory=memory, agent_id=True, previous_action=True)
    loaded = Policy.load(policy.save("saved"))
    assert loaded.groups == {"agent": group}
    sees.seed(0)
    for _ in range(2):
        seen = {0: sees.sample(), 65537: sees.sample()}
        actions = loaded.act(seen)
        np.testing.assert_equal(actions, policy.act(seen))
        assert all(map(does.contains, actions.values()))


def test_act_repeats_the_trainers_own_actor_over_episodes():
    extras = ("model.previous_action=true", "model.previous_reward=true", "model.head_gain=3")
    with Trainer(Config.load(*TINY, f"env.id={HERE}:Hybrid", "model.memory=gru", *extras)) as run:
        run.train(progress=False)
    policy, actor = Policy.load(run.run_dir), run.networks.players["scout"]
    env = run.parts.source.open(1, 0, state=False)
    slots, recall, rewards = env.reset(3).groups["scout"], actor.initial_state(1), {}
    for _ in range(12):
        if slots.first.any():
            policy.reset()
        move = actor.step(slots, recall, None)
        seen = native_values(Hybrid.sees, tree_map(lambda x: x[0], slots.observation))
        seen = dict(zip(Hybrid.possible_agents, seen, strict=True))
        actions = policy.act(seen, deterministic=True, rewards=rewards)
        chosen = stack_values(Hybrid.does, list(actions.values()))
        torch.testing.assert_close(chosen, tree_map(lambda x: x[0], move.action))
        step = env.step({"scout": move.action})
        slots, paid = step.view.groups["scout"], step.outcomes["scout"].reward
        recall, rewards = (
            move.state.add_reward(paid),
            dict(zip(actions, paid[0].tolist(), strict=True)),
        )


def test_each_agent_has_its_own_memory_until_it_is_reset():
    policy = lively_policy(PAIR, memory="gru", agent_id=True)
    first, second = (policy.act({"a_0": SEEN, "a_1": SEEN}) for _ in range(2))
    assert not np.allclose(first["a_0"], second["a_0"], atol=1e-3)
    assert not np.allclose(first["a_0"], first["a_1"], atol=1e-3)
    policy.reset()
    for agent in ("a_1", "a_0"):  # one by one, as in a game with turns
        np.testing.assert_allclose(policy.act({agent: SEEN})[agent], first[agent], atol=1e-5)
    policy.reset(["a_0"])
    mixed = policy.act({"a_1": SEEN, "a_0": SEEN})
    np.testing.assert_allclose(mixed["a_0"], first["a_0"], atol=1e-5)
    np.testing.assert_allclose(mixed["a_1"], second["a_1"], atol=1e-5)


def test_a_refused_call_moves_no_memory():
    groups = PAIR | {"b": GroupSpec(("b_0",), Box(-1, 1, (2,)), Discrete(2))}
    policy = lively_policy(groups, memory="gru")
    first = policy.act({"a_0": SEEN})
    policy.reset()
    with pytest.raises(UsageError, match=r"agent 'b_0', observation.*\(2,\).*\(3,\)"):
        policy.act({"a_0": SEEN, "b_0": np.zeros(3)})
    np.testing.assert_equal(policy.act({"a_0": SEEN}), first)


@pytest.mark.parametrize("deterministic", [True, False])
def test_masks_are_read_from_observations_and_from_infos(deterministic):
    sees = Dict(action_mask=MultiBinary(5), x=Box(-1, 1, (2,)))
    policy = lively_policy(
        {
            "seen": GroupSpec(("seen",), sees, Discrete(5), masked=True),
            "told": GroupSpec(("told",), sees["x"], Discrete(5), masked=True),
        }
    )
    for legal, mask in enumerate(np.eye(5, dtype=np.int8)):
        seen = {"seen": {"action_mask": mask, "x": SEEN}, "told": SEEN}
        actions = policy.act(seen, {"told": {"action_mask": mask}}, deterministic)
        assert actions == {"seen": legal, "told": legal}
    with pytest.warns(MappoWarning, match="infos"):
        policy.act({"told": SEEN})


def test_a_lone_agents_own_info_masks_its_actions():
    group = GroupSpec(("a_0", "a_1"), Box(-1, 1, (2,)), Discrete(3), masked=True)
    policy = lively_policy({"a": group})
    for legal in range(3):
        info = {"action_mask": np.eye(3, dtype=np.int8)[legal]}
        assert policy.act({"a_1": SEEN}, info) == {"a_1": legal}
    with pytest.raises(UsageError, match=r"one action mask for the agents.*\{agent: info\}"):
        policy.act({"a_0": SEEN, "a_1": SEEN}, info)


def test_the_mode_is_followed_and_kept():
    policy, seen = lively_policy(PAIR), {"a_0": SEEN}
    likeliest = policy.act(seen, deterministic=True)["a_0"]
    for mode in ("sampled", "greedy"):
        policy.mode = mode
        for same in (policy, policy.to("cpu"), Policy.load(policy.save(mode))):
            batch = same.act_batch({"a": torch.tensor(SEEN).expand(1, 2, 2)})["a"][0, 0].numpy()
            is_greedy = [np.allclose(x, likeliest) for x in (same.act(seen)["a_0"], batch)]
            assert same.mode == mode and is_greedy == [mode == "greedy"] * 2
    with pytest.raises(UsageError, match="'sampled' or 'greedy', not 'random'"):
        policy.mode = "random"


def test_the_distribution_is_that_of_the_next_action():
    does = Dict(move=Box(-300, 500, (2,)), say=MultiDiscrete([2, 3]))
    group = GroupSpec(("a_0",), Box(-1, 1, (2,)), does)
    policy = lively_policy({"a": group}, memory="gru", head_gain=1.0, log_std=-3.0)
    policy.seed(0)
    crowd = {f"a_{i}": SEEN for i in range(1000)}
    before = policy.distribution(crowd)["a_7"]
    np.testing.assert_equal(vars(policy.distribution(crowd)["a_7"]), vars(before))
    actions = policy.act(crowd, deterministic=False).values()
    moves, said = (np.stack([x[key] for x in actions]) for key in does)
    np.testing.assert_allclose(moves.mean(0), before.mean["move"], atol=3)
    np.testing.assert_allclose(moves.std(0), before.std["move"], rtol=0.1)
    counts = np.concatenate([np.bincount(said[:, 0]), np.bincount(said[:, 1])])
    np.testing.assert_allclose(counts / 1000, before.probs["say"], atol=0.06)
    assert before.probs["move"] is None and before.mean["say"] is None
    assert not np.allclose(policy.distribution(crowd)["a_7"].mean["move"], before.mean["move"])


class HearsTheTeam(nn.Module):
    communicates = True

    def __init__(self, spec):
        super().__init__()
        self.slots = len(spec.agents)

    def initial_memory(self, batch):
        return torch.ones(batch, self.slots, 1)

    def forward(self, inputs, memory):
        return inputs.observation.sum(2, keepdim=True) * memory, memory


class HearsAPair(HearsTheTeam):
    def forward(self, inputs, memory):
        return inputs.observation * torch.ones(self.slots, 1), memory


def test_a_larger_team_that_exchanges_messages_stays_one_team():
    team = {f"a_{i}": SEEN * i for i in range(5)}
    actions = lively_policy(PAIR, actor=HearsTheTeam).act(team)
    np.testing.assert_allclose(list(actions.values()), [10 * SEEN] * 5, rtol=1e-6)
    with pytest.raises(UsageError, match=r"given all 5 together.*trained with 2"):
        lively_policy(PAIR, actor=HearsAPair).act(team)


@pytest.mark.parametrize("as_copy", [False, True])
def test_a_teacher_reads_a_students_batch_with_its_own_statistics(as_copy):
    config = Config.load(*TINY, "env.id=mappo/spread")
    with Trainer(config.replace("model.agent_id=false", "model.head_gain=3", "seed=1")) as other:
        teacher, module = other.policy, copy.deepcopy(other.networks.players["agent"])
    module = module if as_copy else teacher.modules["agent"]
    pairs = []

    class Distil(Callback):
        def actor_loss(self, batch):
            seen = batch.inputs.observation.flatten(0, 1)
            wanted = teacher.act_batch({"agent": seen}, deterministic=True)["agent"]
            pairs.append((module(batch.inputs, None)[0].outputs.argmax(-1).flatten(0, 1), wanted))
            return torch.zeros_like(batch.log_prob)

    Trainer(config.replace("model.agent_id=true"), callbacks=[Distil()]).train(progress=False)
    assert pairs and all(torch.equal(*pair) for pair in pairs)


def test_sampling_is_repeatable_by_seed():
    policy, draws = lively_policy(PAIR), []
    for seed in (1, 1, 2):
        policy.seed(seed)
        draws.append(policy.act({"a_0": SEEN}, deterministic=False)["a_0"].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_more_agents_of_a_known_kind_play():
    policy = lively_policy(PAIR)
    seen = {f"a_{i}": SEEN / (i + 1) for i in (4, 1, 3, 2, 7)}
    for agent, action in policy.act(seen).items():
        np.testing.assert_allclose(action, policy.act({"a_0": seen[agent]})["a_0"], atol=1e-5)
    with pytest.raises(UsageError, match="No actor for agent 'b_0'"):
        policy.act({"b_0": SEEN})


def test_a_newcomer_borrows_the_same_id_whoever_else_is_given():
    policy = lively_policy(PAIR, agent_id=True)
    even, odd = policy.act({"a_0": SEEN, "a_1": SEEN}).values()
    assert not np.allclose(even, odd, atol=1e-3)
    for team in ([4, 1, 3, 2, 7], [7], [6, 0], [3, 1]):
        played = policy.act({f"a_{i}": SEEN for i in team})
        for i in team:
            np.testing.assert_allclose(played[f"a_{i}"], odd if i % 2 else even, atol=1e-5)


def test_the_previous_reward_is_asked_for_and_used():
    policy, actions = lively_policy(PAIR, previous_reward=True), []
    for reward in (0.0, 5.0):
        policy.reset()
        policy.act({"a_0": SEEN})
        actions.append(policy.act({"a_0": SEEN}, rewards={"a_0": reward})["a_0"])
    assert not np.allclose(*actions, atol=1e-3)
    with pytest.raises(UsageError, match="rewards="):
        policy.act({"a_0": SEEN})


def test_act_batch_is_act_for_each_environment():
    policy = lively_policy(PAIR, memory="lstm", agent_id=True, previous_reward=True)
    seen, paid = torch.rand(3, 4, 2, 2), torch.rand(3, 4, 2)  # [T, B, A, ...]
    batched = [policy.act_batch({"a": seen[t]}, rewards={"a": paid[t]})["a"] for t in range(3)]
    for b in range(4):
        policy.reset(["a_0", "a_1"])
        for t in range(3):
            mine, rewards = ({f"a_{i}": x[t, b, i].numpy() for i in (0, 1)} for x in (seen, paid))
            actions = list(policy.act(mine, rewards=rewards).values())
            np.testing.assert_allclose(actions, batched[t][b], atol=1e-5)
    restarted = Slots.everyone(seen[0], torch.ones(4, 2, dtype=torch.bool))
    again = policy.act_batch({"a": restarted}, rewards={"a": paid[0]})
    torch.testing.assert_close(again["a"], batched[0])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"b": torch.zeros(4, 2, 2)}, "no group 'b'"),
        ({"a": torch.zeros(4, 2)}, r"is \[4, 2\].*\[B, 2, 2\]"),
        ({"a": {"x": torch.zeros(4, 2, 2)}}, "missing"),
        ({"a": torch.zeros(5, 2, 2)}, "remembers 4 environments"),
    ],
)
def test_act_batch_explains_wrong_input(given, words):
    policy = lively_policy(PAIR, memory="gru")
    policy.act_batch({"a": torch.zeros(4, 2, 2)})
    with pytest.raises(UsageError, match=words):
        policy.act_batch(given)


def test_a_fresh_process_needs_only_the_file():
    policy = lively_policy(PAIR, memory="gru")
    policy.save("lone.safetensors")
    script = (
        "import sys, mappo\n"
        "print(mappo.Policy.load('lone.safetensors').act({'a_1': [0.5, -0.2]})['a_1'].tolist())\n"
        "assert not {'pettingzoo', 'mappo_envs', 'mappo.trainer'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script])
    np.testing.assert_allclose(json.loads(printed), policy.act({"a_1": SEEN})["a_1"], atol=1e-6)


def rewrite(file, change):
    """Edit the description, with a checksum to match."""
    document, tensors = unpack(file)
    change(document["policy"])
    file.write_bytes(pack(document, tensors))


def test_code_that_a_file_names_runs_only_with_trust(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    policy = lively_policy(PAIR, encoder=Encoder)
    Path("marked.py").write_text(f"open('ran', 'w').close()\nfrom {HERE} import Encoder")
    rewrite(policy.save("saved"), lambda p: p["code"].update(encoder="marked.py:Encoder"))
    with pytest.raises(UsageError, match=r"marked\.py:Encoder.*trust=True"):
        Policy.load("saved")
    passed = Policy.load("saved", encoder=Encoder)
    assert not Path("ran").exists()
    trusted = Policy.load("saved", trust=True)
    assert Path("ran").exists()
    for loaded in (passed, trusted):
        np.testing.assert_equal(loaded.act({"a_0": SEEN}), policy.act({"a_0": SEEN}))


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def with_space(key, **space):
    return edit(lambda policy: policy["groups"]["a"].update({key: space}))


def flip_last_byte(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(change):
    return lambda file: rewrite(file, change)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (Path.unlink, "There is no"),
        (lambda file: file.write_bytes(b""), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "damaged"),
        (flip_last_byte, "checksum"),
        (lambda file: file.write_bytes(pickle.dumps(Marker())), "not a mappo file"),
        (lambda file: torch.save(Marker(), file), "not a mappo file"),
        (lambda file: save_file({"weight": torch.ones(2)}, file), "not a mappo file"),
        (lambda file: file.write_bytes(pack({"format": 99}, {})), "format 99"),
        (lambda file: file.write_bytes(pack({}, {})), "does not describe"),
        (edit(lambda p: p.update(groups={})), "does not describe"),
        (edit(lambda p: p.update(groups={"../a": p["groups"]["a"]})), "plain name"),
        (edit(lambda p: p.update(code={"__class__": "json:loads"})), "does not describe"),
        (edit(lambda p: p["groups"]["a"].update(action_space={"type": 1})), "does not describe"),
        (edit(lambda p: p["model"].update(memory="tape")), "does not describe"),
        (edit(lambda p: p["model"].update(hidden=[10**6, 10**6])), "outsize"),
        (edit(lambda p: p["model"].update(memory="gru", memory_size=10**6)), "outsize"),
        (with_space("action_space", type="Discrete", n=10**11, start=0, dtype="int64"), "outsize"),
        (with_space("observation_space", type="MultiBinary", n=10**7), "outsize"),
        (with_space("observation_space", type="Box", shape=[10**5, 10**5, 3]), "over 134,217,728"),
        (edit(lambda p: p["model"].update(hidden=[5, 5])), "do not fit"),
    ],
)
def test_a_bad_file_gives_a_short_error(spoil, words):
    file = lively_policy(PAIR).save("p.safetensors")
    spoil(file)
    with pytest.raises(UsageError, match=words) as caught:
        Policy.load(file)
    assert "p.safetensors" in str(caught.value)
    assert len(str(caught.value)) < 320
    assert not Path("ran").exists()


def test_loading_leaves_the_global_random_stream_alone():
    file = lively_policy(PAIR).save("saved")
    before = torch.get_rng_state()
    Policy.load(file).act({"a_0": SEEN}, deterministic=False)
    assert torch.equal(torch.get_rng_state(), before)
