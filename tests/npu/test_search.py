"""Beam search on a device."""

import os
from unittest import mock

import pytest
import torch

from lightning_models import Transformer
from lightning_models.transformer import Vocabulary
from lightning_models.transformer.search.decoding import Decoding
from lightning_models.transformer.text.vocabulary import EOS, SPECIAL_SYMBOLS
from tests.npu.plain import on_simulated_npu
from tests.waits import Waits

pytestmark = pytest.mark.slow


def _model():
    torch.manual_seed(0)
    symbols, sizes = [*SPECIAL_SYMBOLS, *"abcdefghij"], {"dim": 8, "ffn_dim": 8, "heads": 2}
    return Transformer(vocabulary=Vocabulary(symbols, symbols), encoder_layers=1, decoder_layers=1, **sizes)


def _steps():
    return mock.patch.object(Decoding, "log_probabilities", autospec=True, side_effect=Decoding.log_probabilities)


@on_simulated_npu()
def test_the_host_waits_once_a_step_and_finds_what_the_cpu_finds():
    model, sources = _model(), [[*range(4, 4 + length), EOS] for length in (1, 3, 6)]
    settings = {"prefixes": [[5], [], [6, 7]], "max_len_a": 1, "max_len_b": 4, "no_repeat_ngram_size": 2}
    expected = [found[0].tokens for found in model.generate(sources, **settings)]
    model.to("npu")
    with _steps() as steps, Waits() as waits:
        assert [found[0].tokens for found in model.generate(sources, **settings)] == expected
    assert len(waits.places) <= steps.call_count + 2, waits.places  # The sources go there, and their lengths come back.


@on_simulated_npu()
def test_batches_grow_with_the_devices_memory():
    model, sizes = _model().to("npu"), []
    for memory in (1 << 20, 1 << 36):
        os.environ["SIMULATED_NPU_BYTES"] = str(memory)
        with _steps() as steps:
            model.generate([[4, EOS]] * 700, max_len_a=0, max_len_b=1)
        sizes.append(len(steps.call_args_list[0].args[1]))
    assert sizes[0] < 128 and sizes[1] == 700
