"""RLlib's PPO with one shared policy on mpe2's simple_spread, with the work of PYTHON.

It has no centralized critic. Arguments, if given: runners, and environments per runner.
"""

import json
import os
import sys
from time import perf_counter
from typing import Any

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

STEPS, TIMED = 128 * 25, 3


def spread(_: Any) -> Any:
    from mpe2 import simple_spread_v4

    return ParallelPettingZooEnv(simple_spread_v4.parallel_env())


def main(runners: int = 2, envs: int = 16) -> None:
    began = perf_counter()
    ray.init(num_cpus=runners + 1, include_dashboard=False, _node_ip_address="127.0.0.1")
    register_env("spread", spread)
    model = DefaultModelConfig(
        fcnet_hiddens=[64, 64], fcnet_activation="relu", vf_share_layers=False
    )
    algorithm = (
        PPOConfig()
        .environment("spread", disable_env_checking=True)
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=envs)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config=model)
        # A minibatch counts agent steps, so this is the whole batch.
        .training(train_batch_size_per_learner=STEPS, minibatch_size=3 * STEPS, num_epochs=10)
        .training(use_kl_loss=False)
        .experimental(_validate_config=False)
        .build_algo()
    )
    before = algorithm.train()["num_env_steps_sampled_lifetime"]
    warm = perf_counter()
    for _ in range(TIMED):
        after = algorithm.train()["num_env_steps_sampled_lifetime"]
    speed = float(after - before) / (perf_counter() - warm)
    print(json.dumps({"steps_per_second": speed, "warm_up_seconds": warm - began}), flush=True)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
