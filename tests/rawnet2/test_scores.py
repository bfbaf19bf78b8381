import numpy as np
import pytest
from safetensors.numpy import load_file

from lightning_models.metrics.verification import ErrorCurve
from lightning_models.rawnet2.scoring import cosine as cosines
from lightning_models.rawnet2.scoring.scorer import Scorer, Scoring, describe_speakers


def test_error_rates_are_the_originals_and_wespeakers(reference):
    case = load_file(reference / "parity/rawnet2/case.safetensors")
    curve, tied = (ErrorCurve.of(case[name], case["targets"] == 1) for name in ("scores", "tied_scores"))
    ours = [curve.equal_error()[0], tied.equal_error()[0], curve.min_dcf(0.01), curve.min_dcf(0.05)]
    assert ours == pytest.approx([float(case[n]) for n in ("eer", "tied_eer", "min_dcf_p01", "min_dcf_p05")], abs=1e-6)


def test_the_threshold_gives_equal_errors_and_halves_a_clean_gap():
    random = np.random.default_rng(0)
    is_target = random.random(4000) < 0.3
    scores = random.normal(2 * is_target)
    rate, threshold = ErrorCurve.of(scores, is_target).equal_error()
    errors = [(scores[is_target] < threshold).mean(), (scores[~is_target] >= threshold).mean()]
    assert errors == pytest.approx([rate, rate], abs=2e-3)
    assert ErrorCurve.of(np.array([0.0, 0.2, 0.8]), np.array([False, False, True])).equal_error() == (0, 0.5)
    assert ErrorCurve.of(np.ones(4), np.arange(4) < 1).equal_error()[0] == 0.5


@pytest.mark.parametrize("whitening", [None, 0.1])
def test_scores_follow_the_plain_formulas(monkeypatch, whitening):
    monkeypatch.setattr(cosines, "_CACHED_VALUES", 20)
    random = np.random.default_rng(0)
    training, speakers = random.normal(1, [1, 2, 3, 4], (60, 4)).astype(np.float32), np.arange(60) % 12
    embeddings, pairs = random.normal(1, 2, (40, 4)).astype(np.float32), random.integers(40, size=(30, 2))
    means = np.stack([training[speakers == speaker].mean(0) for speaker in range(12)])
    within, matrix = np.cov((training - means[speakers]).T, bias=True), np.eye(4)
    learnt = describe_speakers(training[:, None], speakers)
    np.testing.assert_allclose(np.cov(learnt["cohort"].T), within, atol=0.15 * np.trace(within) / 4)
    if whitening:
        matrix = np.linalg.cholesky(np.linalg.inv(within + whitening * np.trace(within) / 4 * np.eye(4)))

    def cosine(a, b, is_centred=True):
        a, b = ((x - is_centred * training.mean(0)) @ matrix for x in (a, b))
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def z_score(score, side):
        closest = sorted(cosine(side, row) for row in learnt["cohort"].numpy())[-300:]
        return (score - np.mean(closest)) / np.std(closest)

    plain = [cosine(a, b, whitening is not None) for a, b in embeddings[pairs]]
    normalised = [(z_score(cosine(a, b), a) + z_score(cosine(a, b), b)) / 2 for a, b in embeddings[pairs]]
    for top, expected in ((None, plain), (300, normalised)):
        scorer = Scorer(Scoring(whitening, top), learnt)
        np.testing.assert_allclose(scorer.scores(scorer.finish(embeddings), pairs), expected, atol=1e-3)


def test_a_shared_channel_does_not_raise_strangers_scores():
    random = np.random.default_rng(0)
    channels = np.stack([np.zeros(32), random.normal(0, 1, 32)])
    known = random.normal(size=(100, 1, 32)).repeat(2, 0) + channels + random.normal(0, 0.3, (200, 2, 32))
    scorer = Scorer(Scoring(as_norm=50), describe_speakers(known, np.arange(200) // 2))
    pairs = np.arange(400).reshape(-1, 2)
    strangers = random.normal(size=(400, 32)).astype(np.float32) + channels[1] / 2
    alone, shared = (scorer.scores(strangers + side * channels[1] / 2, pairs).mean() for side in (-1, 1))
    assert abs(shared - alone) < 0.5
