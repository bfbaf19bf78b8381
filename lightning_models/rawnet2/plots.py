"""The DET curve and the score histograms."""

from statistics import NormalDist

import numpy as np

from lightning_models.metrics.verification import ErrorCurve

_TICKS = (0.1, 1, 5, 20, 50)
_POINTS = 2000


def _probit(rates: np.ndarray) -> list[float]:
    return [NormalDist().inv_cdf(rate) for rate in np.clip(rates, 1e-5, 1 - 1e-5)]


def draw_errors(scores: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # Slow to import.
    from matplotlib.figure import Figure

    curve, figure = ErrorCurve.of(scores, is_target), Figure((10, 4.5), dpi=90)
    rate, threshold = curve.equal_error()
    det, histograms = figure.add_axes((0.07, 0.12, 0.38, 0.8)), figure.add_axes((0.55, 0.12, 0.42, 0.8))
    shown = np.unique(np.linspace(0, len(curve.misses) - 1, _POINTS).astype(int))
    det.plot(_probit(curve.false_accepts[shown]), _probit(curve.misses[shown]))
    det.plot(*[_probit(np.array([rate]))] * 2, "ko")
    ticks, labels, limits = _probit(np.array(_TICKS) / 100), list(map(str, _TICKS)), _probit(np.array([5e-4, 0.7]))
    det.set(title=f"DET curve, EER {rate:.2%}", xlabel="False accepts, %", ylabel="Misses, %", xlim=limits, ylim=limits)
    det.set_xticks(ticks, labels)
    det.set_yticks(ticks, labels)
    det.grid(alpha=0.3)
    edges = np.histogram_bin_edges(scores.astype(np.float64), 50)
    for label, kind in (("different speakers", scores[~is_target]), ("same speaker", scores[is_target])):
        histograms.stairs(np.histogram(kind, edges)[0] / len(kind), edges, fill=True, alpha=0.6, label=label)
    histograms.axvline(threshold, color="black", linestyle="--", label=f"equal errors at {threshold:.3f}")
    histograms.set(title="Scores", xlabel="Score", ylabel="Share of the trials")
    histograms.legend(loc="upper left")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
