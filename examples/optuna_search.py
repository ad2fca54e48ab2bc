"""A search with Optuna, which stops the trials that fall behind. Needs `pip install optuna`.

python examples/optuna_search.py [STEPS [TRIALS]]
"""

import sys

import optuna

import mappo


def objective(trial: optuna.Trial, base: mappo.Config) -> float:
    config = base.replace(
        {
            "name": f"trial-{trial.number}",
            "ppo.lr": trial.suggest_float("ppo.lr", 1e-5, 3e-2, log=True),
            "ppo.epochs": trial.suggest_int("ppo.epochs", 1, 4),
        }
    )
    # The study is in memory, so a job that is requeued runs all its trials again.
    with mappo.Trainer(config, continue_run=False) as trainer:  # which also saves a pruned run
        trial.set_user_attr("run", str(trainer.run_dir))
        for metrics in trainer:
            if "return/agent" in metrics:  # there is none until an episode has ended
                trial.report(metrics["return/agent"], int(metrics["env_steps"]))
                if trial.should_prune():
                    raise optuna.TrialPruned
    return mappo.evaluate(trainer.run_dir).scores["agent"].mean


if __name__ == "__main__":
    base = mappo.Config.load("navigation", "seed=0", f"steps={(sys.argv[1:] or [50_000])[0]}")
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=base.steps // 4),
    )
    # A run whose loss became NaN counts as failed, and the search goes on.
    trials = int(sys.argv[2]) if sys.argv[2:] else 12
    study.optimize(lambda trial: objective(trial, base), trials, catch=mappo.RunError)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    best = f"{study.best_trial.user_attrs['run']} scores {study.best_value:.2f}"
    print(f"{len(pruned)} of {trials} trials were pruned. {best} with {study.best_params}.")
