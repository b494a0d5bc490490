import csv
import io
import json
import shutil

import pytest
from hypothesis import given, strategies as st

from common.base.errors import UserError
from common.data.dialogues.loading import read_pairs
from common.data.dialogues.reading import read

TALKS = [["Hi, Zoë.", '"Hi" yourself; how are you?', "Fine, thanks."], ["Tea?", "No, no."]]
PAIRS = [(TALKS[0][0], TALKS[0][1]), (TALKS[0][1], TALKS[0][2]), tuple(TALKS[1])]
LINES = [line for talk in TALKS for line in talk]


def table(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def convokit(key):
    parents = [None, "0", "1", None, "3"]
    records = ({"id": str(i), "text": line, key: parents[i]} for i, line in enumerate(LINES))
    return {"utterances.jsonl": json_lines(records), "speakers.json": "{}"}


def cornell(*conversations):
    lines = (f"L{i}|u0|m2|A|<u>{line}</u>\n" for i, line in enumerate(LINES))
    index = (f"u0|u1|m2|{[f'L{i}' for i in ids]}\n" for ids in conversations)
    return {n: "".join(t).replace("|", " +++$+++ ") for n, t in (("a", lines), ("b", index))}


def parallel(prompts, replies):
    sides = ("\n".join(side) for side in zip(*PAIRS, strict=True))
    return dict(zip((f"train.{prompts}", f"train.{replies}"), sides, strict=True))


def messages(talk):
    turns = [{"role": "user", "content": line} for line in talk]
    return {"messages": [{"role": "system", "content": "Be brief."}, *turns]}


FORMATS = {
    "tsv with bare quotes": {"f": "".join(f"{p}\t{r}\n" for p, r in PAIRS)},
    "quoted tsv": {"f": table(PAIRS, "\t")},
    "csv": {"f": table(PAIRS)},
    "semicolons and a header": {"f": table([("Question", "ANSWER"), *PAIRS], ";")},
    "other columns": {"f": table([("id", "Response", "Prompt"), *((1, r, p) for p, r in PAIRS)])},
    "title and blank rows": {"f": "My chats\n\n" + table([("prompt", "reply"), ("", ""), *PAIRS])},
    "padded": {"f": "".join(f" {p} \t  {r} \n" for p, r in PAIRS)},
    "enc and dec": parallel("enc", "dec"),
    "from and to": parallel("from", "to"),
    "dailydialog": {"f": "".join(" __eou__ ".join(talk) + " __eou__\n" for talk in TALKS)},
    "deepqa": {"f": "\n===\n".join("\n".join(talk) for talk in TALKS)},
    "messages": {"f": json_lines(map(messages, TALKS))},
    "json pairs": {"f": json_lines({"prompt": p, "completion": r} for p, r in PAIRS)},
    "convokit": convokit("reply_to"),
    "older convokit": convokit("reply-to"),
    "cornell": cornell([0, 1, 2], [3, 4]),
}


def write(folder, files, encoding="utf-8"):
    for name, text in files.items():
        (folder / name).write_bytes(text.encode(encoding))
    return folder / "f" if "f" in files else folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_conversations(tmp_path, name, encoding):
    source = write(tmp_path, FORMATS[name], encoding)
    named = encoding if encoding == "cp1252" and name != "cornell" else ""
    assert read_pairs(source, encoding=named) == PAIRS
    assert [len(c.exchanges) for c in read(source, encoding=named).conversations] == [2, 1]


@pytest.mark.parametrize("name", ["cornell", "enc and dec", "convokit"])
def test_a_zip_reads_as_its_folder(tmp_path, name):
    (tmp_path / "in").mkdir()
    archive = shutil.make_archive(tmp_path / "all", "zip", write(tmp_path / "in", FORMATS[name]))
    assert read_pairs(archive) == PAIRS


@pytest.mark.parametrize(
    "name", ["licensing.csv", "license.csv", "License-faq.tsv", "readme_first.csv", "license.txt"]
)
def test_dialogues_are_read_even_if_named_like_documentation(tmp_path, name):
    files = {"Billing.csv": table(PAIRS[:1]), name: table([("question", "answer"), *PAIRS[1:]])}
    assert read_pairs(write(tmp_path, files)) == PAIRS


@pytest.mark.parametrize("corpus", ["csv", "cornell", "convokit"])
def test_every_file_that_is_not_read_is_named(tmp_path, capsys, corpus):
    others = {"README.md": "Hello, all.", "LICENSE": "Free.", "notes": "Call Ann\nBuy milk"}
    others |= {"empty.csv": "", "header.csv": "question,answer", "x.png": "\0\1", ".old": "a\tb"}
    write(tmp_path, FORMATS[corpus] | others)
    assert read_pairs(tmp_path) == PAIRS
    said = capsys.readouterr().err
    assert [name for name in others if f"/{name}" not in said] == []


def test_dropped_rows_are_named(tmp_path, capsys):
    rows = [("Our FAQ",), ("question", "answer"), *PAIRS, ("Unanswered?", "")]
    assert read_pairs(write(tmp_path, {"f": table(rows)})) == PAIRS
    said = capsys.readouterr().err
    assert "line 1, which is above the header" in said and "Unanswered?" in said


@pytest.mark.parametrize("size", [2, 1500])
def test_a_list_of_answers_keeps_its_long_ones(tmp_path, size):
    pairs = [(f"Question {i}?", f"Answer {i}.") for i in range(size)] + [("Terms?", "x" * 2600)]
    assert read_pairs(write(tmp_path, {"f": table([("question", "answer"), *pairs])})) == pairs


def test_either_parallel_file_finds_the_other(tmp_path):
    write(tmp_path, FORMATS["enc and dec"])
    assert read_pairs(tmp_path / "train.enc") == read_pairs(tmp_path / "train.dec") == PAIRS


def test_a_missing_line_drops_its_pairs_and_joins_no_others(tmp_path, capsys):
    assert read_pairs(write(tmp_path, cornell([0, 99, 2], [3, 4]))) == PAIRS[2:]
    assert "kept 1 pair; dropped 2 that name a missing line" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.enc": "1\n2\n3\n", "a.dec": "1\n2\n"}, "has 3 lines and .* has 2, so line 3"),
        ({"a.enc": "1\n"}, "Put a.dec beside it"),
        ({"a": FORMATS["cornell"]["a"]}, "half of the Cornell corpus"),
        ({"f": "<!DOCTYPE html>\n<p>Hello.\n"}, "is a page or a document"),
        ({"f": "size,colour,kept\n1,red,yes\n2,blue,no\n"}, "none headed prompt and reply"),
        ({"f": "a,b\nc,d\nwell, then,e\n"}, "line 3: 3 cells where 2"),
        ({"f": json_lines([messages(TALKS[0])]) + "{oops\n"}, "line 2: not a JSON object"),
        ({"f": json.dumps([{"size": 1}], indent=1)}, "no keys for a prompt and a reply"),
        ({"f": ""}, "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_pairs(write(tmp_path, files))


SENTENCES = st.lists(st.text('ab,;"é', min_size=1), min_size=1, max_size=3).map(" ".join)


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1), st.sampled_from(",;\t"))
def test_any_pairs_survive_a_spreadsheet(tmp_path_factory, pairs, delimiter):
    text = table([("prompt", "reply"), *pairs], delimiter)
    assert read_pairs(write(tmp_path_factory.mktemp("pairs"), {"f": text})) == pairs


def test_the_real_corpus_gives_the_published_test_pairs(real_data):
    conversations = [c for c in read(real_data / "cornell").conversations if c.split == "test"]
    pairs = [tuple(" ".join(s.split()) for s in e) for c in conversations for e in c.exchanges]
    short = [pair for pair in pairs if all(0 < len(side) <= 100 for side in pair)]
    lines = (real_data / "pairs/cornell_test.tsv").read_text().splitlines()
    assert read_pairs(real_data / "pairs/cornell_test.tsv") == [tuple(x.split("\t")) for x in lines]
    assert short == [tuple(line.split("\t")) for line in lines]
