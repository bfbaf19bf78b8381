from typing import ClassVar

from tests.kits.sound import VocoderKit
from tests.waveglow import parity


class ModelKit(VocoderKit):
    name = "waveglow"
    tiny: ClassVar = {
        "model": {"flows": 2, "early_every": 1, "layers": 2, "channels": 16, "encoder_channels": 12, "previews": 1},
        "data": {"segment_samples": 512, "batch_size": 3},
    }
    deterministic = ()
    reduced = ("--model.layers=1", "--model.flows=4", "--data.segment_samples=1024", "--data.batch_size=2")
    sgd_rate = 0.03
    learning_steps, learning_margin = 40, 0.5

    def check_against_original(self, reference):
        parity.check_forward_and_backward(reference / "parity" / "waveglow")
