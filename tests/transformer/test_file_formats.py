"""Markdown, HTML, subtitles and catalogues keep their structure."""

import random
import re
from pathlib import Path

import polib
import pytest
from lxml import html
from markdown_it import MarkdownIt

from lightning_models import InputError
from lightning_models.transformer.documents.formats import parse
from lightning_models.transformer.search.searcher import Searcher, Translation
from tests.commands import ROOT, run
from tests.forms import as_po

# Each sample has `dog` where there is text to translate, and `cat` where there is none.
MARKDOWN = """\
---
title: cat
---
# A dog {#cat}

A **big dog** with `cat` runs [to the dog](https://cat.org/a_b "cat") and
sits, as <span translate="no">cat</span> and <kbd>cat</kbd> do, &lt;dog&gt; or max\\_dog.[^1]

Another dog
-----------

- [ ] A dog ![cat](cat.png)
  * A _dog_ that is
    wrapped, see <https://cat.org> and [the dog][cat].

1) A dog\\
   and a dog

> [!NOTE]
> A dog
> runs $cat$.

```cat
cat = 1
```

    cat

| dog | The dog \\| more |
|:--|--:|
| `cat` | A dog |

<!-- cat -->
<div translate="no">

cat

</div>
<p align="cat">A <b>dog</b></p>

$$
cat
$$

[^1]: A dog.

[cat]: https://cat.org
"""
HTML = """\
<!DOCTYPE html>
<HTML lang=en><head><title>A dog</title>
<style>p { cat: 1 }</style><script>if (a < b) cat("<p>cat</p>")</script></head>
<body><!-- cat --><nav><a href="cat">A dog</a> | <a href='cat'>The dog</a></nav>
<p class=cat>A <B>big dog</B> &amp; a <code>cat</code> run <!-- cat -->to
   the <a href="?cat&amp;b">dog</a>.<br>A dog <img alt="cat"> &lt;sits&gt;.
<p translate=no>cat <span translate=yes>dog</span>
<p>The <span class="notranslate"><i>cat</i></span> and a dog
<ul><li>A dog<li translate="no">cat<li><em>dog</em></ul>
<pre>cat
  <b>cat</b></pre><textarea>cat</textarea><![cat]>
</body></HTML>"""
SRT = """\
1
00:00:01,000 --> 00:00:02,000
{\\an8}<i>A dog runs
to the dog.</i>

7
00:00:03,000 --> 00:00:04,000 X1:cat
- A dog?
- The dog!

8
00:00:05,000 --> 00:00:06,000
A dog runs,
9
00:00:06,000 --> 00:00:07,000
and the dog sits.
"""
VTT = """\
WEBVTT cat

NOTE cat
cat

STYLE
::cue { cat: 1 }

cat
00:01.000 --> 00:02.000 align:cat line:0
<v cat>A dog <00:01.500><c.cat>&amp; a dog</c>
"""
PO = as_po(
    [("cat", "cat")],
    more='# cat\n#, c-format\nmsgctxt "cat"\nmsgid ""\n"  -x   A \\"dog\\" of %s runs to\\n"\n"the dog.\\nA dog\\n"\n'
    'msgstr ""\n\n'
    'msgid "%d dog"\nmsgid_plural "%d dog more"\nmsgstr[0] ""\nmsgstr[1] ""\n\n#~ msgid "cat"\n#~ msgstr ""\n',
)
SAMPLES = {"markdown": MARKDOWN, "html": HTML, "srt": SRT, "vtt": VTT, "po": PO}


def translated(text, format, change=lambda text: text.replace("dog", "Kuh").replace("cat", "Lost")):
    document = parse(text, format)
    return document.written([*map(change, document.texts)])


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("format", ["markdown", "html", "srt", "vtt"])
def test_only_the_text_changes(format, line_end):
    text = "\ufeff" + SAMPLES[format].replace("\n", line_end)
    assert translated(text, format) == text.replace("dog", "Kuh")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_an_empty_msgstr_is_filled(line_end):
    found = translated(PO.replace("\n", line_end), "po")
    own, wrapped, counted, obsolete = polib.pofile(found)
    assert own.msgstr == "cat" and not obsolete.msgstr and wrapped.msgstr == wrapped.msgid.replace("dog", "Kuh")
    assert counted.msgstr_plural == {0: "%d Kuh", 1: "%d Kuh more"}
    assert re.sub(r'(?m)^(msgstr\S*) ".*Kuh.*"', r'\1 ""', found) == PO.replace("\n", line_end)


@pytest.mark.parametrize(
    ("format", "sentences"),
    [
        ("markdown", ["that is wrapped", "A dog runs"]),
        ("html", ["to the"]),
        ("srt", ["A dog runs to the dog.", "A dog runs, and the dog sits."]),
        ("po", ["runs to the dog."]),
    ],
)
def test_a_wrapped_sentence_is_one_text(format, sentences):
    assert all(any(part in text for text in parse(SAMPLES[format], format).texts) for part in sentences)


def test_a_menus_links_and_a_cues_speakers_are_apart():
    assert parse(HTML, "html").texts[1:3] == ["A dog", "The dog"] and "- A dog?" in parse(SRT, "srt").texts


def test_a_translation_cannot_change_the_structure():
    assert translated("See [the dog].\n\n[the dog]: u", "markdown").startswith("See [the Kuh][the dog].")
    assert translated("May 3", "markdown", lambda _: "3. Mai") == "3\\. Mai"
    assert translated("|dog|\n|-|\n", "markdown", lambda _: "a|b") == "|a\\|b|\n|-|\n"
    assert translated("<p>dog</p>", "html", lambda _: "<i> & b") == "<p>&lt;i&gt; &amp; b</p>"
    cues = translated(SRT, "srt", lambda _: "Wort").split("-->")[1:]
    assert all(cue.splitlines()[1].strip() for cue in cues)


def _outline(text):
    tokens = MarkdownIt().enable("table").parse(text)
    inner = [one for token in tokens for one in token.children or [token]]
    return [
        (x.type, x.attrs, "" if x.type == "text" else x.content) for x in inner if x.type not in ("text", "softbreak")
    ]


@pytest.mark.parametrize("page", ["README.md", "docs/reference/text-formats.md", "docs/translating.md"])
def test_this_manual_keeps_its_outline(page):
    text = (ROOT / page).read_text()
    found = translated(text, "markdown", lambda words: re.sub(r"\b[a-z]{3,}\b", "Wörter", words))
    assert _outline(found) == _outline(text) and found.count("Wörter") > len(text.split()) / 4


@pytest.mark.parametrize("format", SAMPLES)
def test_any_damaged_file_comes_back_the_same_or_is_refused(format):
    draw = random.Random(0)
    for _ in range(200):
        characters = list(SAMPLES[format])
        for _ in range(draw.randint(1, 8)):
            place = draw.randrange(len(characters))
            characters[place : place + draw.choice([0, 1, 9])] = draw.choice(["", *'\n\r\t <>[]|*`"&\\', "\n\n", "ü"])
        text = "".join(characters)
        try:
            assert translated(text, format, str) == text
        except InputError:
            continue
        assert translated(text, format).count("Kuh") >= sum(x.count("dog") for x in parse(text, format).texts)


@pytest.mark.parametrize("format", SAMPLES)
def test_a_model_that_copies_gives_the_file_back(fairseq_model, monkeypatch, format):
    def copy(searcher, sources, prefixes=None):
        return [[Translation(searcher.vocabulary.decode(ids, "source"))] for ids in sources]

    monkeypatch.setattr(Searcher, "translate", copy)
    text = SAMPLES[format].replace("A dog", "A Big Dog’s\u00a0CAFÉ") + "\n"
    assert fairseq_model.translate_document(text, format) == text


@pytest.mark.slow
def test_predict_goes_by_the_ending_and_keeps_the_encoding(fairseq_model):
    fairseq_model.save_checkpoint("model.ckpt")
    text, command = HTML.replace("A dog", "A man"), ("predict", "--ckpt_path=model.ckpt")
    Path("page.HTM").write_text(text, "utf-16")
    run(*command, "--input=page.HTM", "--output=out.html").succeeded()
    found = Path("out.html").read_text("utf-16")
    assert found == fairseq_model.translate_document(text, "html") and "Ein Mann" in found
    assert sorted(str(x.tag) for x in html.fromstring(found).iter()) == sorted(
        str(x.tag) for x in html.fromstring(text).iter()
    )
    piped = run(*command, "--input=-", "--output=-", "--data.input_format=markdown", stdin=b"```\ncode\n```\n")
    assert piped.succeeded().out == "```\ncode\n```\n"
    run(*command, "--input=page.HTM", "--output=-", "--model.nbest=2").refused("input_format")
    Path("a.pot").write_text(as_po([("A man sits on the street.", "")], charset="CHARSET"))
    run(*command, "--input=a.pot", "--output=de.po").succeeded()
    assert polib.pofile("de.po")[0].msgstr == fairseq_model.translate(["A man sits on the street."])[0]
