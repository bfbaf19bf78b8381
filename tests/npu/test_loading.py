"""Training batches that are finished on the device."""

import multiprocessing

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from lightning_models import PostNet
from lightning_models.datamodules.rawnet2.acoustics import PendingBatch
from tests.kits import kit_for
from tests.npu.plain import on_simulated_npu, trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "frames"), [("waveglow", None), ("postnet", None), ("postnet", 20)])
@on_simulated_npu()
def test_spectra_are_taken_on_the_device_and_equal_the_hosts(name, frames, tmp_path):
    (kit := kit_for(name)).write_data(tmp_path / "data")
    seen = []

    class Look(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.append([x.cpu() if torch.is_tensor(x) else x for x in batch])

    for options in ({"accelerator": "cpu", "strategy": "auto"}, {}):
        torch.manual_seed(0)
        model, data = kit.build(tmp_path / "data")
        data.segment_frames, data.num_workers = frames, 1
        trainer(max_steps=1, limit_val_batches=0, callbacks=Look(), **options).fit(model, data)
        assert not multiprocessing.active_children()
        type(data.training_batches()).load = None  # The device must do without it.
    assert "wait_stream" in torch.npu.calls
    torch.testing.assert_close(*([0 if x is None else x for x in batch[:5]] for batch in seen), rtol=0, atol=5e-3)


@on_simulated_npu()
def test_a_users_hook_still_gets_finished_batches_on_the_host(tmp_path):
    (kit := kit_for("postnet")).write_data(tmp_path / "data")
    seen = []
    PostNet.on_before_batch_transfer = lambda self, batch, index: seen.append(batch.mel.device.type) or batch
    trainer(max_steps=1, limit_val_batches=0).fit(*kit.build(tmp_path / "data"))
    assert seen == ["cpu"]


@pytest.mark.parametrize("shares", [{}, {"noise": 0.6, "reverb": 0.6}, {"noise": 1, "reverb": 1, "telephone": 0.3}])
def test_rooms_and_noise_in_a_batch_equal_those_of_single_crops(shares, tmp_path):
    (kit := kit_for("rawnet2")).write_data(tmp_path / "data")
    data = type(kit.build(tmp_path / "data")[1])(tmp_path / "data", batch_size=8, augment=shares)
    data.setup("fit")
    entry = (batches := data.training_batches()).plan(np.random.default_rng(0))[0]
    random = np.random.default_rng(1)
    items = [batches._draw(item, random) for item in entry.tolist()]
    raw = [PendingBatch.of(some, np.random.default_rng(2)) for some in (items, *([item] for item in items))]
    assert bool(len(raw[0].noisy) and len(raw[0].in_rooms)) == bool(shares)
    torch.testing.assert_close(
        raw[0].applied(16_000), torch.cat([one.applied(16_000) for one in raw[1:]]), rtol=0, atol=1e-4
    )
