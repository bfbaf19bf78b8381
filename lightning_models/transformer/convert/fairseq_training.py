"""Where a run of fairseq or of NVIDIA's fork stood, and how it was being trained."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_models.checkpoints.importing import OptimizerStates
from lightning_models.core.loops import Position
from lightning_models.core.reporting import warn
from lightning_models.optim.schedules import Plateau
from lightning_models.transformer.convert.fairseq_weights import (
    OUTPUT_TABLE,
    SOURCE_TABLE,
    TARGET_TABLE,
    convert,
    our_name,
)

_MOMENTS = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "nag": ("momentum_buffer",),
    "sgd": ("momentum_buffer",),
    "adagrad": ("sum",),
}
_TIED = {
    "all": {TARGET_TABLE: SOURCE_TABLE, OUTPUT_TABLE: SOURCE_TABLE},
    "decoder": {OUTPUT_TABLE: TARGET_TABLE},
    "none": {},
}
_UNUSED = ("encoder_layerdrop", "decoder_layerdrop", "quant_noise_pq", "quant_noise_scalar", "sentence_avg")


def _listed(value: Any) -> list[Any]:
    """The oldest files hold lists as they were typed."""
    if isinstance(value, str):
        return [float(number) for number in re.findall(r"[\d.]+(?:e-?\d+)?", value)]
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class OldRun:
    contents: Mapping[str, Any]
    options: Mapping[str, Any]
    is_nvidias: bool

    @property
    def _history(self) -> Mapping[str, Any]:
        history: list[dict[str, Any]] = self.contents.get("optimizer_history") or [{}]
        return history[-1]

    @property
    def _saved_optimizer(self) -> Mapping[str, Any]:
        return self.contents.get("last_optimizer_state") or {}

    @property
    def _latest_rate(self) -> float:
        return float((self._saved_optimizer.get("param_groups") or [{}])[0].get("lr", 0))

    @property
    def _update_freq(self) -> list[int]:
        return [int(count) for count in _listed(self.options.get("update_freq", 1))]

    @property
    def position(self) -> Position:
        iterator = (self.contents.get("extra_state") or {}).get("train_iterator") or {}
        # With a version, the epoch is the one in hand, counted from 1. Without, it is the last one that was begun.
        return Position(self._history.get("num_updates", 0), max(iterator.get("epoch", 0) - ("version" in iterator), 0))

    @property
    def plateau(self) -> Plateau:
        if self.options.get("lr_scheduler") != "reduce_lr_on_plateau":
            return Plateau()
        peak, best = _listed(self.options["lr"])[0], (self._history.get("lr_scheduler_state") or {}).get("best")
        is_warm = self.position.step >= self.options.get("warmup_updates", 0)
        factor = self._latest_rate / peak if self._latest_rate and is_warm else 1.0
        return Plateau(factor, best) if isinstance(best, float) else Plateau(factor)

    def model_settings(self, ids: int) -> dict[str, Any]:
        """The loss, optimiser and schedule, as far as they are stored and are ours too."""
        options, settings = self.options, dict[str, Any]()
        if "criterion" in options:  # fairseq spreads the smoothing over the other ids; NVIDIA and we, over all.
            smoothing = options.get("label_smoothing", 0.0) if "smoothed" in options["criterion"] else 0.0
            settings["label_smoothing"] = smoothing * (1 if self.is_nvidias else ids / (ids - 1))
        for name, section in (("optimizer", self._optimizer), ("lr_scheduler", self._schedule)):
            if name not in options or "lr" not in options:
                continue
            if found := section(options[name], _listed(options["lr"])):
                settings |= found
            else:
                warn(f"The {name} {options[name]} is not carried over. Before training on, choose one of ours.")
        if len(set(self._update_freq)) > 1:
            settings["update_freq"] = self._update_freq
        if unused := [name for name in _UNUSED if options.get(name)]:
            warn(f"Further training will be without {', '.join(unused)}. Translations are the same.")
        return settings

    def _optimizer(self, kind: str, rates: list[float]) -> dict[str, Any]:
        options = self.options
        own = {
            "adam": {
                "name": "adamw",  # The originals' Adam decays weights as AdamW does.
                "betas": tuple(_listed(options.get("adam_betas", (0.9, 0.999)))),
                "eps": options.get("adam_eps", 1e-8),
            },
            "nag": {"name": "sgd", "momentum": options.get("momentum", 0.99), "nesterov": True},
            "sgd": {"name": "sgd", "momentum": options.get("momentum", 0.0)},
            "adagrad": {"name": "adagrad"},
        }
        shared = {"lr": rates[0], "weight_decay": options.get("weight_decay", 0.0), "betas": None}
        return {f"optimizer.{name}": value for name, value in (shared | own[kind]).items()} if kind in own else {}

    def _schedule(self, kind: str, rates: list[float]) -> dict[str, Any]:
        options = self.options
        warmup, start = options.get("warmup_updates", 0), max(options.get("warmup_init_lr", 0.0), 0.0)
        anneal = options.get("force_anneal")
        own: dict[str, dict[str, Any]] = {
            "inverse_sqrt": {"name": "inverse_sqrt"},
            "reduce_lr_on_plateau": {"name": "plateau", "patience": options.get("lr_patience", 0)},
            "fixed": {
                "name": "fixed",
                "epoch_lrs": rates if len(rates) > 1 else [],
                # Since it has had a `cfg`, fairseq counts epochs from 1.
                "anneal_from_epoch": anneal and anneal - bool(self.contents.get("cfg")),
            },
        }
        shared = {"warmup_steps": warmup, "warmup_init_lr": start, "shrink": options.get("lr_shrink", 0.1)}
        return {f"schedule.{name}": value for name, value in (shared | own[kind]).items()} if kind in own else {}

    def run_settings(self) -> dict[str, Any]:
        """What `fit` takes besides the model and the data. Limits that the run has reached are left out."""
        options, position, counts, trainer = self.options, self.position, self._update_freq, dict[str, Any]()
        if options.get("max_update", 0) > position.step:
            trainer["max_steps"] = options["max_update"]
        if options.get("max_epoch", 0) > position.epoch:
            trainer["max_epochs"] = options["max_epoch"]
        if options.get("clip_norm", 0) > 0 and not self.is_nvidias:  # NVIDIA's script never applies it.
            trainer["gradient_clip_val"] = options["clip_norm"]
        if len(set(counts)) == 1:
            trainer["accumulate_grad_batches"] = counts[0]
        batches = options.get("distributed_world_size", 1) * counts[min(position.epoch, len(counts) - 1)]
        return {"trainer": trainer, "original_batch": options.get("max_tokens", 0) * batches or None}

    def data_settings(self) -> dict[str, Any]:
        options = self.options
        found = {"max_tokens": options.get("max_tokens"), "batch_size": options.get("batch_size")}
        found["batch_size"] = found["batch_size"] or options.get("max_sentences")
        found["batch_multiple"] = options.get("required_batch_size_multiple", 8) if options else None
        return {name: value for name, value in found.items() if value is not None} | {"clean": False}

    def optimizer_states(self, weights: Mapping[str, Tensor], tying: str) -> OptimizerStates:
        """Under our names; empty where there is none that fits `weights`, which have the original's names."""
        kind, saved = self.options.get("optimizer"), self._saved_optimizer
        tied, firsts = _TIED[tying], dict[str, str]()
        for name in weights:  # The optimiser numbers parameters in this order, a tied one where it first comes.
            ours = our_name(name)
            firsts.setdefault(tied.get(ours, ours), name)
        shapes = {name: weights[name].shape for name in firsts.values()}
        try:
            states = [saved["state"][number] for group in saved["param_groups"] for number in group["params"]]
            moments = {
                moment: convert(_by_name([state[moment] for state in states], shapes))
                for moment in _MOMENTS[kind or ""]
            }
            step = float(states[0].get("step", self.position.step))  # Apex keeps it elsewhere.
            # fairseq's Nesterov buffer is the step itself, where torch's is the gradients' sum.
            scale = -1 / (saved["param_groups"][0].get("lr_old") or self._latest_rate) if kind == "nag" else 1
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return {}
        result: OptimizerStates = {}
        for moment, tensors in moments.items():
            for name, tensor in tensors.items():
                counted = {} if moment == "momentum_buffer" else {"step": torch.tensor(step)}
                result.setdefault(tied.get(name, name), counted)[moment] = (tensor.float() * scale).contiguous()
        return result


def _by_name(tensors: list[Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    if len(tensors) == 1:  # Under fp16, fairseq trains one flat copy of all parameters.
        parts = tensors[0].split([shape.numel() for shape in shapes.values()])
        tensors = [part.view(shape) for part, shape in zip(parts, shapes.values(), strict=True)]
    if [tensor.shape for tensor in tensors] != list(shapes.values()):
        raise ValueError("the state is that of other parameters")
    return dict(zip(shapes, tensors, strict=True))
