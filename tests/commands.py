"""Running the command line in processes of its own. They fork from a server that has imported torch already."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from pytorch_lightning.utilities import rank_zero_only

from lightning_models.cli import CLI, main
from tests.npu import rig

ROOT = Path(__file__).parents[1]
_TIMEOUT_SECONDS = 300
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


@dataclass
class Result:
    codes: list[int]
    out: str
    err: str

    def succeeded(self):
        assert not any(self.codes), self.out + self.err
        return self

    def refused(self, *words):
        """The command failed with one plain message, which has all of `words`."""
        assert all(self.codes), self.err
        assert "Traceback" not in self.err, self.err
        message = self.err[self.err.index("Error: ") :]
        assert all(str(word) in message for word in words), message
        return self


def _rank(function, args, environment, folder, stdin, rank):
    os.setpgrp()
    os.chdir(environment.pop("PWD"))
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The tests may run in the background, or under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND), number)
    sys.stdin = Path(stdin).open()  # noqa: SIM115
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    rank_zero_only.rank = rank  # Lightning reads this from the environment on import, which the server has done.
    function(*args)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*args, ranks=1, device="cpu", env=None, **options):
    """Run `lightning-models ARGS`. `device` may be `simulated`, and `{rank}` in an argument is filled in."""
    args = [str(arg) for arg in args]
    if device == "simulated":
        device, env = "npu", rig.simulated() | (env or {})
    if args[0] in ("fit", "validate", "test", "predict"):
        args[1:1] = ["--trainer.accelerator", device, "--trainer.devices", str(ranks)]
    return call(_main, args, ranks=ranks, env=env, **options)


def _main(args):
    main([arg.replace("{rank}", str(rank_zero_only.rank)) for arg in args])


def call(function, *args, ranks=1, stdin=b"", env=None):
    """Call `function` in `ranks` processes, started as a cluster's launcher would start them."""
    environment = {**os.environ, "PWD": str(Path.cwd()), **(env or {})}
    if ranks > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in (("in", stdin), ("out", b""), ("err", b"")):
            Path(folder, name).write_bytes(contents)
        processes = []
        for rank in range(ranks):
            own = environment | ({"LOCAL_RANK": str(rank)} if ranks > 1 else {})
            processes.append(_CONTEXT.Process(target=_rank, args=(function, args, own, folder, f"{folder}/in", rank)))
            processes[-1].start()
        for process in processes:
            process.join(_TIMEOUT_SECONDS)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            os.killpg(process.pid, signal.SIGKILL)
        out, err = (Path(folder, name).read_bytes().decode(errors="replace") for name in ("out", "err"))
        assert not hung, err
        return Result([process.exitcode for process in processes], out, err)


def start(*args, **env):
    """Start `python ARGS` afresh. Unlike a forked process, it goes through Python's shutdown."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)} | env
    return subprocess.Popen([sys.executable, *map(str, args)], stderr=subprocess.PIPE, text=True, env=environment)


def finish(*processes):
    """Wait for all to succeed, and give their standard error."""
    said = "".join(process.communicate(timeout=_TIMEOUT_SECONDS)[1] for process in processes)
    assert not any(process.returncode for process in processes), said
    return said


class _Parsed(Exception):
    pass


class _ParseOnly(CLI):
    def parse_arguments(self, parser, args):
        raise _Parsed(self._parser(self.sources.command))


def parser_of(*args):
    """The parser that has this command's options."""
    try:
        _ParseOnly(args=[*args, "--help"])
    except _Parsed as parsed:
        return parsed.args[0]


def load(run_dir, name="last"):
    return torch.load(Path(run_dir, "checkpoints", f"{name}.ckpt"), weights_only=True)


def assert_same_weights(one, other):
    assert one["global_step"] == other["global_step"]
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)


def snapshot(folder):
    """Every visible file under `folder`, with its contents."""
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}
