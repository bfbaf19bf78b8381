import os
import struct

import av
import numpy as np
import pytest
import soundfile

from lightning_models import InputError
from lightning_models.audio import decoders, files
from tests.kits.sound import hum

SPEECH = hum(0, 40_000, 22_050).astype(np.float32)


def write_m4a(path, samples, rate):
    with av.open(str(path), "w", format="mp4") as file:
        stream = file.add_stream("aac", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])


def written(path, subtype=None, samples=SPEECH, rate=22_050):
    write_m4a(path, samples, rate) if path.suffix == ".m4a" else soundfile.write(path, samples, rate, subtype)
    return path


@pytest.mark.parametrize(
    ("name", "subtype", "tolerance"),
    [
        ("a.wav", "PCM_U8", 0.01),
        *[("a.WAV", kind, 0.0001) for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
        ("a.flac", None, 0.0001),
        ("a.ogg", None, 0.02),
        ("a.mp3", None, 0.02),
        ("a.m4a", None, 0.02),
    ],
)
def test_every_format_gives_the_sound(tmp_path, name, subtype, tolerance):
    samples = files.read_audio(written(tmp_path / name, subtype), 22_050)
    assert 0 <= len(samples) - len(SPEECH) < 1024  # AAC fills its last frame.
    assert np.abs(samples[: len(SPEECH)] - SPEECH).mean() < tolerance


def test_channels_are_mixed_and_rates_converted(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    path = written(tmp_path / "a.wav", samples=np.stack([tone(44_100), 0 * tone(44_100)], axis=1), rate=44_100)
    np.testing.assert_allclose(files.read_audio(path, 16_000)[200:-200], tone(16_000)[200:-200] / 2, atol=1e-4)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.m4a"])
def test_any_crop_is_a_slice_of_the_whole(tmp_path, name, capfd):
    path, random = written(tmp_path / name), np.random.default_rng(0)
    for rate in (22_050, 16_000, 24_000):
        whole = files.read_audio(path, rate)
        for start, length in random.integers([0, 1], [len(whole) + 50, 9000], (8, 2)).tolist():
            crop = files.read_crop(path, 22_050, rate, start, length)
            np.testing.assert_allclose(crop, files.fitted(whole[start:], length), atol=2e-5)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_crop_decodes_only_itself(tmp_path, name, monkeypatch):
    path, decoded = written(tmp_path / name), []
    monkeypatch.setattr(files, "check_samples", lambda block, _: decoded.append(len(block)))
    read = soundfile.SoundFile.read
    monkeypatch.setattr(decoders._Forward, "read", lambda *args: decoded.append(args[1]) or read(*args))
    files.read_crop(path, 22_050, 22_050, 30_000, 500)
    assert decoded == [500, 500]


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3", "a.aiff", "a.m4a"])
@pytest.mark.parametrize(("kept", "words"), [(0, "empty"), (0.7, "cut short")])
def test_an_empty_or_truncated_file_is_refused(tmp_path, name, kept, words):
    contents = written(tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(contents[: int(len(contents) * kept)])
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        files.examine(tmp_path / name)


@pytest.mark.parametrize(
    ("samples", "rate", "words"),
    [([0, np.nan], 8000, "NaN"), ([0, 30_000], 8000, "(?i:scale)"), ([], 8000, "samples"), ([0] * 50_000, 1, "hours")],
)
def test_unusable_samples_are_refused(tmp_path, samples, rate, words):
    with pytest.raises(InputError, match=rf"a\.wav.*{words}"):
        files.examine(written(tmp_path / "a.wav", "FLOAT", np.array(samples, float), rate))


@pytest.mark.parametrize("name", ["a.wav", "a.m4a"])
def test_text_is_not_audio(tmp_path, name):
    (tmp_path / name).write_text("#EXTM3U\nother.wav\n")
    with pytest.raises(InputError, match=name):
        files.examine(tmp_path / name)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    contents = bytearray(written(tmp_path / "a.wav").read_bytes())
    contents[4:8] = contents[40:44] = struct.pack("<I", 0xFFFFFFFF)
    (tmp_path / "b.wav").write_bytes(contents)
    assert files.examine(tmp_path / "b.wav") == files.examine(tmp_path / "a.wav")


def _assert_reads_as(path, expected, tolerance=0.0):
    whole, random = files.read_audio(path, 22_050), np.random.default_rng(0)
    assert files.examine(path).frames == len(whole) == len(expected)
    np.testing.assert_allclose(whole, expected, atol=tolerance, rtol=0)
    for start in random.integers(len(whole), size=5).tolist():
        np.testing.assert_array_equal(
            files.read_crop(path, 22_050, 22_050, start, 30_000), files.fitted(whole[start:], 30_000)
        )


@pytest.mark.parametrize("name", ["a.mp3", "a.wav"])
def test_a_variable_rate_mp3_without_its_header_frame_is_whole(tmp_path, name, capfd):
    loud_then_quiet = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 20_000), np.zeros(60_000), SPEECH])
    contents = written(tmp_path / "whole.mp3", samples=loud_then_quiet).read_bytes()
    (tmp_path / name).write_bytes(contents[contents.index(contents[:2], 100) :])
    assert b"Xing" not in (tmp_path / name).read_bytes()
    assert 0 <= len(files.read_audio(tmp_path / name, 22_050)) - len(loud_then_quiet) < 3000
    assert not capfd.readouterr().err


@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\1\0" + bytes(128)], ids=["bare", "tagged"])
def test_joined_mp3s_are_whole(tmp_path, tag, capfd):
    (tmp_path / "joined.mp3").write_bytes(3 * (tag + written(tmp_path / "a.mp3").read_bytes()))
    assert abs(len(files.read_audio(tmp_path / "joined.mp3", 22_050)) - 3 * len(SPEECH)) < 6000  # Encoders pad.
    assert not capfd.readouterr().err


@pytest.mark.parametrize("suffix", [".ogg", ".wav", ".flac", ".aiff"])
def test_joined_files_are_their_parts_in_turn(tmp_path, suffix):
    parts = [written(tmp_path / f"{n}{suffix}", samples=x) for n, x in enumerate([SPEECH, SPEECH[:9001] / 2])]
    parts.append(parts[0])
    (path := tmp_path / f"joined{suffix}").write_bytes(b"".join(part.read_bytes() for part in parts))
    _assert_reads_as(path, np.concatenate([files.read_audio(part, 22_050) for part in parts]))
    path.write_bytes(parts[0].read_bytes() + written(parts[1], rate=16_000).read_bytes())
    with pytest.raises(InputError, match=r"joined.*22,050 and 16,000"):
        files.examine(path)


@pytest.mark.parametrize("is_outer_stale", [False, True])
@pytest.mark.parametrize("size", [0, 2, 20_000, 79_000])
@pytest.mark.parametrize("samples", [SPEECH, np.pad(SPEECH[:20_000], (20_000, 0))], ids=["sound", "silence first"])
def test_a_wav_with_a_stale_size_is_whole(tmp_path, size, is_outer_stale, samples):
    contents = bytearray(written(tmp_path / "a.wav", samples=samples).read_bytes())
    contents[40:44] = struct.pack("<I", size)
    if is_outer_stale:
        contents[4:8] = struct.pack("<I", size and size + 36)
    (tmp_path / "b.wav").write_bytes(contents)
    _assert_reads_as(tmp_path / "b.wav", files.read_audio(tmp_path / "a.wav", 22_050))


@pytest.mark.parametrize(
    "tail",
    [b"LIST\x64\0\0\0INFO" + b"x" * 96, b"ID3\3" + b"x" * 200, b"TAG" + b"x" * 125, bytes(999), b"\n"],
    ids=range(5),
)
def test_what_follows_a_wavs_samples_is_no_sound(tmp_path, tail):
    (tmp_path / "b.wav").write_bytes(written(tmp_path / "a.wav").read_bytes() + tail)
    assert files.examine(tmp_path / "b.wav") == files.examine(tmp_path / "a.wav")


@pytest.mark.parametrize("subtype", ["GSM610", "IMA_ADPCM", "MS_ADPCM", "G721_32", "ULAW"])
def test_a_telephone_wav_is_cropped_like_any_other(tmp_path, subtype):
    path = written(tmp_path / "a.wav", subtype)
    _assert_reads_as(path, soundfile.read(path, soundfile.info(path).frames, dtype="float32")[0])


@pytest.mark.parametrize("own", [".wav", ".flac", ".ogg", ".mp3", ".m4a"])
@pytest.mark.parametrize("given", [".wav", ".mp3"])
def test_a_wrong_ending_and_a_name_in_latin_1_change_nothing(tmp_path, own, given):
    expected = files.read_audio(written(tmp_path / f"a{own}"), 22_050)
    _assert_reads_as((tmp_path / f"a{own}").rename(tmp_path / os.fsdecode(b"caf\xe9" + given.encode())), expected, 1e-6)


def test_loud_samples_are_turned_down_together_and_never_wrap(tmp_path):
    for samples, steps in (([0.5, 1, -1], [16384, 32767, -32768]), ([1, 2, -4, np.inf], [8192, 16384, -32768, 0])):
        files.write_wav(tmp_path / "a.wav", np.array(samples, np.float32), 8000)
        assert soundfile.read(tmp_path / "a.wav", dtype="int16")[0].tolist() == steps


def test_a_late_peak_turns_down_all_of_a_long_sound(tmp_path):
    samples = np.append(np.ones(3 * files.BLOCK, np.float32), -4)
    files.write_wav(tmp_path / "a.wav", samples, 8000)
    assert np.array_equal(soundfile.read(tmp_path / "a.wav")[0], samples / 4)
    assert np.array_equal(files.within_full_scale(samples), samples / 4)
