import json
import math
import random
import re
import statistics

import numpy as np
import pytest
import torch

from lightning_models import InputError, Transformer
from lightning_models.transformer.batch import pad
from lightning_models.transformer.network.stepping import ArraySteps, Stepper
from lightning_models.transformer.search import searcher
from lightning_models.transformer.search.beam import beam_search
from lightning_models.transformer.search.constraints import Boundaries, constrained_search
from lightning_models.transformer.search.decoding import BeamRules, Decoding, Search
from lightning_models.transformer.search.sampling import sample
from lightning_models.transformer.text.vocabulary import EOS
from tests.commands import run
from tests.subclasses import WithOwnCallbacks, subclass
from tests.transformer.conftest import tiny_network


def decoding_of(networks, *args, **kwargs):
    return Decoding([*map(Stepper, networks)], *args, **kwargs)


def test_every_recorded_n_best_list_is_ours(original):
    folder, model = original
    recorded = json.loads((folder / "beams.json").read_text())
    for case in recorded["runs"]:
        settings = dict(case["settings"])
        forced = settings.pop("prefix_size")
        found = model.generate(
            [item["source"] for item in recorded["sentences"]],
            prefixes=[item["target"][:forced] for item in recorded["sentences"]],
            nbest=settings["beam"],
            **settings,
        )
        for ours, theirs in zip(found, case["nbest"], strict=True):
            assert [hypothesis.tokens for hypothesis in ours] == [hypothesis["tokens"] for hypothesis in theirs]
            for hypothesis, expected in zip(ours, theirs, strict=True):
                assert hypothesis.score == pytest.approx(expected["score"], abs=2e-5, rel=2e-6)
                assert hypothesis.positional_scores == pytest.approx(expected["positional_scores"], abs=1e-4)


def _next(networks, source, tokens):
    logits = [network(torch.tensor([source]), torch.tensor([[2, *tokens]]))[0, -1] for network in networks]
    return torch.stack(logits).softmax(1).mean(0).log()


def _plain_search(networks, source, search, prefix):
    """The rules as they are stated, for one sentence, with no cache and no batch."""
    limit = max(int(search.max_len_a * len(source) + search.max_len_b), len(prefix))
    limit = min(limit, networks[0].architecture.max_positions - 1)
    power = 0 if search.unnormalized else search.lenpen
    live, finished = [(0.0, [])], []
    for step in range(limit + 1):
        candidates = []
        for total, tokens in live:
            log_probs = _next(networks, source, tokens).tolist()
            log_probs[3] -= search.unkpen
            free = {*range(len(log_probs))} - {1} - ({2} if step < search.min_len else set())
            allowed = {2} if step == limit else {prefix[step]} if step < len(prefix) else free
            candidates += [(total + log_probs[word], [*tokens, word]) for word in allowed]
        candidates.sort(reverse=True)
        if search.beam_margin is not None and len(candidates) >= search.nbest:
            implied = [score * (step + 1) ** power for score, _ in finished[search.nbest - 1 : search.nbest]]
            mark = max([candidates[search.nbest - 1][0], *implied])
            candidates = [candidate for candidate in candidates if candidate[0] > mark - search.beam_margin]
        finished += [(total / len(path) ** power, path) for total, path in candidates[: search.beam] if path[-1] == 2]
        finished = sorted(finished if search.no_early_stop else finished[: search.beam], reverse=True)[: search.beam]
        live = [candidate for candidate in candidates if candidate[1][-1] != 2][: search.beam]
        if not live:
            break
        if len(finished) == search.beam and (not search.no_early_stop or finished[-1][0] >= live[0][0] / limit**power):
            break
    return finished[: search.nbest]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["compiled", "torch"])
@pytest.mark.parametrize("prunes", [False, True])
@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_batched_search_follows_the_rules_for_each_sentence(seed, prunes, dtype):
    draw = random.Random(seed)
    ids, beam, positions = draw.choice([5, 8, 12]), draw.randint(1, 7), draw.choice([6, 20])
    networks = [
        tiny_network(ids, seed + member, max_positions=positions, encoder_layers=1).to(dtype)
        for member in range(draw.choice([1, 1, 2]))
    ]
    search = Search(
        beam=beam,
        nbest=draw.randint(1, min(beam, 3)) if prunes else beam,
        beam_margin=draw.uniform(0.1, 2) if prunes else None,
        lenpen=draw.uniform(0, 2),
        unkpen=draw.choice([0, 1.5]),
        unnormalized=draw.random() < 0.3,
        min_len=draw.randint(0, 4),
        max_len_a=draw.choice([0, 0.7]),
        max_len_b=draw.randint(0, 6),
        no_early_stop=bool(seed % 2),
    )
    sources = [[*(draw.randrange(3, ids) for _ in range(draw.randint(0, 5))), 2] for _ in range(4)]
    prefixes = [[draw.randrange(2, ids) for _ in range(draw.choice([0, 0, 1, 3]))] for _ in sources]
    results = beam_search([decoding_of(networks, pad(sources), search, prefixes)])
    for source, prefix, found in zip(sources, prefixes, results, strict=True):
        expected = _plain_search(networks, source, search, prefix)
        assert [hypothesis.tokens for hypothesis in found] == [tokens for _, tokens in expected]
        assert [hypothesis.score for hypothesis in found] == pytest.approx([score for score, _ in expected], abs=1e-4)


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_stragglers_that_join_later_batches_get_what_they_get_alone(seed):
    draw = random.Random(seed)
    ids, beam, given = draw.choice([8, 12, 40, 40]), draw.randint(1, 9), draw.randint(0, 2)
    networks = [tiny_network(ids, seed + member, max_positions=20) for member in range(draw.choice([1, 1, 2]))]
    rules = draw.choice(["fairseq", "early", "heuristic"]), draw.choice(["scored", "forced", "cut"]), seed % 4 == 0
    search = Search(
        beam=beam,
        nbest=draw.randint(1, beam),
        min_len=draw.randint(0, 6),
        max_len_a=2,
        max_len_b=draw.randint(0, 2),
        no_early_stop=draw.random() < 0.3,
        no_repeat_ngram_size=draw.randint(1, 3) if ids == 40 else 0,
        beam_rules=BeamRules(*rules),
        beam_margin=[None, 0.3, 1.5][seed % 3],
    )

    def words(count):
        return [draw.randrange(3, ids) for _ in range(count)]

    def start(batch):
        return decoding_of(networks, pad([one for one, _ in batch]), search, [one for _, one in batch], given=given)

    batches = [
        [([*words(draw.choice([0, 1, 2, 9])), EOS], words(given + draw.choice([0, 0, 5]))) for _ in range(size)]
        for size in (6, 3, 1, 5, 4)
    ]
    alone = [beam_search([start([one])])[0] for batch in batches for one in batch]
    for found, expected in zip(beam_search(map(start, batches)), alone, strict=True):
        assert [(one.tokens, one.truncated) for one in found] == [(one.tokens, one.truncated) for one in expected]
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.score == pytest.approx(theirs.score, abs=1e-4)
            assert ours.positional_scores == pytest.approx(theirs.positional_scores, abs=1e-4)


@torch.no_grad()
def test_long_sentences_of_several_batches_share_their_steps(monkeypatch):
    network, rows = tiny_network(12, max_positions=64), []
    logits = ArraySteps.logits
    monkeypatch.setattr(ArraySteps, "logits", lambda *given: rows.append(len(given[1])) or logits(*given))
    search = Search(beam=2, min_len=60, max_len_a=2, max_len_b=0)
    batch = pad([[*[5] * 19, EOS], *[[EOS]] * 3])
    found = beam_search(decoding_of([network], batch, search) for _ in range(3))
    assert [len(best.tokens) for (best,) in found] == [41, 3, 3, 3] * 3
    assert 41 <= len(rows) < 2 * 41


@torch.no_grad()
def test_a_margin_takes_rows_from_the_decoder(monkeypatch):
    network, rows, logits = tiny_network(40), [], ArraySteps.logits
    monkeypatch.setattr(ArraySteps, "logits", lambda *given: rows.append(len(given[1])) or logits(*given))

    def searched(**settings):
        rows.clear()
        found = beam_search([decoding_of([network], pad([[5, 6, EOS], [7, EOS]]), Search(max_len_b=4, **settings))])
        return [best.tokens for (best,) in found], sum(rows)

    assert searched(beam_margin=1e-6) == searched(beam=1)
    assert searched(beam_margin=1e3) == searched()
    assert searched(beam=1)[1] < searched(beam_margin=0.5)[1] < searched()[1]


def test_searching_on_finds_better_hypotheses_and_no_worse(nvidia_folder, nvidia_model):
    sources = [item["source"] for item in json.loads((nvidia_folder / "beams.json").read_text())["sentences"]]
    early, late = (nvidia_model.generate(sources, nbest=4, no_early_stop=switch) for switch in (False, True))
    gains = [
        new.score - old.score
        for one, other in zip(early, late, strict=True)
        for old, new in zip(one, other, strict=True)
    ]
    assert min(gains) > -1e-5 and max(gains) > 0.01


@pytest.mark.parametrize(("topk", "temperature"), [(None, 1.0), (3, 1.0), (None, 0.5), (4, 3.0)])
@torch.no_grad()
def test_samples_follow_the_distribution_and_carry_their_true_scores(topk, temperature):
    network, count = tiny_network(9), 1000
    settings = {"sampling_topk": topk, "sampling_temperature": temperature, "max_len_a": 0, "max_len_b": 2}
    search = Search(count, count, min_len=0, sampling=True, **settings)
    (found,) = sample(decoding_of([network], pad([[5, 6, 2]]), search, [[7]]))
    log_probs = _next([network], [5, 6, 2], [7])
    allowed = log_probs[2:].topk(topk or 7).indices + 2
    expected = torch.zeros(9).index_put((allowed,), (log_probs[allowed] / temperature).softmax(0))
    drawn = torch.tensor([hypothesis.tokens[1] for hypothesis in found])
    assert {hypothesis.tokens[0] for hypothesis in found} == {7} and set(drawn.tolist()) <= set(allowed.tolist())
    torch.testing.assert_close(drawn.bincount(minlength=9) / count, expected, atol=0.05, rtol=0)
    torch.testing.assert_close(
        torch.tensor([hypothesis.positional_scores[1] for hypothesis in found]), log_probs[drawn]
    )


@torch.no_grad()
def test_the_nucleus_is_the_fewest_tokens_that_reach_the_share():
    network = tiny_network(9)
    search = Search(500, 500, min_len=0, max_len_a=0, max_len_b=1, sampling=True, sampling_topp=0.6)
    (found,) = sample(decoding_of([network], pad([[5, 6, 2]]), search))
    shares, tokens = _next([network], [5, 6, 2], [])[2:].softmax(0).sort(descending=True)
    count = int((shares.cumsum(0) < 0.6).sum()) + 1
    assert {hypothesis.tokens[0] for hypothesis in found} == set((tokens[:count] + 2).tolist()) and 1 < count < 7


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("method", [lambda decoding: beam_search([decoding]), sample], ids=["beam", "sample"])
@torch.no_grad()
def test_no_ngram_comes_twice(size, method):
    def repeats(banned):
        settings = {"sampling": method is sample, "no_repeat_ngram_size": banned}
        search = Search(8, 8, min_len=12, max_len_a=0, max_len_b=12, **settings)
        found = method(decoding_of([tiny_network(17 if size == 1 else 8)], pad([[5, 6, 2], [4, 2]]), search))
        runs = [list(zip(*(one.tokens[n:] for n in range(size)), strict=False)) for own in found for one in own]
        return any(len(set(own)) < len(own) for own in runs)

    assert repeats(0) and not repeats(size)


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_a_constrained_search_holds_every_phrase_with_true_scores_in_any_batch(seed):
    draw, network = random.Random(seed), tiny_network(12, seed).double()
    search = Search(beam=draw.randint(2, 6), nbest=2, max_len_a=0, max_len_b=draw.randint(0, 6))
    sources = [[*draw.choices(range(4, 12), k=draw.randint(1, 5)), 2] for _ in range(3)]
    phrases = [
        [tuple(draw.choices(range(4, 12), k=draw.randint(1, 3))) for _ in range(draw.randint(1, 3))] for _ in sources
    ]

    def searched(rows):
        room = [sum(map(len, phrases[row])) for row in rows]
        decoding = decoding_of([network], pad([sources[row] for row in rows]), search, room=room)
        return constrained_search(
            decoding, [phrases[row] for row in rows], Boundaries(torch.zeros(12, dtype=bool), {}, {})
        )

    for row, found in enumerate(searched(range(3))):
        assert found and [one.tokens for one in found] == [one.tokens for one in searched([row])[0]]
        for one in found:
            text = "".join(map(chr, one.tokens))
            assert all(text.count("".join(map(chr, phrase))) >= phrases[row].count(phrase) for phrase in phrases[row])
            true = [float(_next([network], sources[row], one.tokens[:n])[x]) for n, x in enumerate(one.tokens)]
            assert one.score == pytest.approx(statistics.mean(true), abs=1e-4)


def test_a_sample_follows_from_its_source_and_the_seed_alone(fairseq_folder, fairseq_model):
    lines = (fairseq_folder / "text/valid.raw.en").read_text().splitlines()[:8]
    settings, state = {"sampling": True, "beam": 2, "sampling_topk": 20}, torch.get_rng_state()
    together = fairseq_model.translate(lines, **settings)
    assert together == [fairseq_model.translate([line], **settings)[0] for line in lines]
    assert together != fairseq_model.translate(lines, **settings, sampling_seed=1)
    assert fairseq_model.translate(lines, **settings | {"sampling_topk": 1}) == fairseq_model.translate(lines, beam=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_translations_begin_with_their_prefixes(original):
    _, model = original
    found = model.translate(["A dog runs.", "", "A dog runs."], prefixes=["Zwei kleine", "", ""])
    assert found[0].startswith("Zwei kleine") and found[1:] == ["", *model.translate(["A dog runs."])]


@pytest.mark.slow
def test_an_ensemble_takes_models_or_files_and_stays_out_of_checkpoints(fairseq_folder, fairseq_model, nvidia_model):
    other = Transformer.from_original(fairseq_folder / "checkpoint.pt")
    other.network.decoder.layers[0].feed_forward.contract.weight.data.mul_(-1)
    other.save_checkpoint("other.ckpt")
    fairseq_model.save_checkpoint("one.ckpt")
    lines = (fairseq_folder / "text/valid.raw.en").read_text().splitlines()[:6]
    together = fairseq_model.translate(lines, ensemble=[other])
    assert together not in (fairseq_model.translate(lines), other.translate(lines))
    flags = ["--ckpt_path", "one.ckpt", "--model.ensemble", "[other.ckpt]"]
    result = run("predict", *flags, "--input", "-", "--output", "-", stdin="\n".join(lines).encode()).succeeded()
    assert result.out.splitlines() == together
    assert re.search(r"Translated \d+ sentences .* sentences/s, .* tokens/s", result.err)
    Transformer.load_from_checkpoint("one.ckpt", ensemble=["other.ckpt"]).save_checkpoint("again.ckpt")
    assert Transformer.load_from_checkpoint("again.ckpt").translate(lines) == fairseq_model.translate(lines)
    with pytest.raises(InputError, match=r"ensemble\[0\]"):
        fairseq_model.translate(lines, ensemble=[nvidia_model])
    subclass(WithOwnCallbacks, "transformer").load_from_checkpoint("other.ckpt").save_checkpoint("own.ckpt")
    with pytest.raises(InputError, match="WithOwnCallbacks"):
        fairseq_model.translate(lines, ensemble=["own.ckpt"])


def test_translate_takes_raw_text(fairseq_model):
    german = fairseq_model.translate(["", "A group of men are loading cotton onto a truck", " "], lenpen=0.6)
    assert german == ["", "Eine Gruppe von Männern schneidt auf einer Kunstück.", ""]
    assert fairseq_model.translate([]) == []
    assert fairseq_model.translate(np.array(["A dog."])) == fairseq_model.translate("A dog.")


def test_the_limit_grows_with_the_source_and_lines_that_reach_it_are_named(fairseq_model, messages):
    short, long = fairseq_model.generate([np.array([7, 2]), torch.tensor([7] * 9 + [2])], min_len=999, beam=1)
    assert (len(short[0].tokens), len(long[0].tokens)) == (2 * 2 + 30 + 1, 2 * 10 + 30 + 1)
    fairseq_model.translate(["", "A man sleeping in a green room."], max_len_a=0, max_len_b=3)
    assert "lines 2" in messages[-1] and "max_len_b" in messages[-1]


def test_a_line_longer_than_the_model_takes_is_translated_in_parts(fairseq_folder, messages):
    model = Transformer.from_original(fairseq_folder / "checkpoint.pt", max_positions=20)
    sentences = ["A man is sleeping.", "Two dogs are playing.", "A woman is reading a book."] * 2
    assert model.translate([" ".join(sentences)], split_sentences=False) == [" ".join(model.translate(sentences))]
    assert any("max_positions" in message and message.endswith(" 1.") for message in messages)
    assert len(model.translate(["dog " * 50])) == 1


@pytest.mark.parametrize(
    ("sources", "settings", "words"),
    [
        ([[7, 8]], {}, "</s>"),
        ([[704, 2]], {}, "703"),
        (["A dog."], {}, "translate"),
        ([[7] * 1024 + [2]], {}, "1,025"),
        ([[7, 2]], {"nbest": 5}, "nbest.*beam"),
        ([[7, 2]], {"beams": 2}, r"beams.*\bbeam\b"),
        ([[7, 2]], {"lenpen": math.nan}, "lenpen"),
        ([[7, 2]], {"sampling_topk": 5}, "sampling_topk"),
        ([[7, 2]], {"prefixes": [[7], [8]]}, "1.*2.*prefixes"),
        ([[7, 2]], {"prefixes": [[704]]}, r"prefixes\[0\]"),
    ],
)
def test_bad_requests_are_refused(fairseq_model, sources, settings, words):
    with pytest.raises(InputError, match=words):
        fairseq_model.generate(sources, **settings)


@pytest.mark.slow
def test_sampling_from_an_ensemble_after_a_prefix_is_the_same_on_an_npu(fairseq_folder, fairseq_model, tmp_path):
    fairseq_model.save_checkpoint("one.ckpt")
    data = ["--data.data_dir", fairseq_folder / "mmap", "--data.test_subset=valid", "--save_predictions=true"]
    search = ["sampling=true", "sampling_topk=3", "prefix_size=2", "ensemble=[one.ckpt]", "beam=1", "max_len_a=0"]
    for device in ("cpu", "simulated"):
        flags = [*data, *(f"--model.{setting}" for setting in search), "--trainer.default_root_dir", device]
        run("test", "--ckpt_path", "one.ckpt", *flags, device=device).succeeded()
    assert (tmp_path / "cpu/predictions/test.txt").read_text() == (
        tmp_path / "simulated/predictions/test.txt"
    ).read_text()


def test_int8_nearly_follows_float32_whatever_shares_the_batch(fairseq_model):
    torch.manual_seed(0)
    ids = len(fairseq_model.vocabulary.source_symbols)
    sources = [[*torch.randint(4, ids, (length,)).tolist(), EOS] for length in range(2, 12)]
    exact, rounded = (fairseq_model.generate(sources, int8=int8, max_len_b=4) for int8 in (False, True))
    assert 0 < statistics.median(abs(a[0].score - b[0].score) for a, b in zip(exact, rounded, strict=True)) < 0.05
    assert fairseq_model.generate(sources[3:4], int8=True, max_len_b=4)[0][0].tokens == rounded[3][0].tokens


@pytest.mark.parametrize("settings", [{}, {"sampling": True}, {"int8": True}])
def test_batches_side_by_side_find_what_one_batch_finds(fairseq_model, two_threads, monkeypatch, settings):
    torch.manual_seed(0)
    ids = len(fairseq_model.vocabulary.source_symbols)
    sources = [[*torch.randint(4, ids, (length,)).tolist(), EOS] for length in torch.randint(1, 12, (20,)).tolist()]
    options = {"prefixes": [[4 + number] * (number % 2) for number in range(20)], "max_len_b": 4, **settings}
    together = fairseq_model.generate(sources, **options)
    monkeypatch.setattr(searcher, "_TOKENS_PER_BATCH", 200)
    apart = fairseq_model.generate(sources, **options)
    assert [found[0].tokens for found in apart] == [found[0].tokens for found in together]
