"""What the kits of the models that listen share."""

import numpy as np
import soundfile

from tests.kits import Kit


class Close:
    """An array that equals those within rounding of it."""

    def __init__(self, values, tolerance):
        self.values, self.tolerance = np.asarray(values), tolerance

    def __eq__(self, other):
        return self.values.shape == other.values.shape and np.abs(self.values - other.values).max() <= self.tolerance

    def __repr__(self):
        return f"Close({self.values!r})"


def save(path, samples, rate, messy=0):
    """As 16-bit WAV or, by the number `messy`, the same samples in one of the other forms that people have."""
    steps = np.rint(np.asarray(samples) * 32767).astype(np.int16)
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix, subtype, values = [
        (".wav", "PCM_16", steps),
        (".WAV", "PCM_24", steps),
        (".flac", "PCM_16", np.stack([steps, steps], axis=1)),
        (".wav", "FLOAT", steps / 32768),
    ][messy % 4]
    soundfile.write(path.with_name(path.name + suffix), values, rate, subtype)
    if messy == 1:
        path.with_name(f"._{path.name}.wav").write_bytes(b"\0\5\26\7")
        path.with_name(f"{path.name}.txt").write_text("A transcript.")


def hum(number, samples, rate=16_000, flavour=0):
    """A few harmonics over a little noise."""
    random = np.random.default_rng([number, flavour])
    phases = np.arange(samples) * 2 * np.pi * random.uniform(110, 130) * (1 + flavour / 2) / rate
    tone = sum(np.sin(order * phases) / order**2 for order in range(1, 6))
    return random.uniform(0.1, 0.3) * tone + random.normal(0, 0.003, samples)


def _as_saved(audio):
    return audio[:512] / max(1, audio.abs().max())


class VocoderKit(Kit):
    reshaping = "features.sample_rate", 24_000
    many_items, inputs_a_batch = 2000, 1

    def write_data(self, folder, *, flavour=0, items=None, messy=False):
        sizes = {"": items} if items else {"train": 24, "val": 3, "test": 3}
        for offset, (split, size) in enumerate(sizes.items()):
            for number in range(size):
                samples = hum(3 * number + offset, 700 + 97 * (number % 8), flavour=flavour)
                save(folder / split / f"clip {number:04d}", samples, 16_000, number * messy)

    def break_data(self, folder):
        path = folder / "train" / "clip 0007.wav"
        path.write_bytes(path.read_bytes()[:900])
        return [path, "cut short"]

    def remove_training_split(self, folder):
        for path in (folder / "train").iterdir():
            path.unlink()

    def _input(self, number):
        return np.rint(hum(1000 + number, 600 + 100 * number) * 32767) / 32768

    def write_inputs(self, path, numbers):
        for place, number in enumerate(numbers):
            save(path / f"{place:02d}", self._input(number) * 32768 / 32767, 16_000)

    def read_outputs(self, path):
        return [Close(soundfile.read(file)[0][:512], 2e-3) for file in sorted(path.iterdir())]

    def infer(self, model, numbers):
        mels = [model.mel(self._input(number)).numpy() for number in numbers]
        lengths = [mel.shape[1] for mel in mels]
        batch = np.stack([np.pad(mel, [(0, 0), (0, max(lengths) - mel.shape[1])], constant_values=9) for mel in mels])
        return [Close(_as_saved(row), 2e-3) for row in model.vocode(batch, lengths)]

    def raw_outputs(self, model):
        mel = model.mel(self._input(1))
        return model.eval()(mel.T[None]) if self.name == "postnet" else model.vocode(mel, denoise=0.01)

    def own_items(self, numbers):
        return [hum(number, 700 + 97 * (number % 8)) for number in numbers]

    def own_inputs(self, numbers):
        return list(map(self._input, numbers))

    def as_outputs(self, predictions):
        return [Close(_as_saved(audio), 2e-3) for audio in predictions]
