import os
import shutil
import subprocess
import sys

import pytest
import torch

from lightning_models import biggan, postnet, rawnet2, transformer, waveglow
from tests.commands import ROOT, assert_same_weights, call, load, run
from tests.npu import rig

pytestmark = pytest.mark.slow


def test_the_host_project_trains_resumes_and_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "host_project", tmp_path / "host"))
    fit, own = ["fit", "--config", "config.yaml", "--trainer.default_root_dir"], {"PYTHONPATH": f"{tmp_path}/host"}
    subprocess.run([sys.executable, "train.py", *fit, "whole"], check=True, env=os.environ | {"PYTHONPATH": ""})
    for steps in (30, 200):
        run(*fit, "parts", "--trainer.max_steps", steps, env=own).succeeded()
    assert_same_weights(load("parts"), load("whole"))
    assert load("whole")["hyper_parameters"]["word_dropout"] == 0.02

    predict = "predict", "--ckpt_path", "whole/checkpoints/best.ckpt", "--input", "-", "--output", "-"
    for more, env in ((("--model", "Transformer"), None), (("--config", "config.yaml"), own)):
        assert run(*predict, *more, stdin=b"The car is red.\n", env=env).succeeded().out == "Das Auto ist rot.\n"

    own["PYTHONPATH"] += os.pathsep + rig.simulated()["PYTHONPATH"]
    assert "2 x npu" in run(*fit, "npu", "--trainer.max_steps", 3, device="simulated", ranks=2, env=own).succeeded().err


def _plain(name):
    """A network built from public names alone, and its loss on a fixed batch."""
    torch.manual_seed(0)
    ids, mel, audio, labels = torch.randint(4, 20, (4, 6)), torch.rand(4, 80, 5), torch.randn(4, 1024), torch.arange(4)
    if name == "transformer":
        network = transformer.TransformerNetwork(transformer.Architecture(dim=16, ffn_dim=16, heads=2), 20, 20)
        return network, lambda: torch.nn.functional.cross_entropy(network(ids, ids).mT, ids)
    if name == "waveglow":
        network = waveglow.WaveGlowNetwork(waveglow.Architecture(flows=2, layers=2, channels=8))
        return network, lambda: network(audio / 10, mel).loss()
    if name == "postnet":
        network = postnet.PostNetNetwork(postnet.Architecture(channels=8, bank_size=2))
        return network, lambda: (network(mel.mT) - 0.5).abs().mean()
    if name == "rawnet2":
        network = rawnet2.RawNet2Network(rawnet2.Architecture(window=1024, channels=(8, 8), gru_size=8), speakers=4)
        return network, lambda: torch.nn.functional.cross_entropy(network.logits(network(audio)), labels)
    sizes = biggan.Architecture(resolution=32, g_channels=2, d_channels=2, z_size=8)
    network = torch.nn.ModuleList([biggan.Generator(sizes, 4), biggan.Discriminator(sizes, 4)])
    return network, lambda: -network[1](network[0](audio[:, :8], labels), labels).mean()


def _by_hand_and_in_lightning(name):
    import lightning.pytorch as other_spelling  # noqa: TID251

    network, loss = _plain(name)
    optimizer, losses = torch.optim.Adam(network.parameters(), 3e-3), []
    for _ in range(10):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    assert losses[-1] < losses[0]

    class Host(other_spelling.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.loss = _plain(name)

        def training_step(self, batch):
            return self.loss()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-3)

    trainer = other_spelling.Trainer(accelerator="cpu", max_steps=10, barebones=True)
    trainer.fit(host := Host(), iter(range(10)))
    torch.testing.assert_close(host.network.state_dict(), network.state_dict())


@pytest.mark.parametrize("name", ["transformer", "waveglow", "postnet", "rawnet2", "biggan"])
def test_a_plain_network_trains_alike_by_hand_and_inside_lightning_pytorch(name):
    call(_by_hand_and_in_lightning, name).succeeded()
