import copy
import json

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_models import InputError, Transformer
from lightning_models.callbacks import trainer_arguments
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer.scores import bleu_metric, corpus_scores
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
    with pytest.raises(InputError, match="no network yet"):
        model.translate(["one"])
    trainer = Trainer(max_epochs=1)
    trainer.fit(model, TransformerDataModule(train_pairs=PAIRS, test_pairs=PAIRS[:3]))
    assert trainer.predict(model, datamodule=trainer.datamodule) == [model.translate(["one", "two", "three"])]


def test_a_checkpoints_vocabulary_wins_over_the_datas(tmp_path):
    first, trainer = Transformer(**TINY, max_len_b=1), Trainer(max_steps=1, **QUIET)
    trainer.fit(first, TransformerDataModule(train_pairs=PAIRS))
    trainer.save_checkpoint("first.ckpt")
    second, other = Transformer(**TINY, max_len_b=1), [(target, source) for source, target in PAIRS[:30]]
    Trainer(max_steps=2, **QUIET).fit(second, TransformerDataModule(train_pairs=other), ckpt_path="first.ckpt")
    assert second.vocabulary == first.vocabulary
    only_test = TransformerDataModule(test_pairs=PAIRS[:3])
    assert Trainer(**QUIET).test(Transformer(**TINY), only_test, ckpt_path="first.ckpt")[0]["test/loss"] > 0


def test_a_new_vocabulary_keeps_the_rows_of_shared_tokens(fairseq_model, messages):
    torch.save(fairseq_model.to_checkpoint(), "start.ckpt")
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


def test_test_scores_are_sacrebleus_on_the_predicted_file(fairseq_folder, tmp_path):
    run("import", "transformer", fairseq_folder / "checkpoint.pt", "a.ckpt").succeeded()
    raw = fairseq_folder / "text" / "valid.raw"
    run("predict", "--ckpt_path", "a.ckpt", "--input", f"{raw}.en", "--output", "out").succeeded()
    ours, references = (path.read_text().splitlines() for path in (tmp_path / "out", raw.with_name("valid.raw.de")))
    for lowercase, case in ((False, "mixed"), (True, "lc")):
        flags = ["--data.test_path", raw, "--model.bleu_lowercase", lowercase, "--trainer.default_root_dir", "."]
        assert f"case:{case}|eff:no|tok:13a" in run("test", "--ckpt_path", "a.ckpt", *flags).succeeded().out
        scores = json.loads((tmp_path / "test.json").read_text())
        assert scores["test/bleu"] == sacrebleu.corpus_bleu(ours, [references], lowercase=lowercase).score
        assert scores["test/chrf"] == sacrebleu.CHRF(lowercase=lowercase).corpus_score(ours, [references]).score


@pytest.mark.parametrize(("language", "tokenizer"), [("de", "13a"), ("zh_CN", "zh"), ("th", "char"), (None, "13a")])
def test_bleus_tokenizer_follows_the_target_language(language, tokenizer):
    _, signatures = corpus_scores(["a"], ["a"], bleu_metric(language, None, False))
    assert f"tok:{tokenizer}|" in signatures["bleu_signature"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_predict_writes_one_line_for_each_line(fairseq_model, tmp_path, ranks):
    torch.save(fairseq_model.to_checkpoint(), "a.ckpt")
    lines = [""] * 2003  # Three batches, so that two ranks share them unevenly.
    lines[0], lines[1500], lines[2001] = "A dog runs.", "A man\u2028sits\x0c\x85down.", "Two girls."
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + "".join(f"{line}\r\n" for line in lines).encode())
    run("predict", "--ckpt_path", "a.ckpt", "--input", "in", "--output", "new/out", ranks=ranks).succeeded()
    assert (tmp_path / "new/out").read_bytes().decode().split("\n") == [*fairseq_model.translate(lines), ""]


def test_predict_on_empty_and_on_broken_input(fairseq_model, tmp_path):
    torch.save(fairseq_model.to_checkpoint(), "a.ckpt")
    command = ["predict", "--ckpt_path", "a.ckpt", "--input", "-", "--output", "out"]
    run(*command).succeeded()
    assert (tmp_path / "out").read_bytes() == b""
    (tmp_path / "out").write_text("earlier")
    run(*command, stdin=b"fine\nf\xfcnf\n").refused("Standard input, line 2", "UTF-8")
    assert (tmp_path / "out").read_text() == "earlier"
