import json
import math
import random

import numpy as np
import pytest
import torch

from lightning_models import InputError, Transformer
from lightning_models.transformer.batch import pad
from lightning_models.transformer.search import Search, beam_search
from tests.transformer.conftest import tiny_network


@pytest.mark.parametrize("name", ["greedy", "beam4_lenpen0.6", "beam5_unkpen_minlen", "beam4_max_len"])
def test_n_best_lists_are_fairseqs(fairseq_folder, fairseq_model, name):
    recorded = json.loads((fairseq_folder / "beams.json").read_text())
    (run,) = (run for run in recorded["runs"] if run["name"] == name)
    settings = {key: value for key, value in run["settings"].items() if key != "prefix_size"}
    found = fairseq_model.generate(
        [item["source"] for item in recorded["sentences"]], nbest=settings["beam"], **settings
    )
    for ours, theirs in zip(found, run["nbest"], strict=True):
        assert [hypothesis.tokens for hypothesis in ours] == [hypothesis["tokens"] for hypothesis in theirs]
        for hypothesis, expected in zip(ours, theirs, strict=True):
            assert hypothesis.score == pytest.approx(expected["score"], abs=2e-5)
            assert hypothesis.positional_scores == pytest.approx(expected["positional_scores"], abs=1e-4)


def _plain_search(network, source, search):
    """The rules as they are stated, for one sentence, with no cache and no batch."""
    limit = min(int(search.max_len_a * len(source) + search.max_len_b), network.architecture.max_positions - 1)
    live, finished = [(0.0, [])], []
    for step in range(limit + 1):
        candidates = []
        for total, tokens in live:
            log_probs = network(torch.tensor([source]), torch.tensor([[2, *tokens]]))[0, -1].log_softmax(0).tolist()
            log_probs[3] -= search.unkpen
            allowed = {2} if step == limit else {*range(len(log_probs))} - {1} - ({2} if step < search.min_len else {1})
            candidates += [(total + log_probs[word], [*tokens, word]) for word in allowed]
        candidates.sort(reverse=True)
        finished += [candidate for candidate in candidates[: search.beam] if candidate[1][-1] == 2]
        live = [candidate for candidate in candidates if candidate[1][-1] != 2][: search.beam]
        if len(finished) >= search.beam:
            break
    divisor = 0 if search.unnormalized else search.lenpen
    return sorted(((total / len(tokens) ** divisor, tokens) for total, tokens in finished[: search.beam]), reverse=True)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_batched_search_follows_the_rules_for_each_sentence(seed):
    draw = random.Random(seed)
    ids, beam = draw.choice([5, 8, 12]), draw.randint(1, 7)
    network = tiny_network(ids, seed, max_positions=draw.choice([6, 20]), encoder_layers=1).double()
    search = Search(
        beam=beam,
        nbest=beam,
        lenpen=draw.uniform(0, 2),
        unkpen=draw.choice([0, 1.5]),
        unnormalized=draw.random() < 0.3,
        min_len=draw.randint(0, 4),
        max_len_a=draw.choice([0, 0.7]),
        max_len_b=draw.randint(0, 6),
    )
    sources = [[*(draw.randrange(3, ids) for _ in range(draw.randint(0, 5))), 2] for _ in range(4)]
    for source, found in zip(sources, beam_search(network, pad(sources), search), strict=True):
        expected = _plain_search(network, source, search)
        assert [hypothesis.tokens for hypothesis in found] == [tokens for _, tokens in expected]
        assert [hypothesis.score for hypothesis in found] == pytest.approx([score for score, _ in expected], abs=1e-4)


def test_translate_takes_raw_text(fairseq_model):
    german = fairseq_model.translate(["", "A group of men are loading cotton onto a truck", " "], lenpen=0.6)
    assert german == ["", "Eine Gruppe von Männern schneidt auf einer Kunstück.", ""]
    assert fairseq_model.translate([]) == []
    assert fairseq_model.translate(np.array(["A dog."])) == fairseq_model.translate("A dog.")


def test_the_limit_grows_with_the_source_and_lines_that_reach_it_are_named(fairseq_model, messages):
    short, long = fairseq_model.generate([np.array([7, 2]), torch.tensor([7] * 9 + [2])], min_len=999, beam=1)
    assert (len(short[0].tokens), len(long[0].tokens)) == (2 * 2 + 30 + 1, 2 * 10 + 30 + 1)
    fairseq_model.translate(["", "A man sleeping in a green room."], max_len_a=0, max_len_b=3)
    assert "1 of 2 translations reached the length limit (lines 2)" in messages[-1]


def test_a_line_longer_than_the_model_takes_is_translated_in_parts(fairseq_folder, messages):
    model = Transformer.from_original(fairseq_folder / "checkpoint.pt", max_positions=20)
    sentences = ["A man is sleeping.", "Two dogs are playing.", "A woman is reading a book."] * 2
    assert model.translate([" ".join(sentences)]) == [" ".join(model.translate(sentences))]
    assert any("translated in parts: 1" in message for message in messages)
    assert len(model.translate(["dog " * 50])) == 1


@pytest.mark.parametrize(
    ("sources", "settings", "words"),
    [
        ([[7, 8]], {}, "must end in </s>"),
        ([[704, 2]], {}, "outside 0 to 703"),
        (["A dog."], {}, "use `translate`"),
        ([[7] * 1024 + [2]], {}, "1,025 ids"),
        ([[7, 2]], {"nbest": 5}, "cannot exceed beam"),
        ([[7, 2]], {"beams": 2}, "Did you mean beam"),
        ([[7, 2]], {"lenpen": math.nan}, "lenpen"),
    ],
)
def test_bad_requests_are_refused(fairseq_model, sources, settings, words):
    with pytest.raises(InputError, match=words):
        fairseq_model.generate(sources, **settings)
