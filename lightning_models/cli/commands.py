"""Each command's own options. Nothing here needs torch, so `--help` answers at once."""

from argparse import ArgumentParser
from pathlib import Path

from lightning_models.core import catalog

SUMMARIES = {
    "fit": "train a model, or continue the run in its folder",
    "validate": "score a checkpoint on the validation data",
    "test": "score a checkpoint on the test data",
    "predict": "run a checkpoint on new input",
    "mels": "write a vocoder's mels, as [bands, frames], under the recordings' relative paths",
    "score": "score one set of images against another, with no checkpoint",
    "import": "convert an original's checkpoint, running no code from it",
    "export": "write a checkpoint's model for another runtime, or without its training state",
    "info": "say what a checkpoint holds, how it scored, and how to use it",
    "compare": "print runs side by side: their scores, and the settings that differ",
    "doctor": "print versions and devices for a bug report, and check that the models run",
    "configs": "list the shipped recipes, or print one",
}
TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
_MORE = (
    "Add --config RECIPE or --ckpt_path CKPT to --help for all options, among them --model.*, --data.*, --trainer.*."
)
OPTIMIZER_HELP = (
    "--optimizer CLASS replaces model.optimizer, and --optimizer.lr is then the peak of the model's schedule. "
    "--lr_scheduler CLASS replaces that schedule. It steps once an epoch, as in Lightning, or after every update with "
    "--lr_scheduler_interval step. BigGAN's generator and discriminator get one of each: --optimizer.lr is the "
    "generator's learning rate, and --model.d_lr stays the discriminator's."
)
_EPILOGS = {
    **dict.fromkeys(TRAINER_COMMANDS, _MORE),
    "fit": f"{OPTIMIZER_HELP} {_MORE}",
    "mels": "Name the vocoder with --ckpt_path or --config. With a config, --model.features.NAME changes a setting.",
    "import": "Give settings that the files leave open as --NAME VALUE; the model's page in the docs lists them.",
}


def add_prediction_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--input", help="What to run the model on. For text, - is standard input.")
    parser.add_argument("--output", help="Where the results go. For text, - is standard output.")
    parser.add_argument("--overwrite", action="store_true", help="Replace files at --output.")


def command_parser(command: str) -> ArgumentParser:
    name, summary = f"lightning-models {command}", SUMMARIES[command]
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = ArgumentParser(name, description=description, epilog=_EPILOGS.get(command), allow_abbrev=False)
    add = parser.add_argument
    if command in TRAINER_COMMANDS:
        add("-c", "--config", help="A shipped recipe's name or a YAML file. May be repeated.")
        add("--ckpt_path", help="The checkpoint to use, or for `fit` to continue from.")
        add("--print_config", action="store_true", help="Print the complete settings, and stop.")
        if command == "predict":
            add_prediction_arguments(parser)
        add("--model", metavar="CLASS", help="A LightningModule of your own, by its import path.")
        add("--data.data_dir", metavar="DIR", help="The data.")
        add("--trainer.default_root_dir", metavar="RUN", help="The folder for what the command writes.")
    elif command == "mels":
        add("--input", required=True, help="a recording, a folder or a list")
        add("--output", required=True, help="a folder, or for one recording a .pt or .npy file")
        add("--format", choices=["pt", "npy"], help="by default the output's own ending, or else pt")
    elif command == "score":
        add("generated", help="a folder, a zip or tar, or an .npz")
        add("real", help="likewise")
        add("--extractor", choices=["inception", "resnet18", "pixels"], default="inception", help="as for BigGAN")
        add("--extractor_weights", metavar="FILE", help="its file, in place of the download")
        add("--resolution", type=int, help="the side that both are brought to; by default the generated images'")
        add("--resize", choices=["crop", "pad", "stretch"], default="crop", help="how an image becomes square")
        add("--nearest", metavar="PNG", help="write generated images beside the real ones that they are most like")
        add("--device", help="by default the accelerator that torch finds")
        add("--json", action="store_true", help="print the scores as JSON")
    elif command == "import":
        add("model", choices=catalog.model_names())
        add("original", type=Path, help="the original's file or folder")
        add("output", help="the checkpoint to write")
    elif command == "export":
        add("--ckpt_path", required=True, help="the checkpoint")
        add("--model", metavar="CLASS", help="the subclass that wrote it, by its import path")
        add("--format", required=True, choices=["onnx", "ctranslate2", "safetensors"])
        add(
            "--output",
            required=True,
            help="a new file or URL; a folder for ctranslate2, or for safetensors with a model card",
        )
    elif command == "info":
        add("checkpoint", help="a checkpoint, an export or a run folder")
    elif command == "compare":
        add("runs", nargs="+", metavar="RUN", help="a run folder or a checkpoint")
    elif command == "doctor":
        add("--accelerator", choices=["auto", "cpu", "cuda", "mps", "npu"], default="auto")
    else:
        add("name", nargs="?", help="the recipe to print")
    return parser
