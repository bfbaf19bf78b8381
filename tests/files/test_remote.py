"""Run folders behind URLs: on a store that cannot rename or append, and on an S3 server on loopback."""

import csv
import functools
import io
import os
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from filelock import Timeout
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from pytorch_lightning import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_models import InputError, LightningModelsError, PostNet
from lightning_models.callbacks import trainer_arguments
from lightning_models.checkpoints.saving import to_checkpoint
from lightning_models.core import catalog
from lightning_models.core.settings import without_credentials
from lightning_models.files import lease, remote
from tests.commands import assert_same_weights, load, run
from tests.faults import FAULT_FLAGS, fault, never_again
from tests.kits import kit_for

KIT = kit_for("postnet")


def _read(url):
    return remote.locate(url).read_bytes()


def _checkpoint(url, name="last"):
    return torch.load(io.BytesIO(_read(f"{url}/checkpoints/{name}.ckpt")), weights_only=True)


def _losses(folder):
    rows = csv.DictReader(_read(f"{folder}/metrics.csv").decode().splitlines())
    return [(row["step"], row["train/loss"]) for row in rows if row["train/loss"]]


@pytest.fixture
def url(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    def no_appending(store, path, mode="rb", *rest, open_file=MemoryFileSystem._open, **options):
        return refuse() if "a" in mode or "+" in mode else open_file(store, path, mode, *rest, **options)

    for name in ("mv", "cp_file"):
        monkeypatch.setattr(MemoryFileSystem, name, refuse)
    monkeypatch.setattr(MemoryFileSystem, "_open", no_appending)
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    return f"memory://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    KIT.write_data(folder := tmp_path_factory.mktemp("remote") / "data")
    return folder


def _fit(data, folder, steps, ckpt_path="last", **options):
    torch.manual_seed(0)
    model, datamodule = KIT.build(data, schedule={"name": "fixed"})
    limits = {"max_steps": steps, "limit_val_batches": 1, "val_check_interval": 2, "log_every_n_steps": 1}
    trainer = Trainer(**trainer_arguments(model, folder, accelerator="cpu", **limits, **options))
    trainer.fit(model, datamodule, ckpt_path=ckpt_path)


def test_a_run_on_a_store_resumes_and_ends_like_a_local_one(url, data, tmp_path):
    copies = {"every_n_steps": 1, "keep_last": 2}
    for folder, steps in ((url, 2), (url, 6), ("local", 6)):
        _fit(data, folder, steps, checkpoint=copies)
    assert os.listdir() == ["local"] and _losses(url) == _losses("local")  # noqa: PTH208
    for name in ("last", "best"):
        assert_same_weights(_checkpoint(url, name), load("local", name))
    for part in ("checkpoints", "samples"):
        assert remote.names_in(remote.locate(url) / part) == remote.names_in(tmp_path / "local" / part)
    fsspec.filesystem("memory").get(f"{url}/tensorboard", "events", recursive=True)
    assert [event.step for event in EventAccumulator("events").Reload().Scalars("train/loss")] == list(range(6))
    with pytest.raises(InputError, match="ckpt_path"):
        _fit(data, url, 8, ckpt_path=None)


@pytest.mark.slow
def test_a_failed_upload_is_tried_again_and_never_costs_the_checkpoint_before(url, data, monkeypatch):
    _fit(data, url, 2)
    failures, write = [2], MemoryFile.write

    def fail_halfway(file, contents):
        if str(file.path).endswith("last.ckpt") and failures[0]:
            failures[0] -= 1
            write(file, contents[:100])
            raise ConnectionResetError("the line is down")
        return write(file, contents)

    monkeypatch.setattr(MemoryFile, "write", fail_halfway, raising=False)
    _fit(data, url, 4)
    assert _checkpoint(url)["global_step"] == 4 and failures == [0]
    failures[0] = 99
    with pytest.raises(OSError, match="the line is down"):
        _fit(data, url, 6)
    assert _checkpoint(url)["global_step"] == 4
    failures[0] = 0
    _fit(data, url, 6)
    assert [step for step, _ in _losses(url)] == list("012345")


def test_a_store_that_is_down_is_not_taken_for_an_empty_one(url, data, monkeypatch):
    _fit(data, url, 2)
    listing = MemoryFileSystem.ls

    def fail(store, path, *rest, **options):
        if "checkpoints" in path:
            raise TimeoutError("no answer")
        return listing(store, path, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "ls", fail)
        with pytest.raises(OSError, match="no answer"):
            _fit(data, url, 1)
    assert _checkpoint(url)["global_step"] == 2


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(url, data):
    (other := lease.Lease(remote.locate(url))).acquire()
    with pytest.raises(InputError, match=url):
        _fit(data, url, 1)
    other.release()
    assert remote.names_in(remote.locate(url)) == []
    (remote.locate(url) / ".lock-dead").write_text("")
    _fit(data, url, 1)
    assert not [name for name in remote.names_in(remote.locate(url)) if name.startswith(".lock")]


def test_a_lease_is_renewed_during_an_upload(url):
    (own := lease.Lease(folder := remote.locate(url))).acquire()
    with folder.fs.transaction, pytest.raises(Timeout):
        (rival := lease.Lease(folder)).acquire()
    rival.release()
    assert own.is_held()
    own.release()


def test_a_run_that_has_lost_its_lease_writes_no_checkpoint(url, data, monkeypatch):
    class TakeOver(Callback):
        def on_train_batch_start(self, trainer, *_):
            for path in remote.locate(url).glob(".lock-*") if trainer.global_step == 3 else ():
                path.unlink()

    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    with pytest.raises(LightningModelsError, match=url):
        _fit(data, url, 6, callbacks=TakeOver())
    assert _checkpoint(url)["global_step"] == 2


@pytest.fixture
def host(tmp_path):
    """Of a web server for the working directory."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_checkpoint_loads_from_a_web_server(host):
    (model := PostNet(channels=8, bank_size=2)).save_checkpoint("model.ckpt")
    loaded = PostNet(init_from=f"http://{host}/model.ckpt?signature=secret")
    with pytest.raises(InputError, match=r"other\.ckpt"):
        PostNet.load_from_checkpoint(f"http://{host}/other.ckpt")
    assert loaded.network.input.weight.equal(model.network.input.weight)
    loaded.on_save_checkpoint(saved := {"state_dict": {}})
    assert "secret" not in repr(saved)


@pytest.mark.slow
def test_a_urls_secrets_are_neither_stored_nor_shown(host, data):
    KIT.build(data)[0].save_checkpoint("model.ckpt")
    url = f"http://user:SECRET-1@{host}/model.ckpt?signature=SECRET-2"
    flags = "--trainer.default_root_dir=run", "--trainer.limit_val_batches=1"
    results = [
        run("fit", *KIT.flags(data), *flags, "--model.init_from", url, "--trainer.max_steps=1").succeeded(),
        run("fit", *KIT.flags(data), *flags, "--model.init_from", url, "--trainer.max_steps=2").succeeded(),
        run("fit", "--config", "run/config.yaml", "--trainer.max_steps=3").succeeded(),
        run("validate", *KIT.flags(data), *flags, "--ckpt_path", url).succeeded(),
        run("info", url).succeeded(),
        run("compare", url, "run").succeeded(),
        run("info", url.replace("model", "other")).refused("other.ckpt"),
    ]
    assert not [one for one in results if "SECRET" in one.out + one.err]
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://a:b@host/x.ckpt?token=c and go", "see https://host/x.ckpt and go"),
        ("https://token@host/x", "https://host/x"),
        ("ftp://a:p@ss@host/x", "ftp://host/x"),
        ("zip://a.ckpt::https://a:b@host/x.zip?c=d", "zip://a.ckpt::https://host/x.zip"),
        ("abfs://container@account.example/x", "abfs://container@account.example/x"),
        ("is it a@b? no", "is it a@b? no"),
    ],
)
def test_only_credentials_are_cut_from_text(text, expected):
    assert without_credentials(text) == expected


def test_a_checkpoint_makes_us_open_no_other_place(url):
    checkpoint = to_checkpoint(PostNet(channels=8, bank_size=2))
    checkpoint["hyper_parameters"]["init_from"] = f"{url}/missing.ckpt"
    torch.save(checkpoint, "edited.ckpt")
    assert PostNet.load_from_checkpoint("edited.ckpt").hparams.init_from is None


@pytest.mark.slow
def test_urls_that_cannot_serve_are_refused_by_name(data):
    fit = ["fit", *KIT.flags(data)]
    run(*fit, "--trainer.default_root_dir=nowhere://bucket/run").refused("nowhere://bucket/run")
    with pytest.raises(InputError, match="s3:/bucket/run"):
        trainer_arguments(KIT.build(data)[0], Path("s3://bucket/run"))
    run(*fit, "--data.data_dir=memory://bucket/data").refused("memory://bucket/data")


@pytest.fixture(scope="module")
def s3():
    import boto3
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="runs")
        yield "s3://runs"
    server.stop()


@pytest.mark.heavy
@pytest.mark.parametrize("name", catalog.model_names())
def test_a_job_that_loses_its_disk_goes_on_from_s3(s3, name, tmp_path):
    (kit := kit_for(name)).write_data(tmp_path / "data")
    folder, ranks = f"{s3}/{name}", 2 if name == "postnet" else 1
    fit = ["fit", *kit.flags(tmp_path / "data"), "--trainer.max_steps=6", "--trainer.limit_val_batches=1"]
    fit += [*FAULT_FLAGS, "--trainer.log_every_n_steps=1", "--trainer.default_root_dir"]
    run(*fit, "local", ranks=ranks).succeeded()
    assert set(run(*fit, folder, ranks=ranks, **fault("SIGTERM", 3)).codes) == {143}
    run(*fit, folder, ranks=ranks, **never_again(3)).succeeded()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "local"] and _losses(folder) == _losses("local")
    for which in ("last", "best"):
        assert_same_weights(_checkpoint(folder, which), load("local", which))

    best = f"{folder}/checkpoints/best.ckpt"
    run("export", "--ckpt_path", best, "--format=safetensors", "--output", f"{folder}-shared").succeeded()
    kind = catalog.model_class(name)
    assert kit.infer(kind.from_pretrained(f"{folder}-shared"), [1]) == kit.infer(kind.load_from_checkpoint(best), [1])


@pytest.mark.heavy
def test_every_command_takes_s3(s3, data):
    folder, best = f"{s3}/all", f"{s3}/all/checkpoints/best.ckpt"
    fit = ["fit", *KIT.flags(data), "--trainer.limit_val_batches=1", "--trainer.max_steps=1"]
    (other := lease.Lease(remote.locate(folder))).acquire()
    run(*fit, "--trainer.default_root_dir", folder).refused(folder)
    other.release()
    run(*fit, "--trainer.default_root_dir=s3://misspelt/run").refused("s3://misspelt/run")
    run(*fit, "--trainer.default_root_dir", folder).succeeded()
    run("fit", "--config", f"{folder}/config.yaml", "--trainer.max_steps=2").succeeded()
    run("test", "--ckpt_path", best, "--trainer.default_root_dir", folder).succeeded()
    for _ in range(2):
        run(*fit, "--model.init_from", best, "--trainer.default_root_dir", f"{folder}-tuned").succeeded()
    assert "test/loss" in run("compare", folder, f"{folder}-tuned").succeeded().out
    assert best in run("info", f"{folder}-tuned").succeeded().out
    export = "export", "--ckpt_path", best, "--format=onnx", "--output", f"{folder}.onnx"
    run(*export).succeeded()
    run(*export).refused("exists")
    assert _checkpoint(folder)["global_step"] == 2 and _read(f"{folder}.onnx")
