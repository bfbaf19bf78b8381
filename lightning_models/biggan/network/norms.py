"""The generator's batch norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.network.spectral import ClassTable, Linear
from lightning_models.core.distributed import stack_over_ranks

_MOMENTUM = 0.1
_PIXELS = (0, 2, 3)


class BatchNorm(nn.Module):
    """Standardises each channel, and then applies a gain and a shift that may differ between a batch's items."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.synchronised = False
        """Whether training takes its statistics over the batches of all ranks."""
        self.seen: list[Tensor] | None = None
        """While this is a list, each batch is standardised by its own statistics, which are appended."""
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def normalise(self, image: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        """`gain` and `shift` are [batch or 1, channels]."""
        if self.seen is not None:
            variance, mean = torch.var_mean(kernels.at_least_float32(image), _PIXELS, correction=0)
            self.seen.append(torch.stack([mean, variance]))
        elif not self.training:
            mean, variance = self.running_mean, self.running_var
        elif self.synchronised:
            mean, variance = self._statistics_of_all_ranks(image)
        else:
            running = {"running_mean": self.running_mean, "running_var": self.running_var, "momentum": _MOMENTUM}
            standard = kernels.avoiding_bfloat16(F.batch_norm, image, **running, training=True, eps=self.eps)
            return _modulated(standard, gain, shift)
        gain = gain * (variance + self.eps).rsqrt()
        return _modulated(image, gain, shift - mean * gain)

    def _statistics_of_all_ranks(self, image: Tensor) -> tuple[Tensor, Tensor]:
        variances, means = stack_over_ranks(
            torch.stack(torch.var_mean(kernels.at_least_float32(image), _PIXELS, correction=0))
        ).unbind(1)
        between, mean = torch.var_mean(means, 0, correction=0)
        variance, count = variances.mean(0) + between, len(means) * image[:, 0].numel()
        self.running_mean.lerp_(mean.detach(), _MOMENTUM)
        self.running_var.lerp_(variance.detach() * count / (count - 1), _MOMENTUM)
        return mean, variance


def _modulated(image: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return (image * gain.to(image.dtype)[..., None, None]).add_(shift.to(image.dtype)[..., None, None])


class OutputNorm(BatchNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-5)  # The original ignores its setting here.
        self.gain, self.shift = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, image: Tensor) -> Tensor:
        return self.normalise(image, self.gain[None], self.shift[None])


class ConditionalNorm(BatchNorm):
    def __init__(self, channels: int, eps: float, gain: ClassTable | Linear, shift: ClassTable | Linear) -> None:
        super().__init__(channels, eps)
        self.gain, self.shift = gain, shift

    def forward(self, image: Tensor, condition: Tensor) -> Tensor:
        return self.normalise(image, 1 + kernels.at_least_float32(self.gain(condition)), self.shift(condition))
