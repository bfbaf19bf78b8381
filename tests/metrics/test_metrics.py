"""The metrics with no model of ours."""

import copy
import math
import os
import pickle

import numpy as np
import pytest
import sacrebleu
import torch
import torch.distributed as dist
from torchmetrics import Metric, MetricCollection
from torchmetrics.image.fid import FrechetInceptionDistance

from lightning_models import InputError, metrics
from tests.commands import call

RANDOM = torch.Generator().manual_seed(0)
WORDS = np.random.default_rng(0).choice(["a", "dog", "runs", "in", "snow"], (2, 21, 9))
TEXT = [[" ".join(words) for words in side] for side in WORDS]
LABELS, VALUES = torch.arange(21) % 3, torch.randn(21, 4, 6, generator=RANDOM)
TRIALS = VALUES[:, 0, 0] + (LABELS == 0), LABELS == 0
SOUNDS = torch.randn(21, 5000, generator=RANDOM) / 10
COLUMNS = {
    **dict.fromkeys(("BLEU", "CHRF"), TEXT),
    **dict.fromkeys(("EER", "MinDCF", "GaussianEER"), TRIALS),
    "MelDistance": (VALUES, VALUES.flip(0)),
    "WeightedMean": (VALUES[:, 0, 0], LABELS),
    "STOI": (SOUNDS + SOUNDS.flip(0), SOUNDS),
    **dict.fromkeys(("FrechetDistance", "Diversity"), (VALUES[:, 0], 2 * VALUES[:, 1] + 1, LABELS)),
    **dict.fromkeys(("KernelDistance", "Precision", "Recall"), (VALUES[:, 0], 2 * VALUES[:, 1] + 1)),
    "InceptionScore": (3 * VALUES[:, 0], LABELS),
}
WITH_IDS = list(COLUMNS)[:8]


def fed(name, *parts, ids=False):
    metric = getattr(metrics, name)(*[10_000] * (name == "STOI"))
    for part in parts:
        columns = [column[part] for column in COLUMNS[name]]
        if name not in (*WITH_IDS, "InceptionScore"):
            metric.update(columns[0], True, *columns[2:])
            metric.update(columns[1], False, *columns[2:])
        else:
            metric.update(*columns, **({"ids": range(21)[part]} if ids else {}))
    return metric


def test_every_public_metric_is_tried():
    assert {*COLUMNS, "PESQ"} == set(metrics.__all__)  # PESQ needs an extra, and shares all of this with STOI.


@pytest.mark.parametrize("name", COLUMNS)
def test_a_metric_is_a_good_torchmetric(name):
    metric = fed(name, slice(0, 1), slice(1, 1), slice(1, 21))
    assert isinstance(metric, Metric) and not torch.nn.Sequential(metric).state_dict()
    whole = fed(name, slice(None)).compute()
    assert whole.isfinite() and whole.dtype == torch.float64
    for same in (copy.deepcopy(metric), pickle.loads(pickle.dumps(metric)), metric.half().to("meta")):
        assert same.compute() == whole
    metric.reset()
    with pytest.warns(UserWarning, match="update"):
        assert metric.compute().isnan()


@pytest.mark.parametrize("name", WITH_IDS)
def test_an_item_counts_once_and_calling_gives_the_batchs_score(name):
    whole = fed(name, slice(None)).compute()
    assert fed(name, slice(9, 21), slice(0, 13), ids=True).compute() == whole
    metric = fed(name, slice(0, 9))
    assert metric(*(column[9:] for column in COLUMNS[name])) == fed(name, slice(9, 21)).compute()
    assert metric.compute() == whole


def _on_three_ranks():
    expected = {name: fed(name, slice(None)).compute() for name in COLUMNS}
    dist.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])), world_size=3)
    for name, score in expected.items():
        # The first rank gets nothing, and the second lacks the last class.
        parts = [[], [slice(0, 2)], [slice(1 if name in WITH_IDS else 2, 21)]][rank]
        assert fed(name, *parts, ids=name in WITH_IDS).compute() == score, name


@pytest.mark.slow
def test_ranks_agree_with_one_process_also_where_one_has_no_item():
    call(_on_three_ranks, ranks=3).succeeded()


def test_bleu_and_chrf_are_sacrebleus_with_its_signatures():
    more = [line if number % 2 else " " for number, line in enumerate(TEXT[1][::-1])]
    both = MetricCollection({"bleu": metrics.BLEU(lowercase=True), "chrf": metrics.CHRF(lowercase=True)})
    for part in (slice(0, 5), slice(5, 21)):
        both.update([line.upper() for line in TEXT[0][part]], list(zip(TEXT[1], more, strict=True))[part])
    references = [TEXT[1], [line.strip() or None for line in more]]
    for name, theirs in (("bleu", sacrebleu.BLEU(lowercase=True)), ("chrf", sacrebleu.CHRF(lowercase=True))):
        assert both.compute()[name] == theirs.corpus_score(TEXT[0], references).score
        assert both[name].signature == str(theirs.get_signature())
    with pytest.raises(InputError):
        metrics.BLEU().update(["a", "b"], ["a"])


@pytest.mark.parametrize(("language", "tokenizer"), [("de", "13a"), ("zh_CN", "zh"), ("th", "char"), (None, "13a")])
def test_bleus_tokenizer_follows_the_target_language(language, tokenizer):
    (bleu := metrics.BLEU(language))(["a"], ["a"])
    assert f"tok:{tokenizer}|" in bleu.signature


def test_error_rates_on_trials_that_can_be_counted_by_eye():
    scores, is_target, eer = [1, 2, 3, 5, 4, 6, 7, 8], [0] * 4 + [1] * 4, metrics.EER()
    assert (eer(scores, is_target), eer.threshold) == (25, 4.5)
    assert metrics.MinDCF(0.5)(scores, is_target) == 0.25
    assert metrics.GaussianEER()([-2, 0, 0, 2], [0, 0, 1, 1]) == pytest.approx(math.erfc(2**-0.5) / 2)
    assert metrics.EER()([1, 2], [1, 1]).isnan()


def test_mel_distance_weighs_frames_alike_and_skips_padding():
    preds = torch.tensor([[[1.0, 1, 1]], [[5, 99, 99]]])
    distance = metrics.MelDistance()
    assert distance(preds, torch.zeros(2, 1, 3), lengths=[3, 1]) == 2


@pytest.mark.parametrize("count", [5, 300])
def test_the_frechet_distance_is_that_of_torchmetrics(count):
    torch.manual_seed(0)
    real, fake, extractor = (
        torch.randn(count, 12) @ torch.rand(12, 12),
        torch.randn(count, 12) + 0.3,
        torch.nn.Identity(),
    )
    extractor.num_features = 12
    both = metrics.FrechetDistance(), FrechetInceptionDistance(extractor)
    for metric in both:
        metric.update(real, real=True)
        metric.update(fake, real=False)
    assert float(both[0].compute()) == pytest.approx(float(both[1].compute()), rel=1e-4)


def test_the_inception_score_is_the_mean_over_its_splits():
    torch.manual_seed(0)
    logits, score = 3 * torch.randn(200, 7), metrics.InceptionScore()
    for first in (70, 0, 140):
        score.update(logits[first : first + 70], torch.arange(200)[first : first + 70] // 20)
    shares = logits.softmax(1).view(10, 20, 7)
    expected = (shares * (shares / shares.mean(1, keepdim=True)).log()).sum(2).mean(1).exp().mean()
    assert float(score.compute()) == pytest.approx(float(expected), rel=1e-5)
    assert 9 < metrics.InceptionScore()(99 * torch.eye(10).repeat(200, 1)) <= 10  # Classes that take turns are mixed.


@pytest.mark.parametrize("share", [0.5, 0])
def test_diversity_looks_within_classes(share):
    labels, scatter, diversity = torch.arange(100) % 2, torch.randn(100, 4), metrics.Diversity()
    diversity.update(scatter + 9 * labels[:, None], True, labels)
    diversity.update(share * scatter + labels[:, None], False, labels)
    assert float(diversity.compute()) == pytest.approx(share, abs=1e-4)
