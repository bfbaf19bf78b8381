import itertools

import pytest
import torch

from lightning_models import BigGAN, InputError, load_recipe
from lightning_models.biggan import Discriminator, Generator
from lightning_models.biggan.augment import augmented
from lightning_models.biggan.loss import lecam_penalty, orthogonal_gradient
from tests.biggan.conftest import tiny


@pytest.mark.parametrize(
    ("recipe", "classes", "counts"),
    [
        (None, 1000, [31_978_628, 39_448_258]),
        ("imagenet128", 1000, [70_433_988, 87_982_370]),
        ("imagenet128_deep", 1000, [50_244_484, 34_590_210]),
        ("cifar10", 10, [4_304_387, 4_207_361]),
    ],
)
def test_the_recipes_have_the_originals_sizes(recipe, classes, counts):
    sizes = BigGAN(**load_recipe(f"biggan/{recipe}")["model"] if recipe else {}).architecture
    with torch.device("meta"):
        networks = Generator(sizes, classes, None), Discriminator(sizes, classes, None)
    assert [sum(weight.numel() for weight in network.parameters()) for network in networks] == counts


VARIANTS = [
    *({"resolution": side, "deep": deep} for side, deep in itertools.product((32, 64, 128, 256, 512), (False, True))),
    {"deep": True, "g_depth": 1, "d_depth": 3, "g_attention": [8, 32], "d_attention": [16]},
    {"deep": True, "g_depth": 3, "d_depth": 1},
    {"conditioning": "shared", "d_wide": False, "g_spectral_norm": False},
    {"conditioning": "per_layer", "g_activation": "silu", "d_activation": "leaky_relu"},
    {"g_activation": "leaky_relu", "d_activation": "silu", "z_size": 11},
]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_every_variant_gives_images_and_reaches_all_weights(settings):
    model = tiny(
        **{"g_attention": [], "d_attention": [], "init": "normal", "g_channels": 4, "d_channels": 4} | settings
    )
    labels, side = torch.tensor([0, 2]), model.architecture.resolution
    images = model(torch.randn(2, model.architecture.latent_size), labels)
    assert images.shape == (2, 3, side, side)
    model.discriminator(images, labels).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"resolution": 100}, "32, 64, 128"),
        ({"deep": True, "conditioning": "shared"}, "hierarchical"),
        ({"deep": True, "resolution": 512}, "4.*channels"),
        ({"g_depth": 3}, "g_depth"),
        ({"g_attention": [64]}, "attention.*64"),
        ({"d_channels": 1, "d_attention": [16]}, "8.*channels"),
        ({"z_size": 3}, "z_size.*4"),
        ({"g_activation": "gelu"}, "g_activation.*gelu"),
        ({"diff_augment": ["colour"]}, "colour.*color"),
        ({"init": "ortho"}, "init.*ortho"),
        ({"classes": ["a", "a"]}, "classes.*'a'"),
        ({"monitor": "val/fid"}, "val/fid_pixels"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(settings, words):
    with pytest.raises(InputError, match=words):
        tiny(**settings)


def test_the_three_initialisations():
    def weight(init):
        return tiny(init=init, d_channels=8).discriminator.blocks[1].convs[0].weight.detach().flatten(1)

    torch.testing.assert_close(weight("orthogonal") @ weight("orthogonal").T, torch.eye(32))
    assert weight("normal").std() == pytest.approx(0.02, rel=0.03)
    assert weight("xavier").abs().max() == pytest.approx((6 / (2 * 32 * 9)) ** 0.5, rel=0.01)


@pytest.mark.parametrize("shape", [(7, 2), (2, 3, 3, 3)])
def test_the_orthogonal_term_is_the_gradient_of_its_penalty(shape):
    weight = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    products = weight.flatten(1) @ weight.flatten(1).T * (1 - torch.eye(shape[0]))
    torch.testing.assert_close(orthogonal_gradient(weight), torch.autograd.grad(products.square().sum() / 2, weight)[0])


def test_lecam_punishes_logits_beyond_the_other_sides_average():
    real, fake = torch.tensor([2.0, -3.0]), torch.tensor([-1.5, 4.0])
    assert lecam_penalty(real, fake, torch.tensor([0.5, -1.0])) == (3**2 + 2**2) / 2


def test_translation_moves_by_up_to_an_eighth_and_fills_with_grey():
    torch.manual_seed(0)
    images, moves = torch.rand(200, 3, 32, 32) + 1, set()
    for before, after in zip(images, augmented(images, ["translation"]), strict=True):
        row, column = (after[0] == before[0, 16, 16]).nonzero()[0].tolist()
        moves |= {row - 16, column - 16}
        assert torch.equal(after, torch.nn.functional.pad(before, (column - 16, 16 - column, row - 16, 16 - row)))
    assert moves == set(range(-4, 5))


def test_cutout_and_colour_stay_in_their_ranges_and_pass_gradients():
    torch.manual_seed(0)
    images = torch.ones(300, 3, 32, 32, requires_grad=True)
    cut = augmented(images, ["cutout"])
    areas = (cut[:, 0] == 0).sum((1, 2))
    assert areas.max() == 16**2 and areas.min() >= 8**2
    assert torch.equal(torch.autograd.grad(cut.sum(), images)[0], cut)
    shifts = augmented(images, ["color"]) - 1
    assert 0.45 < shifts.abs().max() <= 0.5 and shifts.std((1, 2, 3)).max() < 1e-6
