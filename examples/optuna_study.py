"""Search a recipe's learning rate and weight decay with Optuna, which stops the trials that fall behind.

pip install optuna
python optuna_study.py postnet/demo --trials 10
lightning-models compare study/trial-*
"""

import argparse
from pathlib import Path

import optuna
from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_models import TrainingDivergedError, load_recipe
from lightning_models.cli import CLI


class Pruning(Callback):
    """Reports by step, since a recipe may validate several times in an epoch."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.best, self.is_pruned = trial, float("inf"), False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        loss = float(trainer.callback_metrics[pl_module.monitor]) * (-1 if pl_module.monitor_mode == "max" else 1)
        self.best = min(self.best, loss)
        self.trial.report(loss, trainer.global_step)
        self.is_pruned = self.trial.should_prune()
        trainer.should_stop |= self.is_pruned  # Unlike an exception, this lets the run save itself.


def objective(trial: optuna.Trial, recipe: str, folder: Path, flags: list[str]) -> float:
    """The best monitored score, negated where more is better."""
    usual = load_recipe(recipe)["model"].get("optimizer", {}).get("lr", 1e-3)
    lr = trial.suggest_float("lr", usual / 30, usual * 10, log=True)
    weight_decay = trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True)
    settings = [f"--model.optimizer.lr={lr}", f"--model.optimizer.weight_decay={weight_decay}"]
    settings += [f"--trainer.default_root_dir={folder}/trial-{trial.number}"]
    pruning = Pruning(trial)
    cli = CLI(args=["--config", recipe, *flags, *settings], trainer_defaults={"callbacks": [pruning]}, run=False)
    try:
        cli.trainer.fit(cli.model, cli.datamodule)
    except TrainingDivergedError as error:
        raise optuna.TrialPruned(str(error)) from error
    if pruning.is_pruned:
        raise optuna.TrialPruned
    return pruning.best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Further flags go to every trial, as to `fit`.", allow_abbrev=False)
    parser.add_argument("recipe")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--folder", type=Path, default=Path("study"))
    options, flags = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        study_name=options.recipe,
        storage=f"sqlite:///{options.folder}/study.db",  # The same command adds trials to the study.
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        sampler=optuna.samplers.TPESampler(seed=len(list(options.folder.glob("trial-*")))),
    )
    study.optimize(lambda trial: objective(trial, options.recipe, options.folder, flags), options.trials)
    print(f"The best is {options.folder}/trial-{study.best_trial.number}, with {study.best_params}")
