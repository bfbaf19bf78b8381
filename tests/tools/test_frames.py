"""The real pandas and Hugging Face data sets, in memory and as the files that they write."""

import io
from pathlib import Path

import pytest

from lightning_models.datamodules import RawNet2DataModule, TransformerDataModule
from tests.audio.test_tables import SPEAKERS, first_batch
from tests.biggan.test_archives import assert_same
from tests.biggan.test_data import LABELS, contents, prepared
from tests.biggan.test_tables import IMAGES, NAMED, NAMES
from tests.rawnet2.test_data import write_speakers
from tests.transformer.test_data import PAIRS, trained_pairs

pytestmark = pytest.mark.heavy


def test_pairs():
    import datasets
    import pandas

    frame = pandas.DataFrame([*PAIRS, (None, None)], columns=["en", "de"])
    records = [{"translation": {"de": de, "en": en}} for en, de in PAIRS]
    dataset = datasets.Dataset.from_list(records, datasets.Features(translation=datasets.Translation(["de", "en"])))
    frame.to_csv("frame.csv")
    frame.to_parquet("frame.parquet.gz", compression="gzip")
    dataset.to_parquet("set.parquet")
    dataset.to_json("set.json")
    frames = (
        frame,
        frame.convert_dtypes(),
        pandas.DataFrame(PAIRS),
        pandas.read_json(io.StringIO(Path("set.json").read_text()), lines=True),
    )
    forms = [
        *(
            TransformerDataModule(train_pairs=rows)
            for rows in (*frames, dataset, dataset.shuffle(0), dataset.data.table)
        ),
        *map(TransformerDataModule, ("frame.csv", "frame.parquet.gz", "set.parquet", "set.json")),
    ]
    expected = trained_pairs(TransformerDataModule(train_pairs=PAIRS))
    assert all(trained_pairs(form) == expected for form in forms)


def test_images_keep_their_classes_names():
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    dataset = datasets.Dataset.from_dict({"image": IMAGES, "label": LABELS}, features)
    dataset.to_parquet("train.parquet")
    assert_same(contents(prepared(None, train_rows=dataset)), NAMED)
    assert_same(contents(prepared("train.parquet")), NAMED)


def test_recordings_need_no_decoder_of_theirs(tmp_path):
    import datasets
    import pandas

    frames = {}
    for split, speakers in SPEAKERS.items():
        names = write_speakers(folder := tmp_path / "data" / split, speakers)
        frames[f"{split}_rows"] = pandas.DataFrame({"audio": str(folder / x), "speaker": x[:3]} for x in names)
    sets = {
        x: datasets.Dataset.from_dict(frame.to_dict("list")).cast_column("audio", datasets.Audio())
        for x, frame in frames.items()
    }
    assert (
        first_batch(RawNet2DataModule, **frames)
        == first_batch(RawNet2DataModule, **sets)
        == first_batch(RawNet2DataModule, "data")
    )
