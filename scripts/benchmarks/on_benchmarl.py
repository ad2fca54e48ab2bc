"""BenchMARL's MAPPO on VMAS's simple_spread, with the work of MLP or GRU: NAME DEVICE.

Evaluation, loggers and checkpoints are off, and parameters are shared in actor and critic.
"""

import json
import sys
import tempfile
from time import perf_counter
from typing import Any

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from torch import nn

STEPS = 128 * 25
WARM_UP, TIMED = 2, {"MLP": 10, "GRU": 4}


class Clock(Callback):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_end(self, *_: Any) -> None:
        self.times.append(perf_counter())


def model(name: str) -> Any:
    if name == "MLP":
        return MlpConfig(num_cells=[64, 64], layer_class=nn.Linear, activation_class=nn.ReLU)
    dense = MlpConfig(num_cells=[64], layer_class=nn.Linear, activation_class=nn.ReLU)
    gru = GruConfig.get_from_yaml()
    gru.hidden_size, gru.mlp_num_cells = 64, []
    return SequenceModelConfig([dense, gru], intermediate_sizes=[64])


def main(name: str, device: str) -> None:
    began, clock = perf_counter(), Clock()
    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
    task.config["max_steps"] = 25
    with tempfile.TemporaryDirectory() as folder:
        config = ExperimentConfig.get_from_yaml()
        vars(config).update(
            sampling_device=device,
            train_device=device,
            buffer_device=device,
            prefer_continuous_actions=False,
            on_policy_collected_frames_per_batch=STEPS,
            on_policy_n_envs_per_worker=128,
            on_policy_n_minibatch_iters=10,
            on_policy_minibatch_size=STEPS,
            max_n_frames=STEPS * (WARM_UP + TIMED[name]),
            evaluation=False,
            render=False,
            loggers=[],
            create_json=False,
            save_folder=folder,
        )
        algorithm = MappoConfig.get_from_yaml()
        Experiment(task, algorithm, model(name), 0, config, model(name), [clock]).run()
    warm = clock.times[WARM_UP - 1]
    speed = STEPS * TIMED[name] / (clock.times[-1] - warm)
    print(json.dumps({"steps_per_second": speed, "warm_up_seconds": warm - began}))


if __name__ == "__main__":
    main(*sys.argv[1:])
