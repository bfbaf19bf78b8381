import copy
import csv
import dataclasses
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import Callback, Trainer

from lightning_models import BigGAN, InputError
from lightning_models.biggan.augment import augmented
from lightning_models.biggan.loss import class_losses, hinges, lecam_penalty, orthogonal_gradient
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.network.norms import OutputNorm
from lightning_models.core.randomness import derive_seed
from tests.biggan.conftest import QUIET, tiny
from tests.commands import assert_same_weights, call, load, run
from tests.kits import kit_for

KIT = kit_for("biggan")


def batches(count, size):
    random = torch.Generator().manual_seed(1)
    return [(torch.rand(size, 3, 32, 32, generator=random) * 2 - 1, torch.arange(size) % 3) for _ in range(count)]


def fit(model, data, **options):
    trainer = Trainer(**QUIET | {"limit_val_batches": 0, "max_epochs": 1} | options)
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None))
    return trainer


def test_an_iteration_is_the_plain_loop_and_one_trainer_step():
    rules = {"d_steps": 2, "d_accumulation": 3, "g_accumulation": 2, "g_batch_size": 5, "lecam": 0.3, "lecam_start": 1}
    extras = {"g_orthogonal": 0.1, "d_orthogonal": 0.2, "gradient_clip_val": 2.0, "ema_decay": 0.75, "ema_start": 2}
    model = tiny(optimizer={"name": "sgd", "lr": 0.01}, d_lr=0.02, **rules, **extras).double()
    plain, data = copy.deepcopy(model), [(images.double(), labels) for images, labels in batches(3, 12)]
    assert fit(model, data, precision="64-true").global_step == 3
    generator, discriminator, anchors = plain.generator, plain.discriminator, plain.lecam_anchors

    def generated(count):
        z, labels = torch.randn(count, 8), torch.randint(3, (count,))
        return generator(z, labels), labels

    @torch.no_grad()
    def descend(network, rate, strength):
        for weight in network.parameters():
            if weight.dim() > 1 and weight is not generator.embedding.weight:
                weight.grad += strength * orthogonal_gradient(weight)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        torch.optim.SGD(network.parameters(), rate).step()
        plain.zero_grad()

    torch.set_default_dtype(torch.float64)
    try:
        for step, (images, labels) in enumerate(data):
            torch.manual_seed(derive_seed(model.seed, 0, 0, step))
            for update in torch.arange(12).view(2, 3, 2):
                means = []
                for part in update:
                    fakes, classes = generated(2)
                    both = torch.cat([fakes.detach(), images[part]]), torch.cat([classes, labels[part]])
                    fake, real = discriminator(*both).chunk(2)
                    ((hinges(real, fake).sum() + 0.3 * (step >= 1) * lecam_penalty(real, fake, anchors)) / 3).backward()
                    means.append([real.mean().item(), fake.mean().item()])
                descend(discriminator, 0.02, 0.2)
                anchors.lerp_(torch.tensor(means).mean(0), 0.1)
            for _ in range(2):
                (-discriminator(*generated(5)).mean() / 2).backward()
            descend(generator, 0.01, 0.1)
            for name, average in plain.averaged.state_dict().items():
                average.lerp_(generator.state_dict()[name], 0.25 if step >= 2 else 1)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("option", "words"), [("accumulate_grad_batches", "--model.d_accumulation"), ("gradient_clip_val", "--model.grad")]
)
def test_the_trainers_own_options_are_refused_with_the_alternative(model, option, words):
    with pytest.raises(InputError, match=words):
        fit(model, batches(1, 4), **{option: 2})


def test_a_batch_that_does_not_fit_an_iteration_is_refused():
    with pytest.raises(InputError, match=r"d_steps.*3"):
        fit(tiny(d_steps=3), batches(1, 4))


def test_generated_labels_can_follow_the_data():
    model, seen = tiny(label_prior="data"), []
    model.generator.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1].tolist()))
    fit(model, [(images, labels * 0 + 2) for images, labels in batches(2, 6)])
    assert set(seen) == {2}


class _Exchanges(Callback):
    def on_train_start(self, trainer, pl_module):
        self.sizes, self.z, self.reduce = [], [], dist.all_reduce
        dist.all_reduce = lambda tensor, **options: self.sizes.append(tensor.numel()) or self.reduce(tensor, **options)
        trainer.strategy.model.register_comm_hook(None, lambda state, bucket: pytest.fail("DDP exchanged gradients"))
        pl_module.generator.register_forward_pre_hook(lambda _, inputs: self.z.append(inputs[0]))

    def on_train_end(self, trainer, pl_module):
        dist.all_reduce = self.reduce


def _train_on_two_ranks(synchronised):
    model, watch = tiny(d_steps=2, d_accumulation=2, g_accumulation=3), _Exchanges()
    fit(model, batches(2, 8), devices=2, strategy="ddp", callbacks=watch, sync_batchnorm=synchronised)
    g_size, d_size = (sum(map(torch.numel, network.parameters())) for network in (model.generator, model.discriminator))
    assert [size for size in watch.sizes if size > 100] == [d_size, d_size, g_size]
    states = [None, None]
    dist.all_gather_object(
        states, (watch.z[0], dict(model.named_parameters()), model.averaged.output_norm.running_mean)
    )
    assert not torch.equal(states[0][0], states[1][0])
    torch.testing.assert_close(states[0][1], states[1][1], rtol=0, atol=0)
    assert torch.equal(states[0][2], states[1][2]) == synchronised


@pytest.mark.slow
@pytest.mark.parametrize("synchronised", [False, True])
def test_ranks_draw_their_own_noise_and_exchange_one_network_once_an_update(synchronised):
    call(_train_on_two_ranks, synchronised, ranks=2).succeeded()


def _normalise_on_two_ranks():
    import os

    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(0)
    image, weights = torch.randn(2, 6, 3, 4, 4) + torch.arange(6.0).view(6, 1, 1, 1)
    results = []
    for part in (slice(None), slice(3 * rank, 3 * rank + 3)):
        norm, given = OutputNorm(3), image[part].clone().requires_grad_()
        norm.synchronised = len(given) == 3
        ((standard := norm(given)) * weights[part]).sum().backward()
        own = slice(None) if norm.synchronised else slice(3 * rank, 3 * rank + 3)
        results.append((standard[own], given.grad[own], norm.running_mean, norm.running_var))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_synchronised_batch_norm_is_one_batch_norm_over_all_ranks():
    call(_normalise_on_two_ranks, ranks=2).succeeded()


@pytest.mark.slow
def test_a_run_logs_its_losses_singular_values_and_sheets(tmp_path):
    KIT.write_data(tmp_path / "data")
    flags = ["--model.d_steps=3", "--model.diff_augment=[color,translation,cutout]", "--model.lecam=0.3"]
    flags.append("--model.g_spectral_norm=true")
    limits = ["--trainer.max_steps=4", "--trainer.log_every_n_steps=2", "--checkpoint.every_n_steps=2"]
    result = run("fit", *KIT.flags("data"), *flags, *limits, "--trainer.default_root_dir=run", device="simulated")
    assert "--input" not in result.succeeded().err
    assert [load("run", f"step-0000000{step}")["global_step"] for step in (2, 4)] == [2, 4]
    with (tmp_path / "run/metrics.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["train/loss"]]
    for name in ("train/lr", "singular_value/generator.input", "singular_value/discriminator.embedding"):
        assert len(rows) == 2 and all(float(row[name]) > 0 for row in rows)
    assert all(float(row["train/d_real_loss"]) + float(row["train/d_fake_loss"]) > 0 for row in rows)
    names = {path.stem.removeprefix("val-00000004-") for path in tmp_path.glob("run/samples/*.png")}
    assert names == {"grid", "nearest", "classes", "interpolation-z", "interpolation-class", "interpolation-both"}


def test_fine_tuning_keeps_the_rows_of_classes_with_the_same_name(tmp_path):
    (old := tiny(conditioning="per_layer")).save_checkpoint("old.ckpt")
    new = tiny(classes=["bird", "cat"], init_from="old.ckpt")
    for name in (
        "generator.blocks.1.norms.0.gain.weight",
        "averaged.blocks.0.norms.1.shift.weight",
        "discriminator.embedding.weight",
    ):
        assert torch.equal(new.get_parameter(name)[1], old.get_parameter(name)[0])
        assert len(new.get_parameter(name)) == 2


@pytest.mark.slow
def test_patch_logits_are_the_parts_of_the_images_logit_and_are_what_the_losses_get(monkeypatch):
    model, ((images, labels),) = tiny(patch_logits=True).eval(), batches(1, 4)
    network = model.discriminator
    parts = (network(images, labels, patches=True) - network.output.bias) / 16
    torch.testing.assert_close(parts.sum(1) + network.output.bias, network(images, labels), rtol=1e-4, atol=1e-4)
    shapes, hooked = [], []
    network.register_forward_hook(lambda *call: hooked.append(call[2].shape))
    monkeypatch.setattr(model, "discriminator_loss", lambda *logits: shapes.extend(map(len, logits)) or hinges(*logits))
    fit(model.train(), [(images, labels)])
    assert shapes == [4 * 64, 4 * 64]
    assert hooked == [(8, 64), (4, 64)]


@pytest.mark.parametrize("probability", [0.0, 0.3, 1.0])
def test_an_augmentation_reaches_its_share_of_the_images(probability):
    torch.manual_seed(0)
    images = torch.rand(400, 3, 8, 8)
    is_changed = (augmented(images, ["color"], torch.tensor(probability)) != images).flatten(1).any(1)
    assert is_changed.float().mean() == pytest.approx(probability, abs=0.07 * (probability == 0.3))


def test_augmentation_rises_while_the_discriminator_is_sure_and_falls_when_it_is_not():
    model, seen = tiny(diff_augment=["color"], ada_target=0.6), []

    class Steer(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.discriminator.output.bias.data.fill_(1e4 if batch_idx < 2 else -1e4)

        def on_train_batch_end(self, trainer, *_):
            seen.append(float(trainer.callback_metrics["train/augment_probability"]) * 50_000)

    fit(model, batches(5, 4), callbacks=Steer())
    assert seen == pytest.approx([4, 8, 4, 0, 0], abs=1e-3)
    with pytest.raises(InputError, match="diff_augment"):
        tiny(ada_target=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ranks": 2}, {"device": "simulated"}], ids=str)
def test_a_run_with_adaptive_augmentation_resumes_exactly(tmp_path, options):
    KIT.write_data(tmp_path / "data")
    flags = ["fit", *KIT.flags("data"), "--trainer.limit_val_batches=0", "--model.patch_logits=true"]
    flags += ["--model.diff_augment=[color,cutout]", "--model.ada_target=0"]
    for folder in ("whole", "parts"):
        run(*flags, "--trainer.default_root_dir", folder, "--trainer.max_steps=1", **options).succeeded()
        torch.save(load(folder) | {"augment_probability": 0.5}, f"{folder}/checkpoints/last.ckpt")
    for folder, steps in (("whole", 5), ("parts", 3), ("parts", 5)):
        run(*flags, "--trainer.default_root_dir", folder, "--trainer.max_steps", steps, **options).succeeded()
    assert_same_weights(load("parts"), load("whole"))
    assert load("parts")["augment_probability"] == load("whole")["augment_probability"] == pytest.approx(0.5, abs=0.01)


class Judge(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, images, labels):
        return self.layer(images.mean((2, 3)))[:, 0]


def test_a_subclasss_own_networks_are_the_ones_that_train():
    class Own(BigGAN):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.discriminator = Judge()
            self.generator = Generator(dataclasses.replace(self.architecture, g_channels=2), 12)

    KIT.write_data(Path("data"))
    model, datamodule = KIT.build("data", Own)
    own, before = (model.generator, model.discriminator), copy.deepcopy(model.discriminator.layer.weight)
    Trainer(**QUIET, max_steps=2, limit_val_batches=0).fit(model, datamodule)
    assert (model.generator, model.discriminator) == own and not model.discriminator.layer.weight.equal(before)
    assert model.averaged.architecture.g_channels == 2
    model.save_checkpoint("own.ckpt")
    assert Own.load_from_checkpoint("own.ckpt").sample([0], seed=0).equal(model.sample([0], seed=0))


@pytest.mark.parametrize("top", [1, 255])
def test_floats_on_another_scale_never_reach_the_discriminator(model, top):
    levels = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    images, labels = levels / 255 * top, torch.arange(4) % 3
    for use in (
        lambda: model.collate_fn(list(zip(images, labels, strict=True))),
        lambda: fit(model, [(images, labels)]),
    ):
        with pytest.raises(InputError, match="floats"):
            use()
    bright = levels.clamp(min=200)
    mixed = model.collate_fn([(bright[0] / 127.5 - 1, 0), (bright[1], 1)])
    torch.testing.assert_close(mixed.pixels, bright[:2] / 127.5 - 1)


def test_class_losses_are_the_cross_entropies_among_twice_the_classes():
    logits, labels = torch.randn(5, 2, 3), torch.tensor([0, 2, 1, 1, 0])
    expected = [F.cross_entropy(logits.flatten(1), labels + shift, reduction="none") for shift in (0, 3)]
    torch.testing.assert_close(class_losses(logits, labels), torch.stack(expected, 1))


def test_the_classifier_trains_the_discriminator_and_steers_the_generator():
    model = tiny(tapered=True, d_classifier=True)
    model.discriminator_loss = lambda real, fake: 0 * torch.stack([real.sum(), fake.sum()])
    model.generator_loss = lambda fake: 0 * fake.sum()
    model.training_step((torch.rand(4, 3, 32, 32) * 2 - 1, torch.tensor([0, 1, 2, 0])), 0).backward()
    assert all(one.embedding.weight.grad.any() for one in model.discriminator.classifiers)
    assert model.generator.input.weight.grad.any() and not model.discriminator.output.weight.grad.any()
    assert [stage.size for stage in model.architecture.discriminator_stages] == [16, 8, 4, 4]
