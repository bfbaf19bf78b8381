"""What Lightning's manual shows of a LightningCLI."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor
from pytorch_lightning.cli import LightningCLI

from lightning_models import InputError, Transformer
from lightning_models.cli import CLI, main
from tests.callbacks.plain import Points, Regression
from tests.commands import load
from tests.kits import kit_for

KIT = kit_for("transformer")


@pytest.fixture
def tiny(tmp_path):
    KIT.write_data(tmp_path / "data", items=40)
    limits = ["--trainer.max_steps=3", "--trainer.log_every_n_steps=1", "--trainer.accelerator=cpu"]
    return [*KIT.flags("data"), *limits, "--trainer.default_root_dir=run"]


def _rates():
    with Path("run/metrics.csv").open() as stream:
        return [float(row["train/lr"]) for row in csv.DictReader(stream) if row["train/lr"]]


@pytest.mark.slow
def test_without_running_it_builds_a_trainer_that_keeps_a_run_folder(tiny):
    cli = CLI(args=tiny, run=False)
    assert isinstance(cli, LightningCLI) and cli.config.model.dim == 16 and not Path("run").exists()
    cli.trainer.fit(cli.model, cli.datamodule)
    assert cli.trainer.validate(cli.model, cli.datamodule, verbose=False)[0]["val/loss"] > 0
    CLI(args=["fit", "--config", "run/config.yaml", "--trainer.max_steps=4"])
    assert load("run")["global_step"] == 4


def test_a_subclass_adds_options_links_callbacks_and_hooks(tiny):
    class Mine(CLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--email", default="nobody")
            parser.add_lightning_class_args(EarlyStopping, "early")
            parser.set_defaults({"early.monitor": "val/loss", "model.beam": 2})
            parser.link_arguments("model.beam", "model.previews")

        def after_fit(self):
            self.told = self.config.fit.email

    cli = Mine(args=["fit", *tiny, "--email=me", "--early.patience=7"], trainer_defaults={"gradient_clip_val": 2})
    assert (cli.told, cli.model.previews, cli.trainer.gradient_clip_val) == ("me", 2, 2)
    assert cli.trainer.early_stopping_callback.patience == 7
    assert Mine(args=["fit", "--config=run/config.yaml", "--trainer.max_steps=4"]).told == "me"
    assert Mine(args=["validate", "--ckpt_path=run/checkpoints/best.ckpt"]).model.search.beam == 2


def test_a_subclass_may_configure_the_optimizers(tiny):
    class Mine(CLI):
        @staticmethod
        def configure_optimizers(lightning_module, optimizer, lr_scheduler=None):
            return [optimizer], [{"scheduler": lr_scheduler, "interval": "step"}]

    Mine(
        args=[
            "fit",
            *tiny,
            "--optimizer=SGD",
            "--optimizer.lr=0.4",
            "--lr_scheduler=ExponentialLR",
            "--lr_scheduler.gamma=0.5",
        ]
    )
    assert _rates() == pytest.approx([0.4, 0.2, 0.1])


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--optimizer=SGD --optimizer.lr=0.4 --model.schedule.warmup_steps=2", [0, 0.2, 0.4]),
        ("--lr_scheduler=ExponentialLR --lr_scheduler.gamma=0.5 --lr_scheduler_interval=step", [5e-3, 2.5e-3, 1.25e-3]),
        (
            "--lr_scheduler=ReduceLROnPlateau --lr_scheduler.monitor=val/loss --trainer.limit_train_batches=1",
            [5e-3] * 3,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau")
def test_either_of_the_two_flags_works_alone(tiny, flags, rates):
    CLI(args=["fit", *tiny, *flags.split()])
    assert _rates() == pytest.approx(rates)


def test_biggans_discriminator_keeps_its_own_rate():
    flags = ["--config=biggan/demo", "--optimizer=RMSprop", "--optimizer.lr=0.001", "--model.classes=2"]
    made = CLI(args=flags, run=False).model.configure_optimizers()
    assert [(type(one["optimizer"]), one["optimizer"].param_groups[0]["lr"]) for one in made] == [
        (torch.optim.RMSprop, 0.001),
        (torch.optim.RMSprop, 0.006),
    ]


def test_the_instant_help_explains_those_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    assert all(word in text for word in ("--optimizer.lr", "--lr_scheduler_interval", "--model.d_lr"))


def test_callbacks_are_appended_across_configs_and_flags(tiny):
    Path("more.yaml").write_text("trainer:\n  callbacks+: [LearningRateMonitor]")
    flags = ["--config=more.yaml", "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/nll"]
    trainer = CLI(args=[*tiny, *flags], run=False).trainer
    assert trainer.early_stopping_callback.monitor == "val/nll"
    assert sum(isinstance(callback, LearningRateMonitor) for callback in trainer.callbacks) == 1


def test_the_environment_beats_recipes_and_the_checkpoint_and_yields_to_files_and_flags(tiny, monkeypatch):
    variables = {"CONFIG": "transformer/demo", "TRAINER__DEFAULT_ROOT_DIR": "elsewhere", "TRAINER__MAX_STEPS": "1"}
    variables |= {"MODEL__BEAM": "2", "MODEL__LENPEN": "2", "MODEL__UNKPEN": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PL_FIT__{name}", value)
    Path("mine.yaml").write_text("model: {lenpen: 3}")
    flags = [flag for flag in tiny[2:] if "max_steps" not in flag and "root_dir" not in flag]
    search = CLI(args=["fit", "--model.unkpen=4", "--config=mine.yaml", *flags]).model.search
    assert (search.beam, search.lenpen, search.unkpen, load("elsewhere")["global_step"]) == (2, 3, 4, 1)
    monkeypatch.setenv("PL_VALIDATE__CKPT_PATH", "elsewhere/checkpoints/best.ckpt")
    monkeypatch.setenv("PL_VALIDATE__MODEL__BEAM", "1")
    assert (search := CLI(args=["validate"]).model.search).beam == 1 and search.lenpen == 3
    with pytest.raises(InputError, match="ckpt_path"):
        CLI(args=["validate"], parser_kwargs={"default_env": False})


def test_settings_come_in_all_of_lightnings_forms():
    section = {"class_path": "tests.callbacks.plain.Regression", "init_args": {"width": 7}}
    Path("model.yaml").write_text(yaml.safe_dump(section))
    Path("nested.yaml").write_text(yaml.safe_dump({"fit": {"model": section, "trainer": {"max_steps": 1}}}))
    for args in (["--model=model.yaml"], ["--model", json.dumps(section)], {"model": section}):
        assert CLI(args=args, run=False).model.hparams.width == 7
    assert CLI(args=["--model=Regression", "--model.init_args.width=8"], run=False).model.hparams.width == 8
    assert CLI(Regression, Points, args=["--config=nested.yaml", "fit"]).trainer.global_step == 1


def test_a_programs_own_class_takes_its_parents_recipe():
    class Mine(Transformer):
        pass

    assert type(CLI(Mine, args=["--config=transformer/demo"], run=False).model) is Mine
    with pytest.raises(InputError, match="PostNet"):
        CLI(Mine, args=["--config=postnet/demo"], run=False)


@pytest.mark.slow
def test_a_class_in_a_script_is_named_so_that_the_printed_command_works(tiny):
    Path("train.py").write_text(
        "import torch\nfrom lightning_models import Transformer\nfrom lightning_models.cli import CLI\n"
        "class Mine(Transformer):\n"
        "    def __init__(self, **settings):\n"
        "        super().__init__(**settings)\n"
        "        self.head = torch.nn.Linear(4, 1)\n"
        "if __name__ == '__main__':\n    CLI(Mine)\n"
    )
    subprocess.run([sys.executable, "train.py", "fit", *tiny], check=True)
    subprocess.run([sys.executable, "train.py", "fit", "--config=run/config.yaml", "--trainer.max_steps=4"], check=True)
    Path("IN").write_text("one\n")
    program, *args = json.loads(Path("run/summary.json").read_text())["command"].split()
    subprocess.run([Path(sys.executable).with_name(program), *args], check=True)
    assert "train.Mine" in args and Path("OUT").read_text().count("\n") == 1
