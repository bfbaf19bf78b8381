import torch
from pytorch_lightning import Callback, Trainer
from safetensors.torch import load_file

from lightning_models import RawNet2
from lightning_models.rawnet2.batch import Crops

UNRECORDED = {"overlap": 1800, "sinc_taps": 51}
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "limit_val_batches": 0}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_before_backward(self, trainer, pl_module, loss):
        self.values.append(loss.detach())


def check_embeddings_and_training(folder):
    model, case = (
        RawNet2.from_original(folder / "weights.safetensors", **UNRECORDED),
        load_file(folder / "case.safetensors"),
    )
    close(model.network.front.filters(), case["sinc_filters"])
    embeddings = model.eval()(case["waveform"])
    close(embeddings, case["embedding"])
    close(model.network.logits(embeddings), case["logits"])
    for name in ("long", "edge", "short"):
        close(model.embed(case[f"{name}_waveform"]), case[f"{name}_embedding"])
    losses = Losses()
    Trainer(max_steps=4, callbacks=losses, **QUIET).fit(
        model.train(), iter([Crops(case["waveform"], case["labels"])] * 4)
    )
    close(torch.stack(losses.values), case["train_losses"])
