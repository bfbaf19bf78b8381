"""Networks that describe an image by features, on which generated and real images are compared."""

from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.checkpoints.importing import named_tensors
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.checkpoints.weights import check_fit
from lightning_models.files.download import download


class Extractor(nn.Module):
    """The base of all extractors, yours included."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """From bytes [batch, 3, side, side] to features [batch, size], and to class logits if it has any."""
        raise NotImplementedError


class Pixels(Extractor):
    """The image itself at 8x8, from 0 to 1. It needs no weights, and sees layout and colour but no texture."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        return F.avg_pool2d(pixels.float() / 255, pixels.shape[2] // 8).flatten(1), None


class Pretrained(Extractor):
    url: ClassVar[str]
    checksum: ClassVar[str]
    file_name: ClassVar[str]

    def load(self, path: Path | None, cache_dir: Path) -> None:
        """Take the weights at `path`, or else the published ones, which are downloaded once."""
        if path is None:
            path = cache_dir / "extractors" / self.file_name
            download(self.url, path, self.checksum)
        ours = {name: tensor for name, tensor in self.state_dict().items() if "num_batches" in name}
        weights = named_tensors(read_inert(path, "an extractor's weights")) | ours
        check_fit(self, weights, path)
        self.load_state_dict(weights)


def imagenet_standardised(image: Tensor) -> Tensor:
    """From levels in [0, 1]."""
    mean, deviation = image.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return torch.div(image - mean, deviation)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, image: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(image))))) + self.downsample(image))


class ResNet18(Pretrained):
    """timm's `resnet18.a1_in1k` at 64 px, with its file's names for the layers."""

    url = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
    checksum = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    file_name = "resnet18.a1_in1k.safetensors"

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_ResidualBlock(max(width // 2, 64), width), _ResidualBlock(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def stem(self, image: Tensor) -> Tensor:
        """From levels in [0, 1] to what the first stage reads."""
        image = F.interpolate(image, (64, 64), mode="bilinear", antialias=image.shape[2] > 64)
        image = kernels.in_image_layout(imagenet_standardised(image))
        return F.max_pool2d(F.relu(self.bn1(self.conv1(image))), 3, 2, 1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.layer4(self.layer3(self.layer2(self.layer1(self.stem(pixels.float() / 255))))).mean((2, 3))
        return features, self.fc(features)
