import torch
from safetensors.torch import load_file

from lightning_models import BigGAN
from lightning_models.biggan.convert.original_weights import convert
from lightning_models.biggan.loss import hinges, orthogonal_gradient


def close(ours, theirs, name=""):
    assert ours.shape == theirs.shape, name
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max(), name


def check_networks(folder):
    case = load_file(folder / "case.safetensors")
    z, y, images, image_labels = (case[name] for name in ("z", "y", "images", "image_labels"))

    def recorded(group, network):
        """Under our names. Block numbers depend on all of a network's tensors, so those come along."""
        whole = load_file(folder / f"{network[0].upper()}.safetensors")
        part = {name.removeprefix(f"{group}."): x for name, x in case.items() if name.startswith(f"{group}.")}
        assert part
        names = dict(zip(whole, convert(whole, network), strict=True))
        converted = convert(whole | part, network)
        return {names[name]: converted[names[name]] for name in part}

    def check(group, network, take):
        tensors = model.state_dict(keep_vars=True)
        for name, expected in recorded(group, network).items():
            close(take(tensors[name]), expected, name)

    model = BigGAN.from_original(folder).eval()
    close(model(z, y), case["g_eval"])
    close(model.sample(y, z=z), case["g_eval"])
    close(model.discriminator(images, image_labels), case["d_eval"].flatten())
    check("g_ortho", "generator", orthogonal_gradient)
    close(model.train()(z, y), case["g_train"])
    check("g_after", "generator", torch.Tensor.detach)

    model = BigGAN.from_original(folder)
    fake, real = model.discriminator(torch.cat([model(z, y).detach(), images]), torch.cat([y, image_labels])).chunk(2)
    close(fake, case["d_fake"].flatten())
    close(real, case["d_real"].flatten())
    close(losses := hinges(real, fake), torch.stack([case["loss_d_real"], case["loss_d_fake"]]).flatten())
    losses.sum().backward()
    check("d_grad", "discriminator", lambda weight: weight.grad)
    check("d_after", "discriminator", torch.Tensor.detach)

    # One of the deep model's ReLU inputs is -1e-5, so in float32 its sign and all gradients depend on the processor.
    model = BigGAN.from_original(folder).double()
    close(loss := -model.discriminator(model(z.double(), y), y).mean(), case["loss_g"].squeeze())
    loss.backward()
    check("g_grad", "generator", lambda weight: weight.grad)
