import hashlib
import http.server
import io
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_models import InputError
from lightning_models.datamodules import TransformerDataModule
from lightning_models.datamodules.transformer import builtin
from lightning_models.files.atomic import atomic_write, write_text
from lightning_models.files.cache import cached_folder
from lightning_models.files.download import download
from lightning_models.files.text import MAX_LINE_LENGTH, decode_lines

BODY = b"a\tb\nc\td\n"
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_line_feeds_and_returns_ends_lines_and_nothing_else_does(seed):
    draw = random.Random(seed)
    inner = "aü字 \t\x0b\x0c\x1c\x85\u2028\u2029"
    lines = ["".join(draw.choices(inner, k=draw.randint(1, 6))) for _ in range(draw.randint(1, 6))] + ["z"]
    text = "".join(line + draw.choice(["\n", "\r\n", "\r", "\r\r\n"]) for line in lines)
    saved = draw.choice([text, text.rstrip()]).encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert list(decode_lines(io.BytesIO(saved), "file")) == lines


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("a\nfünf\n".encode("cp1252"), "line 2.*UTF-8"),
        ("a\nb\n".encode("utf-16-le"), "line 1.*UTF-8"),
        (b"a\r" + b"x" * 9 * MAX_LINE_LENGTH, "line 2.*100,000"),
        (b"a\n" + b"x" * (MAX_LINE_LENGTH + 1), "line 2.*100,000"),
        ("字".encode() * 3 * MAX_LINE_LENGTH, "line 1.*100,000"),
    ],
    ids=range(5),
)
def test_other_text_is_refused_with_its_line(saved, words):
    with pytest.raises(InputError, match=f"file, {words}"):
        list(decode_lines(io.BytesIO(saved), "file"))


@pytest.mark.parametrize("count", [2, 150_000])
@pytest.mark.parametrize("end", [b"", b"\r", b"\n", b"\r\n", b"\n\n"])
def test_carriage_returns_end_lines_in_a_file_of_any_size(count, end):
    lines = [f"l{number}" for number in range(count)]
    found = list(decode_lines(io.BytesIO("\r".join(lines).encode() + end), "file"))
    assert found == lines + [""] * (end == b"\n\n")


@pytest.mark.parametrize("damage", ["cut", "zeroed", "one byte", "removed", "manifest"])
def test_a_damaged_cache_entry_is_built_again(tmp_path, damage):
    size = 100
    sound, builds, file = b"\7" * size, [], tmp_path / "entry" / "rows"

    def ask():
        cached_folder(file.parent, lambda folder: builds.append((folder / "rows").write_bytes(sound)))
        return file.read_bytes() == sound, len(builds)

    assert ask() == ask() == (True, 1)
    written = file.stat().st_mtime_ns
    if damage in ("removed", "manifest"):
        file.unlink() if damage == "removed" else next(file.parent.glob(".*")).write_bytes(bytes(9))
    else:
        middle = size // 2 + 9
        file.write_bytes(
            {"cut": sound[:-1], "one byte": sound[:middle] + b"?" + sound[middle + 1 :]}.get(damage, bytes(size))
        )
        os.utime(file, ns=(written, written + 1))
    assert ask() == (True, 2)


def test_a_cache_entry_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced, entry = {}, tmp_path / "entry"
    monkeypatch.setattr(os, "fsync", lambda number: synced.update({os.fstat(number).st_ino: entry.exists()}))
    cached_folder(entry, lambda folder: (folder / "rows").write_text("x"))
    assert [synced[file.stat().st_ino] for file in entry.iterdir()] == [False, False]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "file") as stream:
        stream.write(b"new" * (1 // 0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_text)
        write_text(tmp_path / "pipe", "text")
    assert received.result() == "text"


def test_a_cache_is_built_once_and_never_half(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached_folder(tmp_path / "entry", lambda folder: (folder / "half").write_text("x") // 0)
    builds, together = [], threading.Barrier(4)

    def ask(_):
        together.wait()
        return cached_folder(tmp_path / "entry", lambda folder: builds.append((folder / "whole").write_text("x")))

    with ThreadPoolExecutor(4) as pool:
        assert [(folder / "whole").read_text() for folder in pool.map(ask, range(4))] == ["x"] * 4
    assert len(builds) == 1


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write({"/cut": BODY[:3], "/altered": BODY.upper()}.get(self.path, BODY))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as instance:
        threading.Thread(target=instance.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{instance.server_port}"
        instance.shutdown()


@pytest.mark.parametrize(("path", "words"), [("cut", "checksum"), ("altered", "checksum"), ("missing", "404")])
def test_a_bad_download_leaves_nothing(server, tmp_path, path, words):
    with pytest.raises(InputError, match=words):
        download(f"{server}/{path}", tmp_path / "file", SHA256)
    assert not list(tmp_path.iterdir())


def test_a_download_happens_once_and_spares_the_users_file(server, tmp_path):
    download(f"{server}/good", tmp_path / "file", SHA256)
    download(f"{server}/missing", tmp_path / "file", SHA256)
    assert (tmp_path / "file").read_bytes() == BODY
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match=f"{tmp_path}/file"):
        download(f"{server}/good", tmp_path / "file", SHA256)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_data_set_downloads_only_on_request(server, tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "_MULTI30K_URL", server)
    monkeypatch.setattr(builtin, "_MULTI30K_FILES", {"train.tsv": ("good", SHA256)})
    with pytest.raises(InputError, match=r"--data\.download true"):
        TransformerDataModule(dataset="multi30k").setup("fit")
    TransformerDataModule(tmp_path / "data", dataset="multi30k", download=True).setup("fit")
    assert (tmp_path / "data" / "train.tsv").read_bytes() == BODY
