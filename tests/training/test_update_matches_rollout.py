"""Before any optimiser step, the update must compute what the collector computed."""

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.support.small_tasks import Churn
from tests.support.trainers import FROZEN, small_trainer
from tests.support.updates import Passes, copied

CRITICS = [
    {"critic.input": "state"},
    {"critic.input": "state", "critic.own_observation": False},
    {"critic.input": "observations"},
    {"critic.input": "local"},
    {"critic.pool": "mean"},
    {"critic.pool": "attention"},
]
EVERYTHING = dict.fromkeys(["model.previous_action", "model.previous_reward"], True) | {
    "model.activation": "relu",
    "critic.actions": True,
    "env.reward": "team",
    "ppo.minibatches": 3,
    "rollout.length": 13,
}
choices = st.fixed_dictionaries(
    {
        "env.kwargs": st.fixed_dictionaries(
            {name: st.booleans() for name in ("deaths", "turns", "masks")}
        ),
        "env.reward": st.sampled_from(["individual", "team"]),
        "model.previous_action": st.booleans(),
        "model.previous_reward": st.booleans(),
        "model.activation": st.sampled_from(["relu", "tanh"]),
        "model.layer_norm": st.booleans(),
        "model.chunk": st.sampled_from([5, 1, 4, 20]),
        "critic.actions": st.booleans(),
        "rollout.length": st.sampled_from([13, 8]),
        "ppo.minibatches": st.sampled_from([1, 3]),
        "ppo.block_steps": st.sampled_from([1000, 12]),
        "ppo.kl_penalty": st.sampled_from([0, 0.2]),
    }
)


def second_update(*keys, **parts):
    """The second starts mid-episode, from carried memories and with statistics that have moved."""
    trainer = small_trainer(Churn, FROZEN, {"model.head_gain": 2, "ppo.clip": 1e-4}, *keys, **parts)
    with torch.no_grad():
        for parameter in trainer.networks.critic.heads.parameters():
            parameter.mul_(5)
    trainer.loop.step()
    for callback in parts.get("callbacks", []):
        callback.__init__()
    kept = {}

    def keep(rollout):
        moments = trainer.networks.value_moments
        values = {name: moments[name](x[:-1]) for name, x in rollout.values.items()}
        kept.update(rollout=copied(rollout), values=values)

    return trainer.loop.step(keep), kept["rollout"], kept["values"]


def assert_same_rows(passes, field, expected):
    got = torch.cat([getattr(one, field)[one.mask] for one in passes]).detach()
    assert expected.std() > 0.005, "the weights are large enough for a mix-up to show"
    torch.testing.assert_close(got.sort().values, expected.sort().values, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize("critic", CRITICS, ids=lambda keys: "-".join(map(str, keys.values())))
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example(keys=EVERYTHING)
@given(keys=choices)
def test_the_update_sees_the_log_probs_and_values_of_collection(memory, critic, keys):
    passes = Passes()
    metrics, rollout, values = second_update(
        keys, critic, {"model.memory": memory}, callbacks=[passes]
    )
    for name, group in rollout.inputs.groups.items():
        log_prob = rollout.decisions[name].log_prob
        assert_same_rows(passes.actor[name], "log_prob", log_prob[group.acting])
        assert_same_rows(passes.critic[name], "value", values[name][group.live])
        assert metrics[f"clip_fraction/{name}"] == 0  # so each row also met its own old value


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize("minibatches", [1, 3])
def test_watching_the_update_does_not_change_it(memory, minibatches):
    keys = EVERYTHING | {"model.memory": memory, "ppo.minibatches": minibatches}
    plain, watched = second_update(keys)[0], second_update(keys, callbacks=[Passes()])[0]
    for name in plain:
        if not name.startswith("time/"):
            assert plain[name] == pytest.approx(watched[name], rel=1e-4, abs=1e-5), name
