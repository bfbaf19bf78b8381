from typing import ClassVar

from tests.kits.sound import VocoderKit
from tests.postnet import parity


class ModelKit(VocoderKit):
    name = "postnet"
    tiny: ClassVar = {
        "model": {"channels": 8, "bank_size": 2, "highway_layers": 1, "griffin_lim_iterations": 0, "previews": 1},
        "data": {"segment_frames": None, "batch_size": 3},
    }
    deterministic = ("--model.freeze=[norm]",)
    reduced = ("--model.griffin_lim_iterations=1", "--data.batch_size=2")
    learning_steps, learning_margin = 60, 0.1

    def check_against_original(self, reference):
        parity.check_forward_and_backward(reference / "parity" / "postnet")
