"""What the test sets of the ten-minute recipes give with no trained network. A vocoder's `test` prints its own."""

import argparse
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse

from lightning_models.audio.files import read_audio
from lightning_models.biggan import score_images
from lightning_models.datamodules import BigGANDataModule
from lightning_models.datamodules.readers.speakers.layout import TrialFiles
from lightning_models.files.text import read_lines
from lightning_models.metrics import BLEU, EER
from lightning_models.rawnet2.scoring.cosine import cosine_scores
from lightning_models.waveglow import WaveGlowFeatures


def translation_memory(folder: Path) -> float:
    """BLEU of the training target whose source is nearest, by the TF-IDF cosine of words and pairs of words."""
    known, targets, asked, references = (
        list(read_lines(folder / f"{split}.{language}")) for split in ("train", "test") for language in ("en", "de")
    )
    terms, places = dict[object, int](), []
    for row, words in enumerate(line.lower().rstrip(". ").split() for line in known + asked):
        places += [(row, terms.setdefault(term, len(terms))) for term in {*words, *pairwise(words)}]
    found = sparse.csr_array((np.ones(len(places)), np.array(places).T))
    weights = sparse.csr_array(found * np.log(found.shape[0] / found.sum(0)))
    stored = weights[: len(known)]
    cosines = (weights[len(known) :] @ stored.T).toarray() / np.sqrt((stored * stored).sum(1)).clip(1e-9)
    return float(BLEU()([targets[row] for row in cosines.argmax(1)], references))


def spectrum_statistics(folder: Path) -> float:
    """EER of the cosine between each recording's means and deviations of 30 cepstral coefficients."""
    found, features = TrialFiles.read(folder / "trials.txt", None, labelled=True), WaveGlowFeatures(sample_rate=16_000)
    waves = torch.cos(torch.pi / features.n_mels * torch.arange(1, 31)[:, None] * (torch.arange(features.n_mels) + 0.5))
    cepstra = (waves @ features.mel(torch.from_numpy(read_audio(found.root / x, 16_000))) for x in found.files)
    rows = np.array([torch.cat(torch.std_mean(cepstrum, 1)).numpy() for cepstrum in cepstra])
    return float(EER()(cosine_scores((rows - rows.mean(0)) / rows.std(0), found.trials.pairs), found.trials.is_target))


def gaussian_images(folder: Path, extractor: str, samples: int, **settings: Any) -> float:
    """The Fréchet distance to the validation images of draws from each class's normal distribution.

    It also prints the floor: the distance of as many training images.
    """
    (data := BigGANDataModule(folder, batch_size=2, **settings)).setup("fit")
    (real, labels), held, random = data.training_images(), data.reference("val"), np.random.default_rng(0)
    pixels, chosen = real.read(np.arange(len(real))), random.permutation(len(real))[:samples]
    drawn = np.empty(pixels.shape)
    for label in np.unique(labels):
        own = pixels[labels == label]
        mixtures = random.standard_normal((len(own), len(own))) / np.sqrt(len(own) - 1)
        drawn[labels == label] = own.mean(0) + np.tensordot(mixtures, own - own.mean(0), 1)
    floor, distance = (
        score_images(images[chosen], held.read(np.arange(len(held))), extractor=extractor)[f"fid_{extractor}"]
        for images in (pixels, drawn.round().clip(0, 255).astype(np.uint8))
    )
    print(f"The floor is {floor:.2f}.")
    return distance


if __name__ == "__main__":
    baselines = {
        "transformer/multi30k": translation_memory,
        "rawnet2/small": spectrum_statistics,
        "biggan/photos_small": partial(gaussian_images, extractor="dinov2", samples=2000),
        "biggan/cifar10_small": partial(gaussian_images, extractor="resnet18", samples=4000, val_fraction=0),
    }
    parser = argparse.ArgumentParser("python -m benchmarks.baselines", description=__doc__)
    parser.add_argument("recipe", choices=baselines)
    parser.add_argument("data_dir", type=Path)
    options = parser.parse_args()
    print(f"{baselines[options.recipe](options.data_dir):.2f}")
