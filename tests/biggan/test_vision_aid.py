import pytest
import torch

from lightning_models import BigGAN, InputError
from lightning_models.biggan.scores.extractors import ResNet18
from lightning_models.biggan.vision_aid import Backbone
from lightning_models.files.cache import default_cache_dir
from tests.biggan.conftest import tiny
from tests.biggan.test_training import KIT, batches, fit
from tests.commands import assert_same_weights, load, run


@pytest.fixture
def drawn_weights(monkeypatch):
    """In place of the download. It gives the state dict of the latest network."""
    kept = {}

    def draw(network, *_):
        for name, values in network.state_dict().items():
            if "running" in name:
                values.uniform_(*(0.5, 1.5) if "var" in name else (-0.1, 0.1))
        kept.update(network.state_dict())

    monkeypatch.setattr(ResNet18, "load", draw)
    return kept


def test_the_backbone_gives_the_maps_of_the_network(drawn_weights, tmp_path):
    backbone, network, images = Backbone(tmp_path), ResNet18().eval(), torch.rand(2, 3, 32, 32)
    network.load_state_dict(drawn_weights)
    second = network.layer2(network.layer1(network.stem(images)))
    torch.testing.assert_close(backbone(images * 2 - 1), [second, network.layer3(second)], atol=1e-4, rtol=1e-4)


def test_each_loss_reaches_only_its_own_network(drawn_weights):
    model, ((real, labels),) = tiny(vision_aid=1.0), batches(1, 3)
    fake, weights = torch.rand_like(real).requires_grad_(), list(model.aid_heads.parameters())
    reached = [
        [grad is not None for grad in torch.autograd.grad(loss, [fake, *weights], allow_unused=True)]
        for loss in model._aid().losses(real, labels, fake, labels)
    ]
    assert reached == [[True, *[False] * len(weights)], [False, *[True] * len(weights)]]


def test_it_changes_nothing_before_its_start_and_then_learns_and_steers(drawn_weights):
    def trained(steps, **settings):
        fit(model := tiny(vision_aid_start=2, **settings), batches(steps, 4))
        return [[x.detach() for x in part.parameters()] for part in (model.generator, model.aid_heads)]

    def same(one, other):
        return all(map(torch.equal, one, other))

    early, weak, strong = trained(2, vision_aid=1.0), trained(3, vision_aid=0.1), trained(3, vision_aid=1.0)
    assert same(early[0], trained(2, vision_aid=0.1)[0]) and same(early[1], tiny(vision_aid=1.0).aid_heads.parameters())
    assert not same(weak[0], strong[0]) and not same(strong[1], early[1]) and same(weak[1], strong[1])


def test_only_training_needs_the_download_and_asks_for_it_at_once(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tiny(vision_aid=1.0).save_checkpoint("aided.ckpt")
    assert BigGAN.load_from_checkpoint("aided.ckpt").sample(["cat"]).shape == (1, 3, 32, 32)
    with pytest.raises(InputError, match="resnet18"):
        fit(tiny(vision_aid=1.0), batches(1, 4))


def test_fine_tuning_keeps_the_heads_rows_by_name_or_does_without_them():
    (old := tiny(vision_aid=1.0)).save_checkpoint("old.ckpt")
    name = "aid_heads.heads.1.embedding.weight"
    new = tiny(classes=["bird", "cat"], init_from="old.ckpt", vision_aid=1.0)
    assert torch.equal(new.get_parameter(name)[1], old.get_parameter(name)[0])
    assert name not in tiny(init_from="old.ckpt").state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ranks": 2}, {"device": "simulated"}], ids=str)
def test_an_aided_run_resumes_exactly_from_before_and_after_its_start(tmp_path, options):
    try:
        Backbone(default_cache_dir())
    except InputError as error:
        pytest.skip(str(error))
    KIT.write_data(tmp_path / "data")
    flags = ["fit", *KIT.flags("data"), "--trainer.limit_val_batches=0", "--model.diff_augment=[color]"]
    flags += ["--model.vision_aid=0.5", "--model.vision_aid_start=2"]
    for folder, steps in (("whole", 5), ("parts", 1), ("parts", 3), ("parts", 5)):
        run(*flags, "--trainer.default_root_dir", folder, "--trainer.max_steps", steps, **options).succeeded()
    assert_same_weights(load("parts"), load("whole"))
