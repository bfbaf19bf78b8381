"""Holding a command's settings to the checkpoint that `model.init_from` names."""

from typing import Any

from lightning_models.cli.runs import same_path
from lightning_models.cli.sources import Sources
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, local_path
from lightning_models.errors import InputError
from lightning_models.files.remote import is_url


def check_start(settings: dict[str, Any], sources: Sources) -> None:
    """The checkpoint's architecture has replaced the configs'. Refuse what was typed against it."""
    if not sources.architecture:
        if sources.trains and sources.fine_tunes and sources.ckpt_path is None:
            raise InputError("This recipe fine-tunes a trained model. Name its checkpoint with --model.init_from.")
        return
    start, now = settings["model"]["init_from"], flatten(settings)
    if sources.ckpt_path is not None:
        origin = sources.record.get("fine_tuned_from")
        # A file may have moved.
        can_tell = all(is_url(path) or local_path(str(path)).exists() for path in (start, origin))
        if origin is None or (can_tell and not same_path(start, origin)):
            raise InputError(
                f"{sources.ckpt_path} belongs to a run that did not start from model.init_from {start}. "
                "To fine-tune, give a new --trainer.default_root_dir and no --ckpt_path."
            )
        return
    fixed, stored = flatten({"model": sources.architecture}), sources.start
    # These shape a network only when it is made afresh.
    unused = {"model.preset": stored["hyper_parameters"].get("preset")}
    if not now.get("model.new_vocabulary"):
        data = stored.get("datamodule_hyper_parameters", {})
        unused |= {f"data.{name}": data.get(name) for name in getattr(sources.data_class, "build_settings", ())}
    for name, value in (fixed | unused).items():
        asked = [x for x in (now.get(name, value), sources.environment_values.get(name, value)) if x != value]
        if asked and (name in fixed or name in sources.typed):
            raise InputError(
                f"{start} was made with {name} {value}, so fine-tuning it cannot use {asked[0]}. Leave that out, or "
                "train a new model without --model.init_from."
            )
    given = sources.given
    if replaced := [f"{name}={value}" for name, value in fixed.items() if given.get(name) not in (None, value)]:
        say(f"{start} sets {', '.join(replaced)}, in place of the config's.")
