"""Building an optimiser from its settings."""

import importlib
import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from lightning_models.core.reporting import warn
from lightning_models.core.settings import check_choices, check_range, plain
from lightning_models.errors import InputError
from lightning_models.optim.muon import Muon
from lightning_models.optim.parameters import select_parameters

_OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "muon": Muon,
}
_NPU_FUSED = {"adam": "NpuFusedAdam", "adamw": "NpuFusedAdamW", "sgd": "NpuFusedSGD"}
_ORIGIN = "settings"  # In a parameter group, what it was made from.
_SCHEDULED = ("lr", "betas", "momentum")  # What torch's schedulers write.


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimiser. A setting left at null takes the optimiser's own default.

    Args:
        name: The algorithm. `muon` trains the hidden matrices by Muon and everything else by AdamW.
        lr: The peak learning rate.
        weight_decay: Decoupled for `adamw` and `muon`; added to the gradient for the others.
        no_decay: Parts of parameter names that get no weight decay, such as `bias` or `*norm`.
        betas: Adam's two averaging factors.
        eps: The constant added to Adam's or Adagrad's denominator.
        amsgrad: Use Adam's AMSGrad variant.
        momentum: The momentum of SGD or Muon.
        nesterov: Use SGD's Nesterov variant.
        adam_lr: Under `muon`, the peak learning rate of what AdamW trains. Null means `lr`.
        npu_fused: On an NPU, use Huawei's fused `adam`, `adamw` or `sgd` in place of torch's.
    """

    name: Literal["adam", "adamw", "sgd", "adagrad", "muon"] = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    no_decay: list[str] = field(default_factory=list)
    betas: tuple[float, float] | None = None
    eps: float | None = None
    amsgrad: bool | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    adam_lr: float | None = None
    npu_fused: bool = False

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "lr", "adam_lr", "weight_decay", "eps", low=0)
        check_range(self, "momentum", low=0, below=1)
        if self.npu_fused and self.name not in _NPU_FUSED:
            raise InputError(f"npu_fused needs one of {', '.join(_NPU_FUSED)}, but the optimiser is {self.name}.")

    def at_lr(self, lr: float | None) -> "OptimizerSettings":
        """With another peak rate, if one is given. `adam_lr` keeps its ratio to it."""
        return (
            self if lr is None else replace(self, lr=lr, adam_lr=self.adam_lr and self.adam_lr * lr / (self.lr or lr))
        )


def build_optimizer(
    module: nn.Module,
    settings: OptimizerSettings,
    *,
    prefix: str | tuple[str, ...] = "",
    adamw_parts: Sequence[str] = (),
    fused: bool = False,
) -> torch.optim.Optimizer:
    """An optimiser for the trainable parameters whose names start with `prefix`.

    `adamw_parts` names embeddings and the like, which Muon leaves to AdamW.
    """
    kind, is_muon = _OPTIMIZERS[settings.name], settings.name == "muon"
    undecayed = select_parameters(module, settings.no_decay, "optimizer.no_decay")
    lookups = select_parameters(module, adamw_parts, "adamw_parts")
    members = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and name.startswith(prefix):
            is_matrix = is_muon and parameter.dim() > 1 and parameter not in lookups
            members[is_matrix, parameter in undecayed].append((name, parameter))
    if not members:
        raise InputError("freeze leaves nothing to train. Name fewer parts.")
    groups = []
    for (is_matrix, is_undecayed), named in sorted(members.items(), key=lambda item: (not item[0][0], item[0][1])):
        lr = settings.adam_lr if is_muon and not is_matrix and settings.adam_lr is not None else settings.lr
        decay = 0 if is_undecayed else settings.weight_decay
        group = {"params": named, "lr": lr, "weight_decay": decay, _ORIGIN: repr(plain(settings))}
        groups.append(group | {"matrices": is_matrix} if is_muon else group)

    if settings.npu_fused and next(module.parameters()).device.type == "npu":
        kind, fused = getattr(importlib.import_module("torch_npu.optim"), _NPU_FUSED[settings.name]), False
    elif settings.npu_fused:
        warn("npu_fused is for NPUs, so torch's own optimiser is used here.")
    accepted = inspect.signature(kind).parameters
    given = {name: getattr(settings, name) for name in ("betas", "eps", "amsgrad", "momentum", "nesterov", "adam_lr")}
    given = {name: value for name, value in given.items() if value is not None}
    if unused := [name for name in given if name not in accepted and not (is_muon and name == "adam_lr")]:
        warn(f"The optimiser {settings.name} has no use for {', '.join(unused)}.")
    options: dict[str, Any] = {name: value for name, value in given.items() if name in accepted}
    if fused and settings.name in ("adam", "adamw"):
        options["fused"] = True
    try:
        optimizer = kind(groups, **options)
    except ValueError as error:
        raise InputError(f"The optimiser's settings do not fit together: {error}.") from None
    optimizer.register_load_state_dict_pre_hook(_keep_current_settings)
    optimizer.add_param_group = partial(_add_named_group, optimizer, module)  # type: ignore[method-assign]
    return optimizer


def _add_named_group(optimizer: torch.optim.Optimizer, module: nn.Module, group: dict[str, Any]) -> None:
    """Torch refuses plain parameters beside named ones, and `BaseFinetuning` adds plain ones."""
    names: dict[object, str] = {parameter: name for name, parameter in module.named_parameters()}
    given = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    place = len(optimizer.param_groups)
    named = [x if isinstance(x, tuple) else (names.get(x, f"{place}.{n}"), x) for n, x in enumerate(given)]
    type(optimizer).add_param_group(optimizer, group | {"params": named})


def is_built_from_settings(optimizer: torch.optim.Optimizer) -> bool:
    return _ORIGIN in optimizer.param_groups[0]


def _keep_current_settings(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Take each parameter's state from a checkpoint by name, so that changed settings and groups apply.

    Under unchanged settings, what a scheduler has written carries over too.
    """
    states = {
        name: saved["state"][index]
        for group in saved["param_groups"]
        for name, index in zip(group["param_names"], group["params"], strict=True)
        if index in saved["state"]
    }
    groups = optimizer.state_dict()["param_groups"]
    for group, before in zip(groups, saved["param_groups"], strict=False):
        if before.get(_ORIGIN) == group.get(_ORIGIN):
            group.update({name: before[name] for name in _SCHEDULED if name in before})
    indices = {name: i for group in groups for name, i in zip(group["param_names"], group["params"], strict=True)}
    return {"param_groups": groups, "state": {indices[name]: states[name] for name in indices if name in states}}
