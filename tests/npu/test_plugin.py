"""The plugin under a stock Trainer, on one simulated device."""

import functools
import json
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import DeviceStatsMonitor
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner

from lightning_models import InputError
from lightning_models.accelerators import NPUAccelerator, NPUPrecision, with_npu
from tests.npu.plain import Plain, on_simulated_npu, trained, trained_on_cpu, trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("devices", "index"), [(1, 0), ([1], 1), ("1,", 1)])
@on_simulated_npu()
def test_it_trains_on_the_chosen_device_to_the_cpus_weights(devices, index):
    model, fitter = Plain(), trainer(devices=devices)
    assert not torch.npu.is_initialized()
    fitter.fit(model)
    assert model.seen == {(f"npu:{index}", torch.float32)}
    assert torch.npu.calls == ["jit_compile=False", "empty_cache"]
    torch.testing.assert_close(model.state_dict(), trained_on_cpu(Plain()), rtol=0, atol=0)


@on_simulated_npu()
def test_mixed_precision_is_the_npus():
    for options, dtype in (
        ({"precision": "16-mixed"}, torch.float16),
        ({"precision": "bf16-mixed"}, torch.bfloat16),
        ({"plugins": MixedPrecision("16-mixed", "cuda")}, torch.float16),
    ):
        model, fitter = Plain(), trainer(**options)
        fitter.fit(model)
        assert model.seen == {("npu:0", dtype)}
        assert dtype == torch.bfloat16 or fitter.precision_plugin.scaler.get_scale() > 1


@on_simulated_npu(SIMULATED_NPU_CHIP="910A")
def test_what_would_run_on_the_wrong_device_or_precision_raises():
    for options, words in (
        ({"strategy": "auto"}, "npu_single"),
        ({"strategy": "ddp"}, "npu_ddp"),
        ({"accelerator": "auto"}, 'accelerator="npu"'),
        ({"devices": 2}, "one of 2 NPUs"),
        ({"num_nodes": 2}, "2 nodes"),
        ({"devices": [2]}, "machine's 2 NPUs"),
        ({"devices": 3}, "machine's 2 NPUs"),
        ({"precision": "64-true"}, "64-true"),
        ({"precision": "bf16-mixed"}, "910B"),
    ):
        with pytest.raises(InputError, match=words):
            trained(Plain(), **options)


@on_simulated_npu()
def test_auto_finds_the_npu_and_a_notebook_takes_one_device():
    def chosen(**options):
        return with_npu(**options)["strategy"]

    assert (chosen(), chosen(devices=[1]), chosen(devices=1, num_nodes=2)) == ("npu_ddp", "npu_single", "npu_ddp")
    assert chosen(strategy="ddp_spawn") == "npu_ddp_spawn"
    assert with_npu(accelerator="cpu") == {"accelerator": "cpu"}
    assert NPUAccelerator.parse_devices(-1) == NPUAccelerator.parse_devices("[0, 1]") == [0, 1]
    for options in ({"strategy": "fsdp"}, {"loss_scale": 128}):
        with pytest.raises(InputError):
            with_npu(**options)
    sys.ps1 = ">>> "
    assert (chosen(), chosen(devices=2)) == ("npu_single", "npu_ddp_notebook")


class Overflow(Callback):
    def on_after_backward(self, trainer, pl_module):
        if trainer.global_step == 1:
            pl_module.layers[0].weight.grad[0, 0] = torch.inf


def check_loss_scaling():
    for fixed, expected in ((128, 128), (None, 2**15)):
        model, fitter = Plain(), trainer(plugins=NPUPrecision("16-mixed", fixed), callbacks=Overflow(), max_steps=2)
        fitter.fit(model)
        assert fitter.precision_plugin.scaler.get_scale() == expected
        torch.testing.assert_close(model.state_dict(), trained_on_cpu(Plain(), max_steps=1), atol=1e-4, rtol=0)


@on_simulated_npu()
def test_an_overflow_is_skipped_at_a_fixed_scale_and_at_a_dynamic_one():
    check_loss_scaling()


def check_checkpoints_move():
    on_cpu = {"accelerator": "cpu", "strategy": "auto"}
    first = trainer(plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 32.0)), max_steps=4, **on_cpu)
    first.fit(Plain(torch.optim.Adam))
    first.save_checkpoint("cpu.ckpt")

    class Save(Callback):
        def on_train_end(self, trainer, pl_module):  # While the tensors are still on the device.
            trainer.save_checkpoint("npu.ckpt")

    trainer(precision="16-mixed", max_steps=8, callbacks=Save()).fit(Plain(torch.optim.Adam), ckpt_path="cpu.ckpt")
    places = set()
    torch.load("npu.ckpt", map_location=lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}
    last = trainer(plugins=MixedPrecision("16-mixed", "cpu"), max_steps=9, **on_cpu)
    last.fit(Plain(torch.optim.Adam), ckpt_path="npu.ckpt")
    assert last.precision_plugin.scaler.get_scale() == 32
    first = trainer(max_steps=4)
    first.fit(Plain())
    first.save_checkpoint("no scale.ckpt")
    trainer(precision="16-mixed").fit(Plain(), ckpt_path="no scale.ckpt")


@on_simulated_npu()
def test_checkpoints_move_both_ways_with_the_loss_scale():
    check_checkpoints_move()


def check_fused_optimizers(optim):
    pairs = [
        (optim.NpuFusedAdam, torch.optim.Adam),
        (functools.partial(optim.NpuFusedSGD, momentum=0.9), functools.partial(torch.optim.SGD, momentum=0.9)),
    ]
    for fused, plain in pairs:
        # Two epochs, so that a validation's `zero_grad` comes in between.
        options = {"accumulate_grad_batches": 2, "max_steps": 4, "gradient_clip_val": 0.5}
        expected = trained_on_cpu(Plain(plain), **options)
        torch.testing.assert_close(trained(Plain(fused), **options), expected)
        half = trained(Plain(fused), plugins=NPUPrecision(loss_scale=128), **options)
        torch.testing.assert_close(half, expected, atol=2e-3, rtol=0)
        for before, after in ((plain, fused), (fused, plain)):
            first = trainer(**options | {"max_steps": 2})
            first.fit(Plain(before))
            state = first.optimizers[0].state_dict()["state"]
            first.save_checkpoint("half.ckpt")
            checkpoint, model = torch.load("half.ckpt"), Plain(after)
            checkpoint["optimizer_states"] = [model.configure_optimizers().state_dict() | {"state": state}]
            torch.save(checkpoint, "half.ckpt")
            trainer(**options).fit(model, ckpt_path="half.ckpt")
            torch.testing.assert_close(model.state_dict(), expected)


@on_simulated_npu()
def test_fused_optimizers_equal_torchs():
    import torch_npu

    check_fused_optimizers(torch_npu.optim)


@on_simulated_npu()
def test_the_sanity_check_does_not_change_training():
    class Noisy(torch.nn.Module):
        def forward(self, values):
            return values + torch.rand_like(values)

    with_check, without = (trained(Plain(middle=Noisy), num_sanity_val_steps=steps) for steps in (2, 0))
    torch.testing.assert_close(with_check, without, rtol=0, atol=0)


@on_simulated_npu()
def test_memory_statistics_are_logged():
    trained(Plain(), callbacks=DeviceStatsMonitor(), logger=CSVLogger(".", "", ""), log_every_n_steps=1)
    assert "allocated_bytes.all.peak" in Path("metrics.csv").read_text()


@on_simulated_npu()
def test_the_batch_size_finder_recognises_a_full_npu():
    class Hungry(Plain):
        def training_step(self, batch, batch_idx):
            if self.batch_size > 4:
                raise RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")
            return super().training_step(batch, batch_idx)

    assert Tuner(trainer()).scale_batch_size(Hungry(), steps_per_trial=1) == 4


@on_simulated_npu()
def test_lightnings_pytorch_profiler_becomes_the_npus():
    trained(Plain(), profiler="pytorch")
    trace = json.loads(Path("trace-0.json").read_text())
    assert trace["simulated_npu_activities"] == "CPU NPU"
    assert sum("Optimizer.step" in event["name"] for event in trace["traceEvents"]) == 3


@on_simulated_npu()
def test_torchs_own_fused_optimizer_is_unscaled_before_its_step():
    fitter = trainer(precision="16-mixed", max_steps=1, gradient_clip_val=1.0)
    fitter.fit(Plain(functools.partial(torch.optim.Adam, fused=True)))
    assert fitter.global_step == 1
