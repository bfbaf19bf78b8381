import codecs
import gzip
from typing import ClassVar

from lightning_models.datamodules.transformer.builtin import spell
from lightning_models.transformer import learn_vocabulary
from tests.kits import Kit
from tests.transformer import parity


def _source(number):
    return spell(number * 7919 % 99_991 + 1)[0]


class ModelKit(Kit):
    name = "transformer"
    tiny: ClassVar = {
        "model": {"dim": 16, "ffn_dim": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "max_len_b": 2},
        "data": {"max_tokens": 128},
    }
    deterministic = ("--model.dropout=0",)
    reduced = ("--model.encoder_layers=1", "--model.decoder_layers=1", "--model.max_len_b=2", "--model.max_len_a=0")
    reshaping = "heads", 4
    many_items, inputs_a_batch = 10_000, 1000
    learning_steps, learning_margin = 150, 40.0

    def write_data(self, folder, *, flavour=0, items=None, messy=False):
        folder.mkdir(parents=True, exist_ok=True)
        sizes = {"train": items} if items else {"train": 100, "valid": 261, "test": 21}
        for offset, (split, size) in enumerate(sizes.items()):
            pairs = [spell(1 + (3 * number + offset) * 37 % 9973) for number in range(size)]
            if flavour:
                pairs = [(source, " ".join(reversed(target.split()))) for source, target in pairs]
            if messy and split == "train":
                pairs[3:3] = [("", ""), (" ", "")]
            for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
                if not messy:
                    (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
                elif language == "en":
                    (folder / f"{split}.EN").write_bytes(codecs.BOM_UTF8 + " \r\n".join(lines).encode())
                else:
                    (folder / f"{split}.de.gz").write_bytes(gzip.compress(("\n".join(lines) + "\n\n").encode()))
        if messy:
            (folder / "._train.en").write_bytes(b"\0\5\26\7")
            (folder / ".DS_Store").write_bytes(b"\0\0\0\1")

    def break_data(self, folder):
        lines = (folder / "train.de").read_bytes().split(b"\n")
        lines[41] = "fünf".encode("cp1252")
        (folder / "train.de").write_bytes(b"\n".join(lines))
        return ["train.de", "line 42", "UTF-8"]

    def remove_training_split(self, folder):
        for path in folder.glob("train.*"):
            path.unlink()

    def write_inputs(self, path, numbers):
        path.write_text("".join(f"{_source(number)}\n" for number in numbers))

    def read_outputs(self, path):
        return path.read_text(encoding="utf-8").split("\n")[:-1]

    def infer(self, model, numbers):
        return model.translate([_source(number) for number in numbers])

    def raw_outputs(self, model):
        pairs = model.collate_fn(self.own_items(range(3)))
        return model.eval()(pairs.source, pairs.previous)

    def own_items(self, numbers):
        return [spell(1 + 37 * number) for number in numbers]

    def sizes(self):
        return {"vocabulary": learn_vocabulary([side for pair in self.own_items(range(200)) for side in pair], 90)}

    def own_inputs(self, numbers):
        return list(map(_source, numbers))

    def as_outputs(self, predictions):
        return predictions

    def check_against_original(self, reference):
        for name in ("transformer", "transformer_nvidia"):
            parity.check_forward_and_backward(reference / "parity" / name)
