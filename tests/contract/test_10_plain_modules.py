"""A model works as any `nn.Module` does: by hand, under hooks and adapters, and with parts of a subclass's own."""

import copy
import inspect
import itertools
import re
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from lightning_fabric import Fabric
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelPruning
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader

import lightning_models
from lightning_models import InputError, RawNet2, Transformer, WaveGlow, datamodules, kernels
from lightning_models.core import catalog
from lightning_models.transformer import Documents, SelfAttention
from lightning_models.transformer.search.decoding import Search
from tests.commands import ROOT
from tests.kits import on

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
SHORT = {"accelerator": "cpu", "max_steps": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0, **QUIET}


def _built(kit, data, kind=None, **changes):
    torch.manual_seed(0)
    model, datamodule = kit.build(data, kind, **changes)
    return model.build(datamodule), datamodule


def _shaken(model):
    """Layers that start at zero would hide all that comes before them."""
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.detach().add_(0.02 * torch.randn(weight.shape, generator=random))
    return model


def _first(datamodule):
    return next(iter(datamodule.train_dataloader()))


def _loss(model, batch):
    torch.manual_seed(0)
    return model.training_step(batch, 0)


def _trained_parts(model):
    return [part for part in model.modules() if any(x.requires_grad for x in part.parameters(recurse=False))]


def _is_same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one, other, strict=True) if isinstance(a, torch.Tensor))


class _Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.seen.append(batch)


def test_a_built_model_trains_by_hand_on_the_batches_that_a_trainer_would_give(kit, data):
    model, datamodule = _built(kit, data)
    loader = datamodule.train_dataloader()
    assert isinstance(loader, DataLoader) and _is_same(batch := next(iter(loader)), next(iter(loader)))
    assert len(list(loader)) == len(loader) == len(loader.dataset) and not _is_same(batch, next(iter(loader)))
    _loss(_shaken(model), batch).backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)

    torch.manual_seed(0)
    Trainer(**SHORT, callbacks=[batches := _Batches()]).fit(*kit.build(data))
    assert _is_same(batch, batches.seen[0])


@on("transformer", "rawnet2", "biggan")
def test_a_model_without_sizes_names_build(kit, data):
    model = kit.build(data)[0]
    assert "build" in repr(model)
    for call in (model.configure_model, model.build, lambda: model.load_state_dict({})):
        with pytest.raises(InputError, match="build"):
            call()


@on("biggan")
def test_by_hand_each_network_of_a_gan_gets_the_gradient_of_its_own_loss(kit, data):
    model, datamodule = _built(kit, data)
    model.discriminator_loss = lambda real, fake: 0 * torch.stack([real.sum(), fake.sum()])
    _loss(model, _first(datamodule)).backward()
    assert any(x.grad.any() for x in model.generator.parameters())
    assert not any(x.grad.any() for x in model.discriminator.parameters())


@pytest.mark.parametrize(
    ("kit", "changes"),
    [
        ("waveglow", {"features": {"sample_rate": 16_000}}),
        ("postnet", {"features": {"hop_length": 128}}),
        ("rawnet2", {"sample_rate": 12_000, "max_frequency": None}),
    ],
    indirect=["kit"],
)
def test_a_batch_for_other_features_is_refused(kit, data, changes):
    (model, datamodule), alone = _built(kit, data, **changes), kit.build(data)[1]
    alone.setup("fit")
    with pytest.raises(InputError, match="build"):
        model.training_step(_first(alone), 0)
    with pytest.raises(InputError, match="build"):
        model.validation_step(next(iter(alone.val_dataloader())), 0)
    assert model.training_step(_first(datamodule), 0).isfinite()


@on("transformer")
def test_a_batch_in_another_vocabulary_is_refused(kit, data):
    model, alone = _built(kit, data)[0], kit.build(data)[1]
    alone.vocab_size = len(model.vocabulary.source_symbols) - 1
    alone.setup("fit")
    with pytest.raises(InputError, match="vocabulary"):
        model.training_step(_first(alone), 0)


def test_overfit_batches_repeats_its_batches(kit, data):
    with pytest.warns(UserWarning, match="overfit"):
        Trainer(**SHORT | {"max_steps": 4}, overfit_batches=2, callbacks=[batches := _Batches()]).fit(*kit.build(data))
    first, second, third, fourth = batches.seen
    assert _is_same(first, third) and _is_same(second, fourth) and not _is_same(first, second)


def test_fabric_trains_it(kit, data):
    (model, datamodule), fabric = _built(kit, data), Fabric(accelerator="cpu")
    before = copy.deepcopy(model.state_dict())
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for number, batch in enumerate(itertools.islice(fabric.setup_dataloaders(datamodule.train_dataloader()), 2)):
        fabric.backward(wrapped.training_step(batch, number))
        optimizer.step()
    assert not _is_same(before.values(), model.state_dict().values())


@pytest.mark.parametrize(
    ("kit", "changes"),
    [
        ("transformer", {"dropout": 0.0, "positions": "learned"}),
        ("waveglow", {}),
        ("waveglow", {"objective": "likelihood", "encoder_channels": None, "shaping": False}),
        ("postnet", {}),
        ("postnet", {"gru_cell": "parakeet", "skip_channels": None}),
        ("rawnet2", {}),
        ("rawnet2", {"pooling": "gru", "gru_size": 8, "loss": "softmax"}),
        ("biggan", {}),
    ],
    indirect=["kit"],
)
def test_hooks_fire_on_every_part_with_weights_and_change_no_result(kit, data, changes):
    plain, datamodule = _built(kit, data, **changes)
    hooked, batch, fired = copy.deepcopy(_shaken(plain)), _first(datamodule), set()
    for part in hooked.modules():
        part.register_forward_hook(lambda module, *_: fired.add(module))
    torch.testing.assert_close(kit.raw_outputs(hooked), kit.raw_outputs(plain), atol=2e-3, rtol=1e-3)
    fired.clear()
    losses = [_loss(model, batch) for model in (hooked, plain)]
    assert not set(_trained_parts(hooked)) - fired
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)
    sum(losses).backward()
    gradients = (torch.cat([x.grad.flatten() for x in one.parameters() if x.requires_grad]) for one in (hooked, plain))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.9999


def test_pruning_trains_and_is_what_inference_uses(kit, data):
    model, datamodule = kit.build(data, **{"tie_embeddings": "none"} if kit.name == "transformer" else {})
    pruning = ModelPruning(
        "l1_unstructured", amount=0.3, make_pruning_permanent=False, use_lottery_ticket_hypothesis=False
    )
    Trainer(**SHORT | {"max_steps": 4}, limit_train_batches=2, callbacks=[pruning]).fit(model, datamodule)
    assert prune.is_pruned(model)
    pruned = kit.raw_outputs(model)
    pruning.make_pruning_permanent(model)
    torch.testing.assert_close(kit.raw_outputs(model), pruned, atol=2e-3, rtol=1e-3)


class _Adapted(nn.Module):
    """As PEFT wraps a layer, but it shows no `weight`."""

    def __init__(self, base):
        super().__init__()
        if isinstance(base, nn.Linear):
            self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)
        else:
            self.down = nn.Conv1d(base.in_channels, 2, base.kernel_size, padding=base.padding)
            self.up = nn.Conv1d(2, base.out_channels, 1)
        for weight in self.up.parameters():
            nn.init.zeros_(weight)
        self.base = base

    def forward(self, values):
        return self.base(values) + self.up(self.down(values))


class _Shifted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.up = nn.Parameter(torch.zeros_like(weight))

    def forward(self, weight):
        return weight + self.up


class WithAdapters:
    """It is not idempotent, so a second call would show."""

    def configure_model(self):
        super().configure_model()
        self.requires_grad_(False)
        for network in (getattr(self, name) for name in self.networks if name != "averaged"):
            for parent in list(network.modules()):
                for name, part in parent.named_children():
                    if isinstance(part, nn.Linear | nn.Conv1d):
                        setattr(parent, name, _Adapted(part))
                    elif type(part).__name__ == "Convolution":
                        parametrize.register_parametrization(part, "weight", _Shifted(part.weight))


def _subclass(mixin, kit):
    return type("Mine", (mixin, catalog.model_class(kit.name)), {"__module__": __name__})


def test_adapters_start_from_a_trained_model_learn_and_load_unmerged(kit, data, tmp_path):
    _shaken(start := _built(kit, data)[0])
    if kit.name == "biggan":
        start.update_average(0.0)
    start.save_checkpoint("start.ckpt")
    model, datamodule = _built(kit, data, kind := _subclass(WithAdapters, kit), init_from="start.ckpt")
    torch.testing.assert_close(kit.raw_outputs(model), kit.raw_outputs(start), atol=2e-3, rtol=1e-3)

    (trainer := Trainer(**SHORT)).fit(model, datamodule)
    trainer.save_checkpoint("adapted.ckpt")
    adapters = [weight for name, weight in model.named_parameters() if ".up" in name and weight.requires_grad]
    assert sum(bool(weight.any()) for weight in adapters) > 0.8 * len(adapters) > 0
    loaded = kind.load_from_checkpoint("adapted.ckpt")
    assert torch.equal(kit.raw_outputs(loaded), kit.raw_outputs(model))
    scores = [Trainer(**SHORT).validate(loaded, datamodule, verbose=False)]
    scores += [Trainer(**SHORT).validate(*kit.build(data, kind), ckpt_path="adapted.ckpt", verbose=False)]
    assert scores[0] == scores[1]
    further = _built(kit, data, kind, init_from="adapted.ckpt")[0]
    assert _is_same(further.parameters(), model.parameters())
    with pytest.raises(InputError, match="Mine"):
        catalog.model_class(kit.name).load_from_checkpoint("adapted.ckpt")


def test_a_compiled_networks_checkpoint_loads_either_way(kit, data):
    model, name = _shaken(_built(kit, data)[0]), catalog.model_class(kit.name).networks[0]
    expected, plain = kit.raw_outputs(model), copy.deepcopy(model.state_dict())
    setattr(model, name, torch.compile(getattr(model, name), backend="eager"))
    model.save_checkpoint("compiled.ckpt")
    assert torch.equal(kit.raw_outputs(type(model).load_from_checkpoint("compiled.ckpt")), expected)
    assert not any(model.load_state_dict(plain))


def _rotated(heads, start):
    half = heads.shape[3] // 2
    angles = torch.arange(start, start + heads.shape[2])[:, None] * 100 ** (-torch.arange(half) / half)
    first, second = heads.chunk(2, dim=3)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], 3)


class _Rotary(SelfAttention):
    def attend(self, queries, keys, values, mask, causal):
        return super().attend(
            _rotated(queries, keys.shape[2] - queries.shape[2]), _rotated(keys, 0), values, mask, causal
        )


class Modern(Transformer):
    def configure_model(self):
        super().configure_model()
        for stack in (self.network.encoder, self.network.decoder):
            stack.embedding.positions = None
            for layer in stack.layers:
                layer.self_attention = _Rotary(stack.architecture)
                layer.feed_forward_norm = nn.RMSNorm(stack.architecture.dim)


@on("transformer")
def test_the_search_scores_as_a_subclasss_own_parts_do(kit, data):
    _shaken(_built(kit, data, Modern)[0]).save_checkpoint("modern.ckpt")
    model, source = Modern.load_from_checkpoint("modern.ckpt").eval(), [5, 6, 7, 8, 2]
    ((found,),) = model.generate([source], min_len=6, max_len_a=0, max_len_b=8)
    logits = model(torch.tensor([source]), torch.tensor([[2, *found.tokens[:-1]]]))[0]
    expected = logits.log_softmax(1)[range(len(found.tokens)), found.tokens]
    torch.testing.assert_close(torch.tensor(found.positional_scores), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="CTranslate2"):
        model.export("exported", "ctranslate2")


class _SmallDiscriminator(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.convolution, self.embedding = nn.Conv2d(3, 4, 3), nn.Embedding(classes, 4)

    def forward(self, images, labels, patches=False):
        return (self.convolution(images).mean((2, 3)) * self.embedding(labels)).sum(1)


class WithOwnDiscriminator:
    def configure_model(self):
        super().configure_model()
        self.discriminator = _SmallDiscriminator(len(self.class_names))


@on("biggan")
def test_an_own_discriminator_trains_loads_and_outlasts_the_next_stage(kit, data):
    model, datamodule = kit.build(data, kind := _subclass(WithOwnDiscriminator, kit))
    (trainer := Trainer(**SHORT)).fit(model, datamodule)
    trainer.save_checkpoint("own.ckpt")
    trainer.validate(model, datamodule, verbose=False)
    assert _is_same(kind.load_from_checkpoint("own.ckpt").discriminator.parameters(), model.discriminator.parameters())


@on("rawnet2")
def test_the_state_dict_holds_whitening_and_threshold(kit, data):
    model, datamodule = kit.build(data, whitening=0.1, as_norm=5)
    Trainer(**SHORT | {"limit_val_batches": 1.0}, val_check_interval=2).fit(model, datamodule)
    rebuilt, state = RawNet2(**model.hparams | {"speakers": model.assets["speakers"]}), model.state_dict()
    rebuilt.load_state_dict(state)
    assert model.threshold is not None and rebuilt.verify(*kit.own_inputs([0, 1])) == model.verify(
        *kit.own_inputs([0, 1])
    )
    assert torch.equal(kit.raw_outputs(rebuilt), kit.raw_outputs(model))
    with pytest.raises(RuntimeError, match="calibration"):
        rebuilt.load_state_dict({name: x for name, x in state.items() if name.startswith("network")})


def test_float64_gives_what_float32_gives(kit, data):
    model, datamodule = _built(kit, data)
    exact = copy.deepcopy(_shaken(model)).to(torch.float64)
    torch.testing.assert_close(kit.raw_outputs(exact), kit.raw_outputs(model), atol=2e-3, rtol=1e-3, check_dtype=False)
    assert len(kit.infer(exact, [0, 1])) == 2
    assert _loss(exact, _first(datamodule)).isfinite()


@on("waveglow", "postnet")
def test_a_vocoder_passes_gradients_to_its_mel(kit, data):
    model = _shaken(_built(kit, data)[0]).requires_grad_(False)
    mel = torch.stack([model.mel(audio)[:, :12] for audio in kit.own_inputs([0, 1])]).requires_grad_()
    audio = model.vocode_differentiable(mel)
    torch.testing.assert_close(audio, model.vocode(mel), atol=1e-3, rtol=1e-3)
    assert model.vocode_differentiable(mel[0]).shape == audio.shape[1:] and model.training
    (energy := audio.square().mean()).backward()
    assert model.vocode(mel.detach() - 0.02 * mel.grad.sign()).square().mean() < energy


def test_waveglows_gradient_is_exact():
    model = _shaken(WaveGlow(flows=2, layers=2, channels=4)).double()
    mel = (torch.rand(80, 3, dtype=torch.float64) - 5).requires_grad_()
    assert torch.autograd.gradcheck(model.vocode_differentiable, mel, fast_mode=True)


def test_a_replaced_method_or_a_global_hook_takes_the_plain_path():
    assert kernels.is_stock(layer := nn.Sequential(nn.Linear(1, 1)))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not kernels.is_stock(layer)
    layer[0].forward = torch.relu
    assert not kernels.is_stock(layer)


def test_notebooks_can_complete_names_and_settings():
    for package in (lightning_models, datamodules):
        assert set(package.__all__) <= set(dir(package))
    settings = {field.name for kind in (Search, Documents) for field in fields(kind)} - {"in_scoring"}  # For `test`.
    assert settings | {"target_lang", "int8"} <= inspect.signature(Transformer.translate).parameters.keys()


def test_a_model_has_few_classes_and_callbacks_of_ours(kit, data):
    model = kit.build(data)[0]
    above = [kind for kind in type(model).__mro__[1:] if kind.__module__.startswith("lightning_models")]
    assert len(above) == (3 if hasattr(model, "vocode") else 2) and len(model.configure_callbacks()) <= 6


@on("rawnet2")
def test_a_compiled_networks_export_holds_no_voiceprint(kit, data):
    model = _built(kit, data)[0]
    model.network = torch.compile(model.network, backend="eager")
    model.export("shared.safetensors", "safetensors")
    shared = RawNet2.load_from_checkpoint("shared.safetensors").network
    assert not torch.allclose(shared.classifier.weight, model.network.classifier.weight)


@pytest.mark.slow
def test_a_type_checker_takes_dicts_of_changes_and_knows_the_settings(tmp_path):
    lines = [
        "from lightning_models import Transformer, WaveGlow",
        'WaveGlow(optimizer={"lr": 0.1}, schedule={"warmup_steps": 9}, features={"sample_rate": 16_000})',
        'Transformer(documents={"protect_spans": False}).translate(["A dog."], beam=2, target_lang="de")',
        'Transformer().translate(["A dog."], beams=2)',
    ]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    checked = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"program\.py:(\d+): error", checked.stdout) == ["4"], checked.stdout


@on("waveglow")
def test_validation_by_hand_sees_the_weights_as_they_are_now(kit, data):
    model, datamodule = _built(kit, data)
    model.log, clip = lambda *_, **__: None, next(iter(datamodule.val_dataloader()))
    with torch.no_grad():
        assert not torch.equal(model.validation_step(clip, 0)[0], _shaken(model).validation_step(clip, 0)[0])


@on("transformer")
def test_int8_leaves_a_pruned_layer_as_it_is(kit, data):
    model = _built(kit, data)[0]
    model.score_pairs(["a"], ["b"], int8=True)
    prune.l1_unstructured(model.network.output, "weight", 1.0)
    uniform = -torch.tensor(len(model.vocabulary.target_symbols)).log().item()
    assert model.score_pairs(["a"], ["b"], int8=True) == pytest.approx([uniform])
