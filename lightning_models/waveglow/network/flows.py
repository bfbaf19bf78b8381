"""WaveGlow (Prenger, Valle and Catanzaro, 2019) as a plain module."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.waveglow.network.architecture import Architecture
from lightning_models.waveglow.network.conditioning import Conditioner, FrameEncoder, Upsampler
from lightning_models.waveglow.network.shaping import LogGains, Shaping, filtered
from lightning_models.waveglow.network.wavenet import WaveNet


class Encoded(NamedTuple):
    z: Tensor
    """[batch, group, groups]: the early outputs in order, and then the last flow's channels."""
    log_det: Tensor
    """[batch]: the logarithm of the absolute determinant of the whole map."""

    def loss(self, sigma: float = 1.0) -> Tensor:
        """The negative log-likelihood per sample, without the Gaussian's constant."""
        return (self.z.square().sum() / (2 * sigma**2) - self.log_det.sum()) / self.z.numel()


class Flow(nn.Module):
    """Mixes a group's last `width` channels, and then scales and shifts their second half by what the first gives.

    Signals are float32 [batch, groups, group]. Channels that have left as early outputs pass through.
    """

    def __init__(self, architecture: Architecture, width: int, conditions: int) -> None:
        super().__init__()
        self.sizes = [architecture.group - width, width // 2, width - width // 2]  # Left, passed and changed.
        rotation = torch.linalg.qr(torch.randn(width, width)).Q
        rotation[:, 0] *= rotation.det().sign()
        self.mix = nn.Parameter(rotation.contiguous())
        self.wavenet = WaveNet(architecture, self.sizes[1], 2 * self.sizes[2], conditions)

    def matrix(self) -> Tensor:
        """The mix, over all of a group's channels."""
        return cast(Tensor, torch.block_diag(torch.eye(self.sizes[0], device=self.mix.device), self.mix))

    def forward(self, signal: Tensor, conditions: Tensor, unmix: Tensor | None = None) -> Any:
        """The new signal, and [batch] sums of the logarithms of the scales.

        Given the inverse of `matrix`, it runs backwards, and gives the earlier signal alone.
        """
        if unmix is not None:
            return mixed(self.uncouple(signal, self.wavenet(self.passed(signal), conditions)), unmix)
        left, passed, changed = mixed(signal, self.matrix()).split(self.sizes, dim=2)
        shift, log_scale = self.wavenet(passed, conditions).chunk(2, dim=2)
        return torch.cat([left, passed, changed * log_scale.exp() + shift], dim=2), log_scale.sum((1, 2))

    def passed(self, signal: Tensor) -> Tensor:
        return signal.narrow(2, *self.sizes[:2])

    def uncouple(self, signal: Tensor, wavenet_output: Tensor) -> Tensor:
        left, passed, changed = signal.split(self.sizes, dim=2)
        shift, log_scale = wavenet_output.chunk(2, dim=2)
        return torch.cat([left, passed, (changed - shift) * (-log_scale).exp()], dim=2)


def mixed(signal: Tensor, matrix: Tensor) -> Tensor:
    with kernels.without_autocast(signal):
        return signal @ matrix.T


class WaveGlowNetwork(nn.Module):
    """An invertible map from audio to noise, given the audio's mel.

    With `recompute`, the backward pass runs each flow again instead of keeping its activations. With `shaping`,
    `forward` undoes `inverse` only roughly, since the filters' windows overlap.
    """

    def __init__(self, architecture: Architecture | None = None, *, recompute: bool = False) -> None:
        super().__init__()
        self.architecture = architecture = architecture or Architecture()
        self.recompute = recompute
        channels = architecture.encoder_channels
        self.conditioner: Conditioner = FrameEncoder(architecture, channels) if channels else Upsampler(architecture)
        self.flows = nn.ModuleList(
            Flow(architecture, width, self.conditioner.channels) for width in architecture.widths
        )
        self.shaping = Shaping(architecture.features) if architecture.shaping else None

    def each_flow(self) -> list[Flow]:
        return cast(list[Flow], list(self.flows))

    def is_foldable(self) -> bool:
        """Whether inference may read the weights, in place of calling the parts."""
        are_ours = all(isinstance(flow.wavenet, WaveNet) and flow.wavenet.is_foldable() for flow in self.each_flow())
        return are_ours and kernels.is_stock(self)

    def mixes(self) -> Tensor:
        """[flows, group, group], stacked because an NPU sends each determinant or inverse to the host."""
        return torch.stack([flow.matrix() for flow in self.each_flow()])

    def log_gains(self, frames: Tensor) -> LogGains | None:
        """The shaping filters, if there are any, for [batch, frames, bands]."""
        return None if self.shaping is None else cast(LogGains, self.shaping(frames))

    def _conditions(self, mel: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        conditions = self.conditioner(mel.mT)
        if conditions.shape[1] < groups:
            raise InputError(
                f"A mel of {mel.shape[2]} frames is too short for {groups * self.architecture.group} samples."
            )
        conditions = conditions[:, :groups]
        return conditions.to(kernels.compute_dtype(mel)).contiguous(), self.conditioner.log_gain(conditions)

    def forward(self, audio: Tensor, mel: Tensor) -> Encoded:
        """Encode [batch, samples] given [batch, bands, frames]. Samples past the last whole group are dropped."""
        with self.autocast():
            return self._encode(kernels.as_input_of(self, audio), kernels.as_input_of(self, mel))

    def autocast(self) -> AbstractContextManager[object]:
        return kernels.autocast_for(self.conditioner)

    def _encode(self, audio: Tensor, mel: Tensor) -> Encoded:
        group = self.architecture.group
        groups = audio.shape[1] // group
        conditions, log_gain = self._conditions(mel, groups)
        signal = audio[:, : groups * group].reshape(-1, groups, group) * (-log_gain).exp()
        log_det = groups * kernels.log_abs_det(self.mixes()).sum() - group * log_gain.sum((1, 2))
        if (gains := self.log_gains(mel.mT)) is not None:
            signal = filtered(signal, -gains.output)
            log_det = log_det - groups * group * (gains.output + gains.noise).mean((1, 2))
        for flow in self.flows:
            signal, log_scale = self._run(flow, signal, conditions)
            log_det = log_det + log_scale
        return Encoded((signal if gains is None else filtered(signal, -gains.noise)).mT, log_det)

    def _run(self, part: Callable[..., Any], *inputs: Tensor) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(part, *inputs, use_reentrant=False, preserve_rng_state=False)
        return part(*inputs)

    def inverse(self, z: Tensor, mel: Tensor) -> Tensor:
        """The audio [batch, samples] that `forward` maps to `z`. It is differentiable, and holds the whole clip."""
        with self.autocast():
            mel, signal = kernels.as_input_of(self, mel), kernels.as_input_of(self, z).mT
            conditions, log_gain = self._conditions(mel, z.shape[2])
            if (gains := self.log_gains(mel.mT)) is not None:
                signal = filtered(signal, gains.noise)
            for flow, unmix in zip(self.each_flow()[::-1], torch.linalg.inv(self.mixes()).unbind()[::-1], strict=True):
                signal = self._run(flow, signal, conditions, unmix)
        return (signal * log_gain.exp() if gains is None else filtered(signal, gains.output)).flatten(1)
