"""Running the flows backwards over a mel that comes in pieces.

Each layer keeps the few inputs that it will need again, and works as far ahead as they allow. So nothing is computed
twice, memory does not grow with the length, and the result does not depend on where the pieces were cut.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models import kernels
from lightning_models.core.modes import inference
from lightning_models.waveglow.network.flows import Flow, WaveGlowNetwork, mixed
from lightning_models.waveglow.network.shaping import GAIN_CONTEXT, REACH, filter_hops, filtered, with_context
from lightning_models.waveglow.network.wavenet import FoldedWaveNet, with_ones

Noise = Callable[[int], Tensor]
"""Gives z for the next so many groups, as [batch or 1, groups, group]."""


def seeded_noise(seed: int, sigma: float, group: int) -> Noise:
    """NumPy's draws, unlike torch's, are the same on every device and however they are split up."""
    random = np.random.default_rng(seed)
    return lambda groups: sigma * torch.from_numpy(random.standard_normal((1, groups, group), dtype=np.float32))


def given_noise(z: Tensor) -> Noise:
    queue = _Queue()
    queue.append(z)
    return queue.pop


class _Queue:
    """The part of a long [batch, time, channels] that has arrived and is still needed. Places count from its start."""

    def __init__(self) -> None:
        self.start = 0
        self.values = torch.empty(0, 0, 0)

    def __len__(self) -> int:
        return self.values.shape[1]

    def append(self, values: Tensor) -> None:
        self.values = torch.cat([self.values, values], dim=1) if len(self) else values

    def at(self, place: int, count: int) -> Tensor:
        return self.values.narrow(1, place - self.start, count)

    def pop(self, count: int) -> Tensor:
        taken, self.values = self.values[:, :count], self.values[:, count:].clone()  # A view would keep it all.
        self.start += count
        return taken


class _FlowStream:
    def __init__(self, flow: Flow, wavenet: FoldedWaveNet, unmix: Tensor) -> None:
        self.flow, self.wavenet, self.unmix = flow, wavenet, unmix
        self.signal, self.outputs = _Queue(), _Queue()
        self.inputs = [_Queue() for _ in wavenet.layers]  # Each starts with its layer's left padding.

    def push(self, signal: Tensor, conditions: _Queue, is_last: bool) -> Tensor:
        is_first = self.signal.start + len(self.signal) == 0
        if is_first and not signal.shape[1]:
            return signal
        self.signal.append(signal)
        self.outputs.append(self.wavenet.output_bias.repeat(*signal.shape[:2], 1))
        hidden = with_ones(self.flow.passed(signal))
        for layer, inputs in zip(self.wavenet.layers, self.inputs, strict=True):
            padding = (0, 0, layer.reach * is_first, layer.reach * is_last)
            inputs.append(F.pad(hidden, padding) if is_first or is_last else hidden)
            place, count = inputs.start, len(inputs) - 2 * layer.reach
            if count <= 0:
                hidden = hidden.new_zeros(len(hidden), 0, layer.output.shape[1])
                continue
            activations = layer.activations(inputs.values, conditions.at(place, count), padding=0)
            self.outputs.at(place, count).add_(kernels.linear(activations, layer.output))
            hidden = layer.advance(inputs.at(place + layer.reach, count), activations)
            inputs.pop(count)
        ready = hidden.shape[1]
        return mixed(self.flow.uncouple(self.signal.pop(ready), self.outputs.pop(ready)), self.unmix)


class _FilterStream:
    def __init__(self, groups_per_frame: int) -> None:
        self.steps, self.signal, self.gains = groups_per_frame, _Queue(), _Queue()

    def push(self, signal: Tensor, log_gains: Tensor, is_last: bool) -> Tensor:
        is_first = self.gains.start + len(self.gains) == 0
        self.gains.append(with_context(log_gains, start=is_first, end=False))
        if is_last:
            self.gains.values = with_context(self.gains.values, start=False)
        self.signal.append(F.pad(signal, (0, 0, REACH * self.steps * is_first, REACH * self.steps * is_last)))
        if (count := min(len(self.signal) // self.steps - 2 * REACH, len(self.gains) - sum(GAIN_CONTEXT))) <= 0:
            return signal[:, :0]
        hops = self.signal.values[:, : (count + 2 * REACH) * self.steps].reshape(len(signal), count + 2 * REACH, -1)
        result = filter_hops(hops, self.gains.values[:, : count + sum(GAIN_CONTEXT)])
        self.signal.pop(count * self.steps)
        self.gains.pop(count)
        return result.reshape(len(signal), -1, signal.shape[2])


class FoldedNetwork:
    """A network's weights as inference wants them. It is made for one job, so it cannot go stale."""

    @torch.no_grad()
    def __init__(self, network: WaveGlowNetwork) -> None:
        self.architecture, self.conditioner = network.architecture, network.conditioner
        self.log_gains = network.log_gains
        self.condition, self.autocast = network.conditioner.folded(), network.autocast
        mixes, flows = network.mixes(), network.each_flow()
        self.device, self.dtype = mixes.device, mixes.dtype
        unmixes = torch.linalg.inv(mixes.cpu().double()).to(mixes)
        self.flows = [(flow, flow.wavenet.folded(), unmix) for flow, unmix in zip(flows, unmixes, strict=True)][::-1]

    def at_once(self, mel: Tensor, noise: Tensor) -> Tensor:
        """[batch, samples] for [batch, bands, frames] and noise [batch, frames, hop], with the whole clip in memory."""
        conditions = self.condition(self.conditioner.padded(mel.mT, start=True, end=True))
        signal = torch.unflatten(noise, 2, (-1, self.architecture.group)).flatten(1, 2)
        if (gains := self.log_gains(mel.mT)) is not None:
            signal = filtered(signal, gains.noise)
        for flow, wavenet, unmix in self.flows:
            signal = mixed(flow.uncouple(signal, wavenet(flow.passed(signal), conditions)), unmix)
        signal = signal * self.conditioner.log_gain(conditions).exp()
        return (signal if gains is None else filtered(signal, gains.output)).flatten(1)


class Synthesis:
    """One pass over one batch of mels."""

    def __init__(self, network: FoldedNetwork, noise: Noise) -> None:
        self.network, self.noise = network, noise
        self.flows = [_FlowStream(*parts) for parts in network.flows]
        self.frames, self.conditions = _Queue(), _Queue()
        self.noise_filter, self.output_filter = (_FilterStream(network.architecture.groups_per_frame) for _ in range(2))

    @torch.no_grad()
    def push(self, mel: Tensor, is_last: bool) -> Tensor:
        """Take [batch, bands, frames], and give all the [batch, samples] that later frames cannot change."""
        with self.network.autocast():
            return self._push(mel.to(self.network.device, self.network.dtype).mT, is_last).float()

    def _push(self, frames: Tensor, is_last: bool) -> Tensor:
        conditioner = self.network.conditioner
        is_first = self.frames.start + len(self.frames) == 0
        self.frames.append(conditioner.padded(frames, start=is_first, end=False))
        if is_last:
            self.frames.values = conditioner.padded(self.frames.values, start=False, end=True)
        signal = frames.new_zeros(len(frames), 0, self.network.architecture.group)
        if (count := len(self.frames) - sum(conditioner.context)) > 0:
            conditions = self.network.condition(self.frames.values)
            self.frames.pop(count)
            self.conditions.append(conditions)
            signal = self.noise(conditions.shape[1]).to(frames).expand(len(frames), -1, -1)
        if (gains := self.network.log_gains(frames)) is not None:
            signal = self.noise_filter.push(signal, gains.noise, is_last)
        for flow in self.flows:
            signal = flow.push(signal, self.conditions, is_last)
        if signal.shape[1]:
            signal = signal * conditioner.log_gain(self.conditions.pop(signal.shape[1])).exp()
        return (signal if gains is None else self.output_filter.push(signal, gains.output, is_last)).flatten(1)


class PlainSynthesis:
    """For a network with hooks or parts of its own. Its reach is not known, so it takes the whole mel at once."""

    def __init__(self, network: WaveGlowNetwork, noise: Noise) -> None:
        self.network, self.noise, self.mels = network, noise, list[Tensor]()

    def push(self, mel: Tensor, is_last: bool) -> Tensor:
        self.mels.append(mel := mel.to(next(self.network.parameters()).device))
        if not is_last:
            return mel.new_zeros(len(mel), 0)
        with inference(self.network):
            return whole_audio(self.network, torch.cat(self.mels, dim=2), self.noise).float()


def whole_audio(network: WaveGlowNetwork, mel: Tensor, noise: Noise) -> Tensor:
    """[batch, samples] of [batch, bands, frames], through the network's own calls."""
    z = noise(mel.shape[2] * network.architecture.groups_per_frame).to(mel.device).expand(len(mel), -1, -1)
    return network.inverse(z.mT, mel)
