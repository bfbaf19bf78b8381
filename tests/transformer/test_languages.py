"""Language codes and tokens, and NLLB's tokenizer without Transformers, which holds `tokenizers` back."""

from dataclasses import replace
from pathlib import Path

import pytest

from lightning_models import InputError, Transformer
from lightning_models.transformer import learn_vocabulary
from lightning_models.transformer.text.directions import Direction, Directions
from tests.commands import run
from tests.transformer.conftest import TINY
from tests.transformer.published import ENGLISH, nllb_by_hand

_NLLB = "eng_Latn deu_Latn srp_Cyrl zho_Hans zho_Hant kor_Hang pes_Arab prs_Arab por_Latn"


@pytest.fixture(scope="module")
def plain():
    return learn_vocabulary(ENGLISH, 60)


def _with_tokens(plain, codes, sides=("source",)):
    tokens = {code: f">>{code}<<" for code in codes.split()}
    return replace(plain.with_tags(tokens.values()), language_symbols=dict.fromkeys(sides, tokens))


@pytest.mark.parametrize(
    ("codes", "meanings"),
    [
        ("por pob spa", {"pt-BR": "pob", "pt_br": "pob", "pt": "por", "pt-PT": "por", "es-419": "spa"}),
        ("pt_br es es_MX", {"pt-BR": "pt_br", "pt": "pt_br", "pt-PT": None, "es-MX": "es_MX", "spa": "es"}),
        ("cmn_Hans cmn_Hant yue", {"zh-TW": "cmn_Hant", "zh-CN": "cmn_Hans", "zh": None}),
        ("srp_Cyrl srp_Latn", {"sr-Latn-RS": "srp_Latn", "sr@latin": "srp_Latn", "sr-RS": "srp_Cyrl", "sr": None}),
        ("zh sr", {"zh-Hans": "zh", "zh-CN": "zh", "zh-TW": None, "zh-Hant": None, "sr-Latn": None}),
        (_NLLB, {"sr-Latn": None, "sr": "srp_Cyrl", "zh-HK": "zho_Hant", "zh-Hans-HK": "zho_Hans", "zh-CHT": None}),
        (_NLLB, {"de-AT": "deu_Latn", "ko-KR": "kor_Hang", "fa": "pes_Arab", "fa-AF": "prs_Arab", "pt-BR": "por_Latn"}),
    ],
)
def test_a_code_finds_the_token_of_its_script_and_region_or_none(plain, codes, meanings):
    for sides in (["source"], ["source", "target"]):
        directions = Directions(_with_tokens(plain, f"en {codes}", sides), [Direction("en", "mul")])
        for code, meant in meanings.items():
            direction = directions.choose(Direction(target_lang=code))
            if meant is None:
                with pytest.raises(InputError, match=f"target_lang '{code}'"):
                    directions.vocabulary_for(direction)
            else:
                (start,) = directions.vocabulary_for(direction).starts[sides[-1]]
                assert directions.vocabulary.source_symbols[start] == f">>{meant}<<"


def test_a_model_writes_the_scripts_and_regions_that_it_was_trained_in(plain):
    trained = [Direction("en", "zh-CN", "cn"), Direction("en", "zh-TW", "tw"), Direction("en", "pt-BR", "br")]
    directions = Directions(plain.with_tags(["<cn>", "<tw>", "<br>"]), trained)
    codes = ("zh", "zh-TW", "zh-Hant", "pt")
    assert [directions.choose(Direction("en-GB", code)).tag for code in codes] == ["cn", "tw", "tw", "br"]
    with pytest.raises(InputError, match="pt-PT"):
        directions.choose(Direction("en", "pt-PT"))
    tuned = Directions(_with_tokens(plain, _NLLB, ["source", "target"]), [Direction("en", "sr-Latn")])
    (start,) = tuned.vocabulary_for(tuned.trained[0]).starts["target"]
    assert tuned.vocabulary.target_symbols[start] == ">>srp_Cyrl<<"


@pytest.mark.slow
def test_a_typed_token_is_understood_or_refused_and_never_text(plain):
    model = Transformer(**TINY, vocabulary=_with_tokens(plain, "por pob"), max_len_b=3, max_len_a=0)
    typed = [model.translate_nbest(f">>{code}<< A man") for code in ("pt_BR", "pob", "por")]
    assert typed[0] == typed[1] != typed[2]
    assert model.score_pairs(">>pt-BR<< A man", "A") == model.score_pairs(">>pob<< A man", "A")
    for line in (">>fra<< A man", ">>Portuguese<< A man", "A man"):
        with pytest.raises(InputError, match=">>por<<"):
            model.translate(line)
    model.save_checkpoint("model.ckpt")
    Path("in").write_text(">>por<< A man\n>>xx<< A man\n")
    run("predict", "--ckpt_path=model.ckpt", "--input=in", "--output=out").refused("line 2", ">>xx<<")


def test_a_typed_token_must_be_the_target_of_a_marian_model_for_one(plain):
    directions = Directions(replace(plain, target_sentencepiece=plain.sentencepiece), [usual := Direction("en", "de")])
    assert directions.of_line(usual, ">>deu<< A man") == (usual, "A man")
    assert directions.of_line(usual, ">>No<< he said") == (usual, ">>No<< he said")
    with pytest.raises(InputError, match="fra"):
        directions.of_line(usual, ">>fra<< A man")


@pytest.mark.heavy
def test_an_nllb_folder_is_split_by_its_tokenizer_json(tmp_path):
    nllb_by_hand(tmp_path)
    model = Transformer.from_original(tmp_path, target_lang="de")
    (ids,) = model.vocabulary.encode(["ab  ａb </s> ☃"], "source")
    pieces = ["eng_Latn", "▁ab", "▁ab", "▁", "<", "/", "s", ">", "▁", "<unk>", "</s>"]
    assert [model.vocabulary.source_symbols[index] for index in ids] == pieces
    assert len(model.translate(["ab ba"], max_len_b=2)) == 1
