"""DINOv2's small vision transformer (Oquab et al., 2023). It judges much as people do (Stein et al., 2023).

Layers have the names that they have in its file on the Hugging Face Hub.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.scores.extractors import Pretrained, imagenet_standardised

_WIDTH, _HEADS, _LAYERS, _PATCH, _TRAINED_GRID, _LARGEST_GRID = 384, 6, 12, 14, 37, 16


def _named(**parts: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(parts)


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(_WIDTH, eps=1e-6) for _ in range(2))
        self.layer_scale1, self.layer_scale2 = (nn.ParameterDict({"lambda1": torch.ones(_WIDTH)}) for _ in range(2))
        projections = {name: nn.Linear(_WIDTH, _WIDTH) for name in ("query", "key", "value")}
        self.attention = _named(attention=_named(**projections), output=_named(dense=nn.Linear(_WIDTH, _WIDTH)))
        self.mlp = _named(fc1=nn.Linear(_WIDTH, 4 * _WIDTH), fc2=nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        normed, projections = self.norm1(tokens), self.attention["attention"].children()
        query, key, value = (part(normed).unflatten(2, (_HEADS, -1)).transpose(1, 2) for part in projections)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.attention.get_submodule("output.dense")(attended) * self.layer_scale1["lambda1"]
        branch: Tensor = self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(tokens)))) * self.layer_scale2["lambda1"]
        return branch.add_(tokens)


class _Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_token, self.mask_token = nn.Parameter(torch.zeros(1, 1, _WIDTH)), nn.Parameter(torch.zeros(1, _WIDTH))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + _TRAINED_GRID**2, _WIDTH))
        self.patch_embeddings = _named(projection=nn.Conv2d(3, _WIDTH, _PATCH, _PATCH))

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](kernels.in_image_layout(image))
        places = self.position_embeddings[:, 1:].mT.unflatten(2, (_TRAINED_GRID, _TRAINED_GRID))
        patches = patches + F.interpolate(places, patches.shape[2:], mode="bicubic")
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(len(image), -1, -1)
        return torch.cat([first, patches.flatten(2).mT], 1)


class DINOv2(Pretrained):
    """It sees a 32 px image at 70 px, a 64 px one at 98, and none at over 224: more would cost time and add nothing."""

    url = "https://huggingface.co/facebook/dinov2-small/resolve/main/model.safetensors"
    checksum = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    file_name = "dinov2-small.safetensors"

    def __init__(self) -> None:
        super().__init__()
        self.embeddings, self.layernorm = _Embeddings(), nn.LayerNorm(_WIDTH, eps=1e-6)
        self.encoder = _named(layer=nn.Sequential(*(_Layer() for _ in range(_LAYERS))))

    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        side = _PATCH * min(pixels.shape[2] // _PATCH + 3, _LARGEST_GRID)
        image = F.interpolate(pixels.float() / 255, (side, side), mode="bicubic", antialias=pixels.shape[2] > side)
        tokens = self.encoder["layer"](self.embeddings(imagenet_standardised(image.clamp(0, 1))))
        return self.layernorm(tokens[:, 0]), None
