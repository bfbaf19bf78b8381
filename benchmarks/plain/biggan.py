"""BigGAN and BigGAN-deep, with each resizing, product and softmax done apart and channels first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.biggan.network.layers import Attention
from lightning_models.biggan.network.spectral import ClassTable


def _weight(layer: Any) -> Tensor:
    if layer.eps is None:
        return layer.weight
    matrix = layer.weight.flatten(1)
    with torch.no_grad():
        right = F.normalize(layer.left @ matrix, dim=0, eps=layer.eps)
        left = F.normalize(matrix @ right, dim=0, eps=layer.eps)
        if layer.training:
            layer.left.copy_(left)
    return layer.weight / (left @ matrix @ right)


def _conv(layer: Any, image: Tensor) -> Tensor:
    return F.conv2d(image, _weight(layer), layer.bias, padding="same")


def _rows(layer: Any, values: Tensor) -> Tensor:
    return _weight(layer)[values] if isinstance(layer, ClassTable) else F.linear(values, _weight(layer), layer.bias)


def _normalised(norm: Any, image: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    standard = F.batch_norm(image, norm.running_mean, norm.running_var, training=norm.training, eps=norm.eps)
    return F.relu(standard * gain[..., None, None] + shift[..., None, None])


def _attended(layer: Any, image: Tensor) -> Tensor:
    keys, values = (F.max_pool2d(_conv(part, image), 2).flatten(2) for part in (layer.key, layer.value))
    shares = (_conv(layer.query, image).flatten(2).transpose(1, 2) @ keys).softmax(2)
    return image + layer.gamma * _conv(layer.mix, (values @ shares.transpose(1, 2)).unflatten(2, image.shape[2:]))


def generate(network: Any, z: Tensor, labels: Tensor) -> Tensor:
    classes = labels if network.embedding is None else _rows(network.embedding, labels)
    start, *parts = z.chunk(network.architecture.z_chunks, 1)
    if is_deep := network.architecture.deep:
        start = classes = torch.cat([classes, z], 1)
    image = _rows(network.input, start).view(len(z), -1, 4, 4)
    for block in network.blocks:
        if isinstance(block, Attention):
            image = _attended(block, image)
            continue
        condition, hidden = torch.cat([classes, parts.pop(0)], 1) if parts else classes, image
        factors = (1, 1 + block.doubles, 1, 1) if is_deep else (2, 1)
        for norm, conv, factor in zip(block.norms, block.convs, factors, strict=True):
            hidden = _normalised(norm, hidden, 1 + _rows(norm.gain, condition), _rows(norm.shift, condition))
            hidden = _conv(conv, F.interpolate(hidden, scale_factor=2) if factor == 2 else hidden)
        image = F.interpolate(image, scale_factor=2) if 2 in factors else image
        image = hidden + (image[:, : hidden.shape[1]] if is_deep else _conv(block.shortcut, image))
    last = network.output_norm
    return torch.tanh(_conv(network.output, _normalised(last, image, last.gain, last.shift)))


def discriminate(network: Any, image: Tensor, labels: Tensor) -> Tensor:
    image = _conv(network.input, image.contiguous()) if network.architecture.deep else image.contiguous()
    for block in network.blocks:
        if isinstance(block, Attention):
            image = _attended(block, image)
            continue
        if network.architecture.deep:
            hidden = image
            for conv in block.convs:
                hidden = _conv(conv, F.relu(hidden))
            image = hidden + (image if block.shortcut is None else torch.cat([image, _conv(block.shortcut, image)], 1))
        else:
            hidden = _conv(block.convs[1], F.relu(_conv(block.convs[0], image if block.is_first else F.relu(image))))
            image = hidden + (image if block.shortcut is None else _conv(block.shortcut, image))
        image = F.avg_pool2d(image, 2) if block.halves else image
    features = F.relu(image).sum((2, 3))
    return _rows(network.output, features)[:, 0] + (_rows(network.embedding, labels) * features).sum(1)
