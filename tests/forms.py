"""Pairs and rows in the formats that people keep them in."""

import csv
import io
import json
import zipfile


def as_csv(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def as_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_parquet(records, features=None):
    import pyarrow.parquet

    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, metadata=metadata), stream := io.BytesIO())
    return stream.getvalue()


def as_tmx(pairs, languages=("EN-US", "de-de")):
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    units = "".join(f"<tu>{''.join(map(variant, languages, pair))}</tu>\n" for pair in pairs)
    return f'<?xml version="1.0"?>\n<tmx version="1.4"><header srclang="en"/><body>\n{units}</body></tmx>'


def as_xliff(pairs, languages=("en", "de-DE"), version=1, more=""):
    unit = "<trans-unit>{}</trans-unit>" if version == 1 else "<unit><segment>{}</segment></unit>"
    units = "\n".join(unit.format(f"<source>{a}</source><target>{b}</target>") for a, b in pairs) + more
    if version == 1:
        start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="{}" target-language="{}">'
        return f"{start.format(*languages)}<header/><body>{units}</body></file></xliff>"
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="{}" trgLang="{}"><file>'
    return f"{start.format(*languages)}{units}</file></xliff>"


def as_po(pairs, language="de", charset="UTF-8", plural="n != 1", more=""):
    header = f"Language: {language}", f"Content-Type: text/plain; charset={charset}", f"Plural-Forms: plural={plural};"
    lines = ['msgid ""', 'msgstr ""', *(f'"{line}\\n"' for line in header)]
    for pair in pairs:
        lines += ["\nmsgid {}\nmsgstr {}".format(*(json.dumps(side, ensure_ascii=False) for side in pair))]
    return "\n".join([*lines, "", more])


def as_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return stream.getvalue()


def as_opus(pairs):
    sides = zip(("en", "de"), zip(*pairs, strict=True), strict=True)
    files = {f"Books.de-en.{language}": "".join(f"{line}\n" for line in lines) for language, lines in sides}
    return as_zip({"README": "A corpus.", "Books.de-en.xml": "<cesAlign/>", **files})
