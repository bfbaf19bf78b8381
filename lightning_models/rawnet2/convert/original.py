"""Reading the checkpoints of Jung's trainer, of the Ascend port, and of the published network."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_models.checkpoints.importing import (
    Original,
    adam_states,
    continuation,
    count_numbered,
    named_tensors,
    only_parameters,
    renamed,
    settle,
)
from lightning_models.checkpoints.loading import Model, with_weights
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.core.loops import Position
from lightning_models.core.reporting import say
from lightning_models.errors import InputError
from lightning_models.rawnet2.anonymity import unnamed_speakers
from lightning_models.rawnet2.network.architecture import Architecture

_RENAMES = {
    r"^ln\.gamma": "front.gain",
    r"^ln\.beta": "front.offset",
    r"^first_conv\.(low|band)_hz_": r"front.filters.\1",
    r"^first_bn": "front_norm",
    r"^fc_attention(\d+)\.0": r"blocks.\1.scaling",
    r"^block(\d+)\.0": r"blocks.\1",
    r"\.bn1\.": ".input_norm.",
    r"\.conv1\.": ".first.",
    r"\.bn2\.": ".inner_norm.",
    r"\.conv2\.": ".second.",
    r"\.conv_downsample\.": ".shortcut.",
    r"\.frm\.fc\.": ".scaling.",
    r"^bn_before_gru": "final_norm",
    r"^fc1_gru": "embedding",
    r"^fc2_gru": "classifier",
}
_ASSUMED = {"sample_rate": Architecture.sample_rate, "sinc_taps": Architecture.sinc_taps, "overlap": 11_810}


def _is_published(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("fc_attention") for name in tensors)


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # The published network stores `bn1`, and throws its output away.
    dropped = ".bn1." if _is_published(tensors) else None
    kept = {name: tensor for name, tensor in tensors.items() if dropped is None or dropped not in name}
    return {name: x.flatten() if ".front." in name else x for name, x in renamed(kept, _RENAMES).items()}


def _sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    blocks = range(count_numbered(weights, r"block(\d+)"))
    return {
        "window": weights["ln.gamma"].numel(),
        "sinc_filters": len(weights["first_conv.low_hz_"]),
        "channels": [len(weights[f"block{index}.0.conv2.weight"]) for index in blocks],
        "gru_size": weights["gru.weight_hh_l0"].shape[1],
        "gru_layers": count_numbered(weights, r"gru\.weight_hh_l(\d+)"),
        "embedding_size": len(weights["fc1_gru.weight"]),
        "pre_activation": not _is_published(weights),
    }


def _optimizer_beside(path: Path) -> Any:
    """Jung's trainer rewrites `best_opt_eval.pt` with each `TA_<epoch>_<eer>.pt`, so it belongs to the latest."""
    epochs = {file: int(match[1]) for file in path.parent.iterdir() if (match := re.match(r"TA_(\d+)_", file.name))}
    is_latest = path.name == "best_eval.pt" or epochs.get(path) == max(epochs.values(), default=-1)
    saved = path.with_name("best_opt_val.pt" if path.name == "best_val.pt" else "best_opt_eval.pt")
    if not saved.is_file():
        return None
    if not is_latest and path.name != "best_val.pt":
        say(f"{saved} is left aside: it belongs to the latest TA_<epoch>_<eer>.pt.")
        return None
    say(f"Reading the optimiser's state from {saved}.")
    return read_inert(saved)


def read(path: Path, given: Mapping[str, Any]) -> tuple[Original, int]:
    """Also gives the number of speakers."""
    contents = read_inert(path)
    fields = contents if isinstance(contents, Mapping) else {}
    weights = named_tensors(fields.get("model", fields))
    if "param_groups" in fields:
        raise InputError(f"{path} holds an optimiser's state. Give the weights beside it, and it is read with them.")
    try:
        determined = _sizes(weights)
    except (LookupError, TypeError):
        raise InputError(
            f"{path} holds no whole RawNet2 of Jung's, whose weights are named ln, first_conv, block0 and so on. "
            "(The RawNet2 of ASVspoof is another network.) Give another file."
        ) from None
    if _is_published(weights):
        say(f"{path} has the published network's keys, so each block's first convolution reads its raw input.")
    # The optimiser's second group is the batch norms, which have no decay.
    in_groups = dict(sorted(only_parameters(weights).items(), key=lambda item: "bn" in item[0]))
    states, step = adam_states(fields.get("optimizer") or _optimizer_beside(path), in_groups, convert)
    epoch = fields.get("epoch", int(match[1]) + 1 if (match := re.match(r"TA_(\d+)_", path.name)) else None)
    position = Position(step, epoch if isinstance(epoch, int) and step else 0)
    settings = settle(path, determined=determined, assumed=_ASSUMED, given=given)
    return Original(settings, convert(weights), position, states), len(weights.get("fc2_gru.weight", ()))


def read_model(kind: type[Model], path: Path, settings: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    """The settings `trials`, `trials_dir` and `cohort_dir` go to `calibrate`."""
    places = {name: settings.pop(name) for name in ("trials", "trials_dir", "cohort_dir") if name in settings}
    original, speakers = read(path, settings)
    model: Any = with_weights(kind, original.settings, unnamed_speakers(speakers), original.weights, path)
    if "trials" in places:
        model.calibrate(**places)
    elif places:
        raise InputError(f"{min(places)} is for calibrating, so give trials too.")
    else:
        say("The model has no threshold until it is calibrated on a trial list: give the setting `trials`.")
    return model, continuation(model, original.position, original.optimizer_states)
