"""The `mels` command."""

import argparse

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.cli.parser import build_parser, parse
from lightning_models.cli.running import instantiate
from lightning_models.cli.sources import gather
from lightning_models.datamodules.base import absolute
from lightning_models.datamodules.vocoding.prediction import Inputs
from lightning_models.errors import InputError
from lightning_models.reporting import say
from lightning_models.vocoding.module import Vocoder


def run(known: argparse.Namespace, rest: list[str]) -> None:
    sources = gather("predict", rest)
    if sources.model_class is None or not issubclass(sources.model_class, Vocoder):
        raise InputError("Say whose mels to write: give a vocoder's --ckpt_path, or a recipe as --config.")
    parser = build_parser("predict", sources)
    built = instantiate(parser, parse(parser, "predict", sources), sources)
    output = absolute(known.output)
    suffix = f".{known.format or ('npy' if output.suffix.lower() == '.npy' else 'pt')}"
    inputs = Inputs(absolute(known.input), AUDIO_SUFFIXES, built.model.features, built.data.cache_dir, output)
    inputs.write_mels(output, suffix)
    say(f"Wrote {len(inputs):,} mel{'s' * (len(inputs) > 1)} to {output}.")
