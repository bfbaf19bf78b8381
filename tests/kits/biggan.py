import shutil
import unicodedata
from typing import ClassVar

import numpy as np
from PIL import Image

from lightning_models.datamodules.readers.images.levels import as_bytes
from tests.biggan import parity
from tests.kits import Kit
from tests.kits.sound import Close

NAMES = [f"é {letter}" for letter in "abcdefghijkl"]


def drawing(label, number, flavour=0):
    """A synthetic grey image: a bar whose place shows the class. It is dark, which even a tiny GAN learns."""
    random = np.random.default_rng([label, number, flavour])
    levels = np.full((32, 32), random.integers(10) + 40 * flavour, np.uint8)
    levels[2 * label : 2 * label + 4, random.integers(8) : random.integers(24, 33)] += 60
    return levels


def save(path, levels, style=0):
    """Each style is another lossless way to save the same image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image, turned = Image.fromarray(levels), Image.Exif()
    turned[0x0112] = 6
    match style % 8:
        case 0:
            image.convert("RGB").save(f"{path}.png")
        case 1:
            image.save(f"{path}.PNG")
        case 2:
            image.convert("P").save(f"{path}.gif")
        case 3:
            image.convert("RGBA").save(f"{path}.webp", lossless=True)
        case 4:
            image.convert("CMYK").save(f"{path}.tif")
        case 5:
            Image.fromarray(levels.astype(np.uint16) * 257).save(f"{path}.png")
        case 6:
            image.transpose(Image.Transpose.ROTATE_90).save(f"{path}.png", exif=turned)
        case 7:
            Image.fromarray(np.pad(levels, [(0, 0), (4, 5)])).save(f"{path}.bmp")


class ModelKit(Kit):
    name = "biggan"
    tiny: ClassVar = {
        "model": {
            "g_channels": 1,
            "d_channels": 4,
            "z_size": 4,
            "embedding_size": 4,
            "previews": 1,
            "ema_start": 3,
            "ema_decay": 0.7,
            "schedule": {"name": "fixed"},
            "optimizer": {"lr": 0.002, "adam_lr": 0.008, "momentum": 0.8},
            "d_lr": None,  # So that a rate that a test sets reaches both networks.
        },
        "data": {"batch_size": 4, "val_samples": 130, "test_samples": 130, "flips": True},
    }
    deterministic = ()
    reduced = (
        *("--model.g_channels=4", "--model.d_channels=8", "--model.extractor=pixels", "--model.previews=0"),
        *("--data.batch_size=1", "--data.val_samples=2"),
    )
    sgd_rate = 0.01
    splits_batches, batches_per_update = False, 1
    clipping = "--model.gradient_clip_val"
    reshaping = "resolution", 64
    many_items, inputs_a_batch = 3000, 50
    learning_steps, learning_margin = 200, 10.0

    def accumulating(self, batches):
        return [f"--model.d_accumulation={batches}", f"--model.g_accumulation={batches}"]

    def write_data(self, folder, *, flavour=0, items=None, messy=False):
        if items:
            for number in range(items):
                save(folder / NAMES[number % 3] / str(number), drawing(number % 3, number))
            return
        for split, numbers in (("train", range(48)), ("val", range(100, 125)), ("test", range(200, 225))):
            for number in numbers:
                name = unicodedata.normalize("NFD" if messy else "NFC", NAMES[number % 12])
                save(folder / split / name / str(number), drawing(number % 12, number, flavour), number * messy)
                if messy:
                    (folder / split / name / f"._{number}.png").write_text("A resource fork.")
                    (folder / split / name / "Thumbs.db").touch()

    def break_data(self, folder):
        path = folder / "train" / NAMES[1] / "13.png"
        path.write_bytes(path.read_bytes()[:70])
        return [path, "damaged"]

    def remove_training_split(self, folder):
        shutil.rmtree(folder / "train")

    def write_inputs(self, path, numbers):
        path.write_text("".join(f"{NAMES[number]}\n" for number in numbers))

    def read_outputs(self, path):
        return [Close(np.asarray(Image.open(file), float), 1.5) for file in sorted(path.glob("[0-9]*.png"))]

    def infer(self, model, numbers):
        images = as_bytes(model.sample(list(numbers), seed=0)).permute(0, 2, 3, 1)
        return [Close(image.double().numpy(), 1.5) for image in images]

    def raw_outputs(self, model):
        return model.sample([0, 1], seed=0)

    def own_items(self, numbers):
        return [(Image.fromarray(drawing(number % 3, number)), NAMES[number % 3]) for number in numbers]

    def sizes(self):
        return {"classes": NAMES}

    def own_inputs(self, numbers):
        return [NAMES[number] for number in numbers]

    def as_outputs(self, predictions):
        return [Close(image.transpose(1, 2, 0).astype(float), 1.5) for image in predictions]

    def check_against_original(self, reference):
        for name in ("biggan", "biggan-deep"):
            parity.check_networks(reference / "parity" / name)
