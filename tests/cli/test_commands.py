import pytest
import yaml

from lightning_models import Transformer, load_recipe
from lightning_models.cli import main
from lightning_models.core import catalog
from tests.commands import assert_same_weights, load, run, snapshot
from tests.kits import kit_for

KIT = kit_for("transformer")


class HostModel(Transformer):
    def __init__(self, greeting: str = "hello", **settings):
        super().__init__(**settings)


@pytest.fixture
def fit(tmp_path):
    KIT.write_data(tmp_path / "data", items=40)
    base = ["fit", *KIT.flags("data"), "--trainer.default_root_dir", "run", "--trainer.max_steps", 2]
    return lambda *flags: run(*base, *flags)


def printed_config(capsys, *args):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, args), "--print_config"])
    return yaml.safe_load(capsys.readouterr().out)


# A finetune recipe needs a checkpoint to start from; the contract suite runs those.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in catalog.recipe_names() if not name.endswith("/finetune")])
def test_every_recipe_parses_builds_and_takes_a_step(name, tmp_path):
    kit = kit_for(name.split("/")[0])
    kit.write_data(tmp_path / "data", items=24)
    limits = load_recipe(name)["trainer"]
    assert limits.get("max_steps", 0) >= 60 or limits["max_epochs"] >= 10
    one_step = ["--trainer.max_steps", 1, "--trainer.limit_val_batches", 1, "--data.num_workers", 0]
    device = "simulated" if limits.get("accelerator") == "npu" else "cpu"
    run("fit", "--config", name, "--data.data_dir", "data", *kit.reduced, *one_step, device=device).succeeded()
    assert load(tmp_path / "runs" / name)["global_step"] == 1


def test_configs_lists_and_prints(capsys, tmp_path):
    main(["configs"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == catalog.recipe_names()
    main(["configs", "transformer/demo"])
    (tmp_path / "mine.yaml").write_bytes(capsys.readouterr().out.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe("mine.yaml") == load_recipe("transformer/demo")


def test_every_section_of_a_config_reaches_fit(capsys, tmp_path):
    sections = {"checkpoint": {"keep_last": 7}, "averaging": {"mode": "mean"}, "stopping": {"patience": 2}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sections | {"original_batch": 9}))
    printed = printed_config(capsys, "fit", "--config", "transformer/demo", "--config", "mine.yaml")
    assert all(settings.items() <= printed[name].items() for name, settings in sections.items())
    assert printed["original_batch"] == 9


def test_a_rate_written_with_an_exponent_is_a_number(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {optimizer: {lr: 1e-3, eps: 1.5E9, name: 1e}}")
    assert load_recipe("mine.yaml")["model"]["optimizer"] == {"lr": 0.001, "eps": 1.5e9, "name": "1e"}


def test_help_shows_a_recipes_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", "transformer/demo", "--help"])
    text = capsys.readouterr().out
    assert all(f"--{name}" in text for name in ("model.optimizer.lr", "data.max_tokens", "stopping.target"))


@pytest.mark.slow
def test_flags_beat_configs_which_beat_the_checkpoint(fit, capsys, tmp_path):
    fit("--model.beam", 2, "--model.lenpen", 0.5, "--model.unkpen", 3).succeeded()
    (tmp_path / "mine.yaml").write_text("model: {beam: 7, lenpen: 7e-1}")
    flags = ["--model.init_args.beam=9", "--config", "mine.yaml", "--ckpt_path", "run/checkpoints/best.ckpt"]
    settings = printed_config(capsys, "test", *flags)["model"]["init_args"]
    assert (settings["beam"], settings["lenpen"], settings["unkpen"]) == (9, 0.7, 3)


@pytest.mark.slow
def test_a_runs_config_repeats_it_and_serves_the_other_commands(fit, tmp_path):
    fit("--seed_everything", 5, "--averaging.mode", "ema").succeeded()
    run("fit", "--config", "run/config.yaml", "--trainer.default_root_dir", "again").succeeded()
    assert_same_weights(load("run"), load("again"))
    run("validate", "--config", "run/config.yaml", "--ckpt_path", "run/checkpoints/best.ckpt").succeeded()
    for start, steps in ((["--config", "run/config.yaml"], 3), (["--ckpt_path", "run/checkpoints/last.ckpt"], 4)):
        run("fit", *start, "--trainer.max_steps", steps).succeeded()
        assert load("run")["global_step"] == steps
    assert "training_state_dict" in load("run")


@pytest.mark.slow
def test_changed_settings_are_applied_and_listed_or_refused_by_name(fit, tmp_path):
    fit("--model.schedule.name", "fixed", "--model.schedule.warmup_steps", 0).succeeded()
    before = snapshot("run")
    for name, value in (
        ("model.heads", 4),
        ("model.optimizer.name", "sgd"),
        ("data.vocab_size", 99),
        ("seed_everything", 2),
    ):
        fit(f"--{name}", value).refused(name, "--model.init_from")
    fit("--model.init_from", "run/checkpoints/best.ckpt").refused("--trainer.default_root_dir")
    fit("--ckpt_path", "run/checkpoints/best.ckpt").refused("--ckpt_path")
    assert snapshot("run") == before

    changes = ["--model.optimizer.lr", 0.25, "--data.max_tokens", 40, "--model.dropout", 0.2, "--trainer.max_steps", 3]
    said = fit("--model.schedule.name", "fixed", "--model.schedule.warmup_steps", 0, *changes).succeeded().err
    assert "model.optimizer.lr: 0.005 -> 0.25" in said and "data.max_tokens: 128 -> 40" in said
    assert load("run")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25
    assert (tmp_path / "run/config.1.yaml").read_bytes() == next(
        v for p, v in before.items() if p.name == "config.yaml"
    )


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("fit", "--config"),
        ("test", "--ckpt_path"),
        ("fit --config transformer/dmeo", "transformer/demo"),
        ("fit --config transformer/demo --trainer.max_step 3", "trainer.max_steps"),
        ("fit --config transformer/demo --model.lr 3", "model.optimizer.lr"),
        ("fit --config transformer/demo --model.dim wide", "model.dim"),
        ("fit --config transformer/demo --model.norm mid", "model.norm"),
        ("fit --config transformer/demo --model.dim 30", "heads"),
        ("fit --config transformer/demo --model.schedule.shrink 3", "shrink"),
        ("fit --config transformer/demo --checkpoint.every_n_steps 0", "every_n_steps"),
        ("fit --config transformer/demo --trainer.accelerator abacus", "abacus"),
        ("fit --config transformer/demo --model os.system", "os.system"),
        ("fit --config transformer/multi30k", "--data.data_dir"),
        ("fit --config typo.yaml", "model.heads"),
        ("fit --config tabs.yaml", "line 2"),
    ],
)
def test_mistakes_get_one_plain_message(args, words, capsys, tmp_path):
    (tmp_path / "typo.yaml").write_text("model:\n  class_path: Transformer\n  haeds: 2\n")
    (tmp_path / "tabs.yaml").write_text("model:\n\tdim: 2\n")
    with pytest.raises(SystemExit, match="1"):
        main(args.split())
    message = capsys.readouterr().err
    assert words in message and len(message) < 400
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_host_projects_subclass_trains_and_its_checkpoint_opens_either_way(fit):
    fit("--model", f"{__name__}.HostModel", "--model.greeting", "hi").succeeded()
    assert HostModel.load_from_checkpoint("run/checkpoints/last.ckpt").hparams.greeting == "hi"
    assert Transformer.load_from_checkpoint("run/checkpoints/last.ckpt").architecture.dim == 16


@pytest.mark.slow
def test_other_data_inherits_nothing_of_where_the_old_data_was(fit, capsys, tmp_path):
    for language in ("en", "de"):
        (tmp_path / f"data/extra.{language}").write_text(f"one more in {language}\n")
    fit("--data.test_path", "data/extra", "--data.val_subsets", "[extra]").succeeded()
    data = printed_config(capsys, "test", "--ckpt_path", "run/checkpoints/best.ckpt", "--data.data_dir", "other")[
        "data"
    ]
    assert (data["init_args"]["test_path"], data["init_args"]["val_subsets"]) == (None, [])


@pytest.mark.slow
def test_trainer_options_that_do_not_fit_together_get_a_plain_message(fit):
    fit("--trainer.check_val_every_n_epoch", 1).refused("val_check_interval")
