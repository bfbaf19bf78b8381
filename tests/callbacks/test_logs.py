"""A log never stops a run, and is never destroyed."""

import random
from pathlib import Path

import pytest

from lightning_models.callbacks.logs.loggers import RunCSVLogger

CLEAN = b"step,epoch,loss\n0,0,1.5\n1,0,2.5e-05\n2,1,0.25\n"
CONTINUED = "step,epoch,loss\n0,0,1.5\n1,0,2.5e-05\n2,1,7\n"


def _continue(contents):
    Path("metrics.csv").write_bytes(contents)
    logger = RunCSVLogger(Path.cwd())
    logger.rewind(2)
    logger.log_metrics({"epoch": 1, "loss": 7.0}, 2)
    logger.save()
    return Path("metrics.csv").read_text(errors="replace")


@pytest.mark.parametrize(
    ("contents", "is_kept"),
    [
        (CLEAN, False),
        (CLEAN + b"3,", False),
        (CLEAN[:-10], False),
        (b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"), False),
        (CLEAN.replace(b"\n1,", b"\n1.0,"), True),
        (CLEAN + b'"1,500",1,0.5\n', True),
        (CLEAN.replace(b",", b";").replace(b".", b","), True),
        (CLEAN.replace(b",", b"\t"), True),
        (b"My run,,\n" + CLEAN + b"mean,,1.2\n", True),
        (CLEAN.replace(b"1.5", b"1.5,good"), True),
        (CLEAN + b'\xff"\0\n', True),
    ],
)
def test_a_table_goes_on_or_is_kept_beside_a_new_one(contents, is_kept):
    assert _continue(contents) == ("step,epoch,loss\n2,1,7\n" if is_kept else CONTINUED)
    assert [path.read_bytes() for path in Path().glob("metrics.*.csv")] == [contents] * is_kept


def test_any_damage_leaves_the_new_row_and_the_old_bytes():
    for seed in range(300):
        draw, contents = random.Random(seed), bytearray(CLEAN)
        place = draw.randrange(len(contents))
        contents[place : place + draw.randint(0, 2)] = draw.choice(
            [b"\xff", b"\0", b'"', b"x" * 200_000, b";", b"\xc2\xb2"]
        )
        assert _continue(bytes(contents)).splitlines()[-1].replace(",", "") == "217", seed
        for copy in Path().glob("metrics.*.csv"):
            assert copy.read_bytes() == contents
            copy.unlink()


def test_rows_wait_while_the_file_cannot_be_written(messages):
    Path("metrics.csv").mkdir()
    logger = RunCSVLogger(Path.cwd())
    logger.rewind(0)
    for step in range(3):
        if step == 2:
            Path("metrics.csv").rmdir()
        logger.log_metrics({"loss": 1.0}, step)
        logger.save()
    assert Path("metrics.csv").read_text() == "step,epoch,loss\n0,,1\n1,,1\n2,,1\n"
    assert len(messages) == 1 and "metrics.csv" in messages[0]
