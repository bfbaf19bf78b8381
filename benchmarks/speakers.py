"""Grouping by speaker, and copies at other rates: `python -m benchmarks.speakers CKPT FOLDER_OF_SPEAKERS`."""

import sys
from pathlib import Path

import torch
from scipy.signal import resample_poly
from torchmetrics.functional.clustering import adjusted_rand_score

from lightning_models import RawNet2
from lightning_models.audio.files import read_audio, resample


def main(checkpoint: str, folder: str) -> None:
    model, speakers = RawNet2.load_from_checkpoint(checkpoint), sorted(path.name for path in Path(folder).iterdir())
    for count in (len(speakers), None):
        groups = model.cluster(folder, count)
        truth = torch.tensor([speakers.index(name.split("/")[0]) for name in groups])
        score = adjusted_rand_score(torch.tensor([*groups.values()]), truth)
        print(f"num_speakers={count}: {len({*groups.values()})} groups, adjusted Rand index {score:.3f}")

    own = model.sample_rate
    clips = [read_audio(Path(folder, name), own) for name in groups]
    embeddings = model.embed(clips)
    for name, convert in (("soxr", resample), ("SciPy", lambda clip, old, new: resample_poly(clip, new, old))):
        for rate in (22_050, 44_100, 48_000):
            cosines = torch.cosine_similarity(embeddings, model.embed([convert(x, own, rate) for x in clips], rate))
            print(f"A copy at {rate:,} Hz by {name}: lowest cosine {cosines.min():.3f}, mean {cosines.mean():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
