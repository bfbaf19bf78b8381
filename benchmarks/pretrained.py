"""Make a shipped model again: `python -m benchmarks.pretrained RECIPE DATA_DIR [RUN]`.

It trains the recipe, or goes on with RUN, and replaces the weights and the card's scores.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_models.checkpoints.format import SHARED_WEIGHTS
from lightning_models.checkpoints.pretrained import FOLDER
from lightning_models.checkpoints.safe_tensors import read_safetensors, write_safetensors
from lightning_models.checkpoints.weights import only_weights


def _command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "lightning_models", *map(str, words)], check=True)


def main(recipe: str, data_dir: str, run: str | None = None) -> None:
    folder, card = Path(run or f"runs/{recipe}"), FOLDER / recipe / "README.md"
    text, best = card.read_text(), folder / "checkpoints" / "best.ckpt"
    settings = "--config", recipe, "--data.data_dir", data_dir
    _command("fit", *settings, "--trainer.default_root_dir", folder)
    with tempfile.TemporaryDirectory() as work:
        _command("export", "--ckpt_path", best, "--format", "safetensors", "--output", shared := Path(work, "shared"))
        checkpoint = read_safetensors(shared / SHARED_WEIGHTS)
        for name, tensor in only_weights(checkpoint["state_dict"]).items():
            if tensor.dim() > 1:  # Loading widens them again.
                checkpoint["state_dict"][name] = tensor.half()
        write_safetensors(checkpoint, FOLDER / recipe / SHARED_WEIGHTS)
        _command("test", *settings, "--ckpt_path", recipe, "--trainer.default_root_dir", work)
        scores = json.loads(Path(work, "test.json").read_text())
    rows = "".join(f"| `{name}` | {f'{x:.4g}' if isinstance(x, float) else x} |\n" for name, x in scores.items())
    table = f"| Score | Value |\n|---|---|\n{rows}"
    card.write_text(re.sub(r"\| Score \| Value \|\n(\|.*\n)*", lambda _: table, text))


if __name__ == "__main__":
    main(*sys.argv[1:])
