"""`--optimizer` and `--lr_scheduler` for models whose networks are built late, or that have several."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from jsonargparse import Namespace

from lightning_models.checkpoints.format import class_path
from lightning_models.core.catalog import is_shipped
from lightning_models.core.framework import LightningArgumentParser, LightningCLI, ReduceLROnPlateau, instantiate_class
from lightning_models.core.reporting import warn
from lightning_models.errors import InputError

_REPLACED = {"optimizer": "model.optimizer", "lr_scheduler": "model.schedule"}


def _optimizer(init: dict[str, Any], weights: Iterable[torch.Tensor], **changes: Any) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = instantiate_class((weights,), init | {"init_args": init["init_args"] | changes})
    return optimizer


def _scheduler(init: dict[str, Any], interval: str, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    scheduler = instantiate_class(optimizer, init)
    # Our recipes validate by steps, so an early epoch may have no score yet.
    watched = {"monitor": scheduler.monitor, "strict": False} if isinstance(scheduler, ReduceLROnPlateau) else {}
    return {"scheduler": scheduler, "interval": interval, **watched}


def _through(hook: Callable[..., Any], model: Any) -> Any:
    """For a subclass of the CLI that overrides `configure_optimizers`."""
    made = model.optimizer_for("")
    return hook(model, made["optimizer"], model.scheduler_factory and made["lr_scheduler"]["scheduler"])


def _init_of(registered: dict[str, Any], config: Namespace) -> dict[str, Any] | None:
    """The class and arguments under the key that Lightning would configure by itself, if the user gave any."""
    for key, (kind, link) in registered.items():
        if link == "AUTOMATIC" and (given := config.get(key)) is not None:
            init: dict[str, Any] = given.as_dict()
            return (
                {"init_args": {}} | init
                if isinstance(kind, tuple)
                else {"class_path": class_path(kind), "init_args": init}
            )
    return None


def install(cli: LightningCLI, parser: LightningArgumentParser, config: Namespace, typed: set[str]) -> None:
    model, inits = cli.model, {"optimizer": _init_of(parser._optimizers, config)}
    inits["lr_scheduler"] = _init_of(parser._lr_schedulers, config)
    for option, section in _REPLACED.items():
        if inits[option] and (ignored := sorted(name for name in typed if f"{name}.".startswith(f"{section}."))):
            raise InputError(
                f"--{option} replaces {section}, so --{ignored[0]} would do nothing. Leave one of them out."
            )
    if inits["optimizer"]:
        model.optimizer_factory = partial(_optimizer, inits["optimizer"])
    if inits["lr_scheduler"]:
        model.scheduler_factory = partial(_scheduler, inits["lr_scheduler"], config.lr_scheduler_interval)
    elif config.lr_scheduler_interval != "epoch":
        raise InputError(
            "--lr_scheduler_interval needs an --lr_scheduler. The model's own schedule steps at every update."
        )
    if not any(inits.values()):
        return
    owners = [kind for kind in type(model).__mro__ if "configure_optimizers" in vars(kind)]
    if type(cli).configure_optimizers is not LightningCLI.configure_optimizers and model.automatic_optimization:
        model.configure_optimizers = partial(_through, cli.configure_optimizers, model)
    elif not is_shipped(owners[0]):
        warn(f"--optimizer and --lr_scheduler take the place of {owners[0].__name__}.configure_optimizers.")
        model.configure_optimizers = partial(vars(next(filter(is_shipped, owners)))["configure_optimizers"], model)


def check_stock(config: Namespace) -> None:
    """For other LightningModules, refuse what Lightning would pass over in silence."""
    if config.get("lr_scheduler") and not config.get("optimizer"):
        raise InputError(
            "--lr_scheduler needs an --optimizer, since this module makes its own in configure_optimizers."
        )
    if config.lr_scheduler_interval != "epoch":
        raise InputError("--lr_scheduler_interval needs a subclass of lightning_models.BaseModule.")
