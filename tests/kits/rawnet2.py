import codecs
import itertools
import shutil
from typing import ClassVar

import numpy as np

from lightning_models.datamodules.rawnet2.synthetic import utterance
from tests.kits import Kit
from tests.kits.sound import Close, hum, save
from tests.rawnet2 import parity


def _speech(speaker, number):
    return utterance(speaker, number, syllables=1)[600 : 1800 + 150 * number]


class ModelKit(Kit):
    name = "rawnet2"
    tiny: ClassVar = {
        "model": {"window": 800, "sinc_taps": 65, "channels": [16, 16, 16], "gru_size": 32, "previews": 0},
        "data": {"batch_size": 8, "augment": {"speeds": [1.0], "noise": 0.2, "reverb": 0.0}},
    }
    deterministic = ("--model.freeze=['*norm']",)
    reduced = ("--model.window=6000", "--model.overlap=1000", "--data.batch_size=2")
    sgd_rate, loss_scale = 0.01, 256.0
    reshaping = "sample_rate", 8000
    many_items, inputs_a_batch = 2000, 32
    learning_steps, learning_margin = 60, 8.0

    def write_data(self, folder, *, flavour=0, items=None, messy=False):
        if items:
            for number in range(items):
                save(folder / f"s{number % 6}" / f"{number}", hum(number, 900), 16_000)
            return
        for split, speakers, count in (("train", range(16), 4), ("val", range(20, 27), 3), ("test", range(30, 33), 3)):
            for speaker, number in itertools.product(speakers, range(count)):
                path = folder / split / f"s{speaker + 8 * flavour * (split == 'train')}" / "take" / str(number)
                save(path, _speech(speaker + 8 * flavour, number), 16_000, number * messy)
        names = [f"s{speaker}/take/{number}.wav" for speaker in range(30, 33) for number in range(3)]
        lines = [f"{int(a[:3] == b[:3])} {a} {b}" for a, b in itertools.combinations(names, 2)]
        text = "\r\n\r\n".join(lines).replace(" ", "\t").replace("/", "\\") if messy else "\n".join(lines) + "\n"
        (folder / "test_trials.txt").write_bytes(codecs.BOM_UTF8 * messy + text.encode())

    def lengthen(self, folder):
        """Gives a set recordings in which the detector finds speech, so that thresholds can be measured on it."""
        for path in folder.rglob("*.wav"):
            save(path.with_suffix(""), utterance(int(path.parents[1].name[1:]), int(path.stem)), 16_000)

    def break_data(self, folder):
        (folder / "test" / "s31" / "take" / "0.wav").unlink()
        return ["test_trials.txt", "line 3", "s31/take/0.wav"]

    def remove_training_split(self, folder):
        shutil.rmtree(folder / "train")

    def _input(self, number):
        return np.rint(_speech(100 + number, number) * 32767) / 32767

    def write_inputs(self, path, numbers):
        for place, number in enumerate(numbers):
            save(path / f"{place:02d}", self._input(number), 16_000)

    def read_outputs(self, path):
        return [Close(row, 1e-4) for row in np.load(path)["embeddings"]]

    def infer(self, model, numbers):
        return [Close(row, 1e-4) for row in model.embed([self._input(number) for number in numbers])]

    def raw_outputs(self, model):
        return model.embed(self._input(1))

    def own_items(self, numbers):
        return [(_speech(number % 4, number // 4), f"s{number % 4}") for number in numbers]

    def sizes(self):
        return {"speakers": [f"s{speaker}" for speaker in range(4)]}

    def own_inputs(self, numbers):
        return list(map(self._input, numbers))

    def as_outputs(self, predictions):
        return [Close(row, 1e-4) for row in predictions]

    def check_against_original(self, reference):
        parity.check_embeddings_and_training(reference / "parity" / "rawnet2")
