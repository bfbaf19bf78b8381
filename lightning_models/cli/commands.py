"""The commands and their own options. Nothing here needs torch, so `--help` answers at once."""

from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path

from lightning_models.core import catalog

TRAINER_COMMANDS = {
    "fit": "train a model, or continue the run in its folder",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "run a checkpoint on new input",
}
_EXAMPLE = "Try: lightning-models fit --config transformer/demo. Add --help to a command for its options."
_MORE = (
    "Add --config RECIPE or --ckpt_path CKPT to --help for all options, among them --model.*, --data.*, --trainer.*."
)
OPTIMIZER_HELP = (
    "--optimizer CLASS replaces model.optimizer, and --optimizer.lr is then the peak of the model's schedule. "
    "--lr_scheduler CLASS replaces that schedule. It steps once an epoch, as in Lightning, or after every update with "
    "--lr_scheduler_interval step. BigGAN's generator and discriminator get one of each: --optimizer.lr is the "
    "generator's learning rate, and --model.d_lr stays the discriminator's."
)


def add_prediction_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--input", help="What to run the model on. For text, - is standard input.")
    parser.add_argument("--output", help="Where the results go. For text, - is standard output.")
    parser.add_argument("--overwrite", action="store_true", help="Replace files at --output.")


def build_parser() -> ArgumentParser:
    """It gives a command's options, and the `module` in this package whose `run` takes them."""
    parser = ArgumentParser("lightning-models", description="Train and use classic networks.", epilog=_EXAMPLE)
    parser.add_argument("--version", action="version", version=version("lightning-models"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str, epilog: str | None = None) -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        own = commands.add_parser(name, help=summary, description=description, epilog=epilog, allow_abbrev=False)
        own.set_defaults(module=module)
        return own

    for name, summary in TRAINER_COMMANDS.items():  # These serve the help alone, since `CLI` parses the real options.
        own = command(name, "lightning_cli", summary, f"{OPTIMIZER_HELP} {_MORE}" if name == "fit" else _MORE)
        add = own.add_argument
        add("-c", "--config", help="A shipped recipe's name or a YAML file. May be repeated.")
        add("--ckpt_path", help="The checkpoint to use, or for `fit` to continue from.")
        add("--print_config", action="store_true", help="Print the complete settings, and stop.")
        if name == "predict":
            add_prediction_arguments(own)
        add("--model", metavar="CLASS", help="A LightningModule of your own, by its import path.")
        add("--data.data_dir", metavar="DIR", help="The data.")
        add("--trainer.default_root_dir", metavar="RUN", help="The folder for what the command writes.")

    summary = "write a vocoder's mels, as [bands, frames], under the recordings' relative paths"
    more = "Name the vocoder with --ckpt_path or --config. With a config, --model.features.NAME changes a setting."
    add = command("mels", "mels", summary, more).add_argument
    add("--input", required=True, help="a recording, a folder or a list")
    add("--output", required=True, help="a folder, or for one recording a .pt or .npy file")
    add("--format", choices=["pt", "npy"], help="by default the output's own ending, or else pt")

    add = command("score", "scoring", "score one set of images against another, with no checkpoint").add_argument
    add("generated", help="a folder, a zip or tar, or an .npz")
    add("real", help="likewise")
    add("--extractor", choices=["inception", "dinov2", "resnet18", "pixels"], default="inception", help="as for BigGAN")
    add("--extractor_weights", metavar="FILE", help="its file, in place of the download")
    add("--resolution", type=int, help="the side that both are brought to; by default the generated images'")
    add("--resize", choices=["crop", "pad", "stretch"], default="crop", help="how an image becomes square")
    add("--nearest", metavar="PNG", help="write generated images beside the real ones that they are most like")
    add("--device", help="by default the accelerator that torch finds")
    add("--json", action="store_true", help="print the scores as JSON")

    more = "Give settings that the files leave open as --NAME VALUE; the model's page in the docs lists them."
    add = command("import", "importing", "convert an original's checkpoint, running no code from it", more).add_argument
    add("model", choices=catalog.model_names())
    add("original", type=Path, help="the original's file or folder")
    add("output", help="the checkpoint to write")

    summary = "write a checkpoint's model for another runtime, or without its training state"
    add = command("export", "exporting", summary).add_argument
    add("--ckpt_path", required=True, help="the checkpoint")
    add("--model", metavar="CLASS", help="the subclass that wrote it, by its import path")
    add("--format", required=True, choices=["onnx", "ctranslate2", "safetensors"])
    add("--output", required=True, help="a new file or URL; a folder for ctranslate2, or for a model card too")

    add = command("info", "info", "say what a checkpoint holds, how it scored, and how to use it").add_argument
    add("place", metavar="CHECKPOINT", help="a checkpoint, an export or a run folder")

    summary = "print runs side by side: their scores, and the settings that differ"
    add = command("compare", "comparing", summary).add_argument
    add("places", nargs="+", metavar="RUN", help="a run folder or a checkpoint")

    summary = "print versions and devices for a bug report, and check that the models run"
    add = command("doctor", "doctor", summary).add_argument
    add("--accelerator", choices=["auto", "cpu", "cuda", "mps", "npu"], default="auto")

    add = command("configs", "recipes", "list the shipped recipes, or print one").add_argument
    add("name", nargs="?", help="the recipe to print")
    return parser
