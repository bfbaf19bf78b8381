"""MLflow, Optuna and the Hugging Face Hub's client, each the real one, on local files or on loopback."""

import json
import subprocess
import sys

import pytest
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import MLFlowLogger

from lightning_models import InputError, PostNet
from lightning_models.callbacks import trainer_arguments
from lightning_models.core import catalog
from tests.commands import ROOT, run
from tests.hub import serving_hub
from tests.kits import kit_for

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


@pytest.mark.parametrize("name", catalog.model_names())
def test_mlflow_gets_settings_the_best_score_and_samples_and_survives_a_resume(name, store, tmp_path):
    (kit := kit_for(name)).write_data(tmp_path / "data")
    run_id = None
    for steps in (2, 3):  # MLflow refuses the changed max_steps.
        model, datamodule = kit.build(tmp_path / "data", previews=1)
        logger = MLFlowLogger(name, tracking_uri=store, artifact_location=str(tmp_path / "kept"), run_id=run_id)
        options = {"logger": logger, "max_steps": steps, "limit_val_batches": 1, "accelerator": "cpu"}
        Trainer(**trainer_arguments(model, "run", **options)).fit(model, datamodule, ckpt_path="last")
        run_id = logger.run_id
    logged, summary = logger.experiment.get_run(run_id).data, json.loads((tmp_path / "run/summary.json").read_text())
    assert float(logged.params["optimizer/lr"]) == model.learning_rate and logged.params["data_dir"].endswith("data")
    assert logged.metrics[f"best/{model.monitor}"] == pytest.approx(summary["best_scores"][model.monitor])
    samples = {f"samples/{path.name}" for path in (tmp_path / "run/samples").iterdir()}
    assert samples and {file.path for file in logger.experiment.list_artifacts(run_id, "samples")} == samples


def test_the_optuna_example_prunes_and_its_trials_can_be_compared(tmp_path):
    import optuna

    (kit := kit_for("postnet")).write_data(tmp_path / "data")
    flags = [*map(str, kit.flags("data")[2:]), "--trainer.max_steps=12", "--trainer.val_check_interval=4"]
    command = [sys.executable, ROOT / "examples/optuna_study.py", "postnet/demo", "--trials=6", *flags]
    result = subprocess.run([*command, "--trainer.accelerator=cpu"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    study = optuna.load_study(study_name="postnet/demo", storage=f"sqlite:///{tmp_path}/study/study.db")
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    summary = json.loads((tmp_path / f"study/trial-{study.best_trial.number}/summary.json").read_text())
    assert summary["best_scores"]["val/loss"] == pytest.approx(study.best_value)
    assert "model.optimizer.weight_decay" in run("compare", *sorted(tmp_path.glob("study/trial-*"))).succeeded().out


def test_from_pretrained_fetches_the_weights_alone_through_the_hubs_client(tmp_path, monkeypatch):
    (model := PostNet(channels=8, bank_size=2)).export("shared", "safetensors")
    with serving_hub("someone/postnet", tmp_path / "shared", monkeypatch) as asked:
        options = {"cache_dir": tmp_path / "cache", "token": False}
        loaded = PostNet.from_pretrained("someone/postnet", revision="v1", power=1.5, **options)
        assert {path for path in asked if "someone" in path} == {"/someone/postnet/resolve/v1/model.safetensors"}
        with pytest.raises(InputError, match="someone/else"):
            PostNet.from_pretrained("someone/else", **options)
    assert loaded.power == 1.5 and loaded.network.input.weight.equal(model.network.input.weight)
    assert PostNet.from_pretrained("someone/postnet", revision="v1", local_files_only=True, **options).power != 1.5
