import copy
import json

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_models import InputError, Transformer
from lightning_models.callbacks import ExactResume, trainer_arguments
from lightning_models.checkpoints.saving import to_checkpoint
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer import TransformerNetwork
from lightning_models.transformer.search import searcher
from tests.commands import run
from tests.transformer.conftest import TINY
from tests.transformer.test_data import PAIRS, write_pair

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class _Recorder(Callback):
    def on_train_start(self, trainer, pl_module):
        self.network, self.batches = copy.deepcopy(pl_module.network), []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append(batch)


@pytest.mark.parametrize("clip", [None, 0.05])
def test_an_update_is_the_mean_over_its_tokens_in_a_short_last_window_too(clip):
    torch.manual_seed(1)
    plain_sgd = {"optimizer": {"name": "sgd", "lr": 1.0}, "schedule": {"name": "fixed", "warmup_steps": 0}}
    model, recorder = Transformer(**TINY, dropout=0, **plain_sgd), _Recorder()
    limits = {"max_epochs": 1, "limit_train_batches": 5, "limit_val_batches": 0, "accumulate_grad_batches": 3}
    Trainer(callbacks=[recorder], gradient_clip_val=clip, **limits, **QUIET).fit(
        model, TransformerDataModule(train_pairs=PAIRS[::2], max_tokens=23)
    )
    network = recorder.network
    optimizer = torch.optim.SGD(network.parameters(), lr=1.0)
    assert len({batch.target_tokens for batch in recorder.batches}) > 1
    for window in (recorder.batches[:3], recorder.batches[3:]):
        logits = torch.cat([network(batch.source, batch.previous).flatten(0, 1) for batch in window])
        target = torch.cat([batch.target.flatten() for batch in window])
        optimizer.zero_grad()
        F.cross_entropy(logits, target, ignore_index=1, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), clip or torch.inf)
        optimizer.step()
    torch.testing.assert_close(model.network.state_dict(), network.state_dict())


def test_the_shortest_python_program_trains_and_translates():
    model = Transformer(**TINY)
    with pytest.raises(InputError, match="load_from_checkpoint"):
        model.translate(["one"])
    trainer = Trainer(max_epochs=1)
    trainer.fit(model, TransformerDataModule(train_pairs=PAIRS, test_pairs=PAIRS[:3]))
    assert trainer.predict(model, datamodule=trainer.datamodule) == [model.translate(["one", "two", "three"])]


def test_a_checkpoints_vocabulary_wins_over_the_datas(tmp_path):
    first, trainer = Transformer(**TINY, max_len_b=1), Trainer(max_steps=1, **QUIET)
    trainer.fit(first, TransformerDataModule(train_pairs=PAIRS))
    trainer.save_checkpoint("first.ckpt")
    second, other = Transformer(**TINY, max_len_b=1), [(target, source) for source, target in PAIRS[:30]]
    trainer = Trainer(max_steps=2, callbacks=ExactResume(allow_new_data=True), **QUIET)
    trainer.fit(second, TransformerDataModule(train_pairs=other), ckpt_path="first.ckpt")
    assert second.vocabulary == first.vocabulary
    only_test = TransformerDataModule(test_pairs=PAIRS[:3])
    assert Trainer(**QUIET).test(Transformer(**TINY), only_test, ckpt_path="first.ckpt")[0]["test/loss"] > 0


def test_a_new_vocabulary_keeps_the_rows_of_shared_tokens(fairseq_model, messages):
    torch.save(to_checkpoint(fairseq_model), "start.ckpt")
    model = Transformer(init_from="start.ckpt", new_vocabulary=True)
    Trainer(max_steps=0, limit_val_batches=0, **QUIET).fit(model, TransformerDataModule(train_pairs=PAIRS))
    old, new = fairseq_model.vocabulary.target_symbols, model.vocabulary.target_symbols
    assert "▁zwanzig" in new and "▁zwanzig" not in old and old.index("▁und") != new.index("▁und")
    assert torch.equal(
        model.network.output.weight[new.index("▁und")], fairseq_model.network.output.weight[old.index("▁und")]
    )
    assert sum("afresh" in message for message in messages) == 1


def test_each_validation_set_is_reported_and_the_first_steers(tmp_path):
    for name, pairs in (("train", PAIRS), ("news", PAIRS[:3]), ("talks", [("<b>*one*</b>", "# eins"), ("", "")])):
        write_pair(tmp_path / name, pairs)
    model = Transformer(**TINY, max_len_b=1, monitor="val/loss")
    trainer = Trainer(**trainer_arguments(model, "run", max_steps=1, save_predictions=True, accelerator="cpu"))
    trainer.fit(model, TransformerDataModule(tmp_path, val_subsets=["news", "talks"]))
    scores = json.loads((tmp_path / "run/summary.json").read_text())["best_scores"]
    assert trainer.checkpoint_callback.best_model_score == pytest.approx(scores["val/loss"])
    assert scores["val/loss"] != scores["val/talks/loss"]
    saved = (tmp_path / "run/predictions/val-talks-00000001.txt").read_text()
    assert saved == model.translate(["<b>*one*</b>"])[0] + "\n\n"
    (event,) = EventAccumulator("run/tensorboard").Reload().Tensors("val/talks/text_summary")
    assert event.tensor_proto.string_val[0].startswith(b"    source:      <b>*one*</b>\n")


@pytest.mark.slow
def test_test_scores_are_sacrebleus_on_the_predicted_file(fairseq_folder, tmp_path):
    run("import", "transformer", fairseq_folder / "checkpoint.pt", "a.ckpt").succeeded()
    raw = fairseq_folder / "text" / "valid.raw"
    run("predict", "--ckpt_path", "a.ckpt", "--input", f"{raw}.en", "--output", "out").succeeded()
    as_predicted = "--model.documents.in_scoring=true"  # An import is scored as its original was.
    ours, references = (path.read_text().splitlines() for path in (tmp_path / "out", raw.with_name("valid.raw.de")))
    for lowercase, case in ((False, "mixed"), (True, "lc")):
        flags = ["--data.test_path", raw, "--model.bleu_lowercase", lowercase, "--trainer.default_root_dir", "."]
        assert (
            f"case:{case}|eff:no|tok:13a" in run("test", "--ckpt_path", "a.ckpt", as_predicted, *flags).succeeded().out
        )
        scores = json.loads((tmp_path / "test.json").read_text())
        assert scores["test/bleu"] == sacrebleu.corpus_bleu(ours, [references], lowercase=lowercase).score
        assert scores["test/chrf"] == sacrebleu.CHRF(lowercase=lowercase).corpus_score(ours, [references]).score


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_predict_writes_one_line_for_each_line(fairseq_model, tmp_path, ranks):
    torch.save(to_checkpoint(fairseq_model), "a.ckpt")
    lines = [""] * 2003  # Three batches, so that two ranks share them unevenly.
    lines[0], lines[1500], lines[2001] = "A dog runs.", "A man\u2028sits\x0c\x85down.", "Two girls."
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + "".join(f"{line}\r\n" for line in lines).encode())
    run("predict", "--ckpt_path", "a.ckpt", "--input", "in", "--output", "new/out", ranks=ranks).succeeded()
    assert (tmp_path / "new/out").read_bytes().decode().split("\n") == [*fairseq_model.translate(lines), ""]


@pytest.mark.slow
def test_predict_on_empty_and_on_broken_input(fairseq_model, tmp_path):
    torch.save(to_checkpoint(fairseq_model), "a.ckpt")
    command = ["predict", "--ckpt_path", "a.ckpt", "--input", "-", "--output", "out", "--overwrite"]
    run(*command).succeeded()
    assert (tmp_path / "out").read_bytes() == b""
    (tmp_path / "out").write_text("earlier")
    run(*command, stdin=b"fine\nf\xfcnf\n").refused("line 2", "UTF-8")
    assert (tmp_path / "out").read_text() == "earlier"


class _Windows(Callback):
    """Notes the epoch, the batch and the rate at which each update ends."""

    def __init__(self):
        self.ends = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batch = batch_idx

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.ends.append((trainer.current_epoch, self.batch, optimizer.param_groups[0]["lr"]))


def _accumulate(folder, start=None, **limits):
    torch.manual_seed(0)
    schedule = {"name": "linear", "warmup_steps": 0}
    model, windows = Transformer(**TINY, update_freq=[1, 3, 2], optimizer={"lr": 0.015}, schedule=schedule), _Windows()
    limits |= {"max_epochs": 4, "limit_train_batches": 6, "limit_val_batches": 0, "enable_progress_bar": False}
    trainer = Trainer(**trainer_arguments(model, folder, accelerator="cpu", callbacks=[windows], **limits))
    trainer.fit(model, TransformerDataModule(train_pairs=PAIRS, max_tokens=23), ckpt_path=start)
    assert trainer.accumulate_grad_batches == 1
    return model, windows.ends


def test_accumulation_follows_its_list_of_epochs_also_after_a_resume_within_one(tmp_path):
    whole, ends = _accumulate(tmp_path / "whole", checkpoint={"every_n_steps": 1, "keep_last": -1})
    batches = [range(6), (2, 5), (1, 3, 5), (1, 3, 5)]
    assert [end[:2] for end in ends] == [(epoch, batch) for epoch, listed in enumerate(batches) for batch in listed]
    assert [end[2] for end in ends] == pytest.approx([0.015 * (1 - step / 14) for step in range(14)])
    for step in (6, 7, 9):
        start = tmp_path / f"whole/checkpoints/step-{step:08d}.ckpt"
        resumed, later = _accumulate(tmp_path / str(step), start)
        assert later == ends[step:]
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"accumulate_grad_batches.*update_freq"):
        _accumulate(tmp_path / "both", accumulate_grad_batches=2)


def test_too_large_a_budget_fails_before_the_first_step(monkeypatch):
    start = TransformerNetwork.start

    def limited(network, source, packing):
        if source.numel() > 100:
            torch.empty(1 << 60, dtype=torch.uint8)
        return start(network, source, packing)

    monkeypatch.setattr(TransformerNetwork, "start", limited)
    recorder = _Recorder()
    trainer = Trainer(max_steps=1, limit_val_batches=0, callbacks=[recorder], **QUIET)
    with pytest.raises(InputError, match=r"memory.*max_tokens"):
        trainer.fit(Transformer(**TINY), TransformerDataModule(train_pairs=PAIRS, max_tokens=200))
    assert not recorder.batches


def test_the_test_set_is_reported_on_request_and_steers_nothing(tmp_path):
    def fit(name, **data):
        torch.manual_seed(0)
        model = Transformer(**TINY, max_len_b=2, monitor="val/loss", schedule={"name": "plateau", "warmup_steps": 0})
        arguments = trainer_arguments(model, tmp_path / name, accelerator="cpu", max_steps=6, val_check_interval=2)
        Trainer(**arguments).fit(model, TransformerDataModule(train_pairs=PAIRS, max_tokens=23, **data))
        return json.loads((tmp_path / name / "summary.json").read_text()), model.state_dict()

    plain, weights = fit("plain", test_pairs=PAIRS[:3])
    reported, same_weights = fit("reported", test_pairs=PAIRS[:3], report_test=True)
    assert "val/test/bleu" in reported["last_scores"] and "val/test/bleu" not in plain["last_scores"]
    assert plain["best_scores"].items() <= reported["best_scores"].items()
    torch.testing.assert_close(weights, same_weights, rtol=0, atol=0)
    with pytest.raises(InputError, match="test_path"):
        fit("none", report_test=True)


def test_batches_are_searched_side_by_side_only_once_training_has_ended(two_threads, monkeypatch):
    monkeypatch.setattr(searcher, "_TOKENS_PER_BATCH", 1)
    threads, pad = [], searcher.pad  # Each batch is padded once, in the thread that searches it.
    monkeypatch.setattr(searcher, "pad", lambda batch: threads.append(torch.get_num_threads()) or pad(batch))
    model, data = (
        Transformer(**TINY, max_len_b=2),
        TransformerDataModule(train_pairs=PAIRS[::2], val_pairs=PAIRS[1:12:2]),
    )
    Trainer(max_epochs=1, limit_train_batches=1, **QUIET).fit(model, data)
    assert set(threads) == {2}
    threads.clear()
    model.translate([source for source, _ in PAIRS[:6]], protect_spans=False)
    assert threads == [1] * 6
