"""The `mels` command."""

from typing import Any

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.cli.lightning_cli import CLI
from lightning_models.core.reporting import say
from lightning_models.datamodules.base import absolute
from lightning_models.datamodules.vocoding.prediction import Inputs
from lightning_models.errors import InputError
from lightning_models.vocoding.module import Vocoder


class _Settings(CLI):
    """Finds the model as `predict` would, and leaves it at that."""

    def predict(self, **kwargs: Any) -> None:
        if not isinstance(self.model, Vocoder):
            raise InputError("Say whose mels to write: give a vocoder's --ckpt_path, or a recipe as --config.")


def run(input: str, output: str, format: str | None, settings: list[str]) -> None:
    on_cpu = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.num_nodes=1", "--trainer.precision=32"]
    cli = _Settings(args=["predict", *settings, *on_cpu], parser_kwargs={"exit_on_error": False})
    target = absolute(output)
    suffix = f".{format or ('npy' if target.suffix.lower() == '.npy' else 'pt')}"
    inputs = Inputs(absolute(input), AUDIO_SUFFIXES, cli.model.mel_input, cli.datamodule.cache_dir, target)
    inputs.write_mels(target, suffix)
    say(f"Wrote {len(inputs):,} mel{'s' * (len(inputs) > 1)} to {target}.")
