"""Any dialogue, written in each format and spelling, comes back the same."""
# ruff: noqa: RUF001 (Dates in other alphabets.)

import csv
import html
import io
import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import Phase, given, settings, strategies as st

from common.data.dialogues.loading import read_pairs

WORDS = ["yes", "well,", "Zoë's", '"tea"', "a;b", "10:30", "1,000", "R&D", "так", "好", "🙂", "<3"]
SENTENCES = st.builds(
    lambda start, words, end: " ".join([start, *words]) + end,
    st.sampled_from(["Oh", "It is", "Écoute", "No,"]),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=4),
    st.sampled_from(".?!"),
)
TURNS = st.lists(SENTENCES, min_size=4, max_size=6)
TALKS = st.lists(TURNS, min_size=2, max_size=3)
SAVING = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r"])
)
quick = settings(max_examples=12, phases=[Phase.generate])  # Shrinking a failure takes minutes.


@pytest.fixture(scope="module")
def comes_back(tmp_path_factory):
    path = tmp_path_factory.mktemp("round") / "saved"

    def check(content, talks, saving):
        codec, line_end = saving
        path.write_bytes(content.replace("\n", line_end).encode(codec))
        assert read_pairs(path) == pairs_of(talks)

    return check


def pairs_of(talks):
    return [pair for talk in talks for pair in itertools.pairwise(talk)]


def spoken(talk, *speakers):
    return list(zip(itertools.cycle(speakers), talk))


def table(rows, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


STAMPS = [
    *("03/01/24, 09:00 - ", "1/3/24, 9:00\u202fAM - ", "28/3/2025, 9:29 p.\xa0m. - "),
    *("03.01.24, 09:00 - ", "03-01-2024 09:00 - ", "2024-01-03 09:00 - ", "30/08/25 18.00 - "),
    *("03/01/2024 à 09:00 - ", "2024-01-03, 09 h 00 - ", "2024/1/3 上午9:00 - "),
    *("2024. 1. 3. 오전 9:00 - ", "2024년 1월 3일 오전 9:00 - ", "3.01.24 г., 9:00 ч. - "),
    *("٣\u200f/١\u200f/٢٠٢٤، ٩:٠٠ ص - ", "3 Jan 2024, 09:00 - ", "Jan 3, 2024, 9:00 PM - "),
    *("03/01/2024, 9:00 in the morning - ", "03. 01. 24 9:00 \u2013 ", "9:00 PM, Jan 3 - "),
    *("[03/01/2024, 09:00:05] ", "[1/3/24, 9:00:05\u202fPM] ", "[12.3.2022 klo 14.08.18] "),
    *("[03.01.24, 9:00:05 vorm.] ", "[09:00, 03/01/2024] ", "3/24/14, 1:59:59 PM: "),
]  # fmt: skip


@pytest.mark.parametrize("stamp", STAMPS)
@settings(quick, max_examples=4)
@given(
    TURNS, st.sampled_from(["Ann", "Dr. Ann-Marie, work", "\u202a+44 20 7946 0000\u202c"]), SAVING
)
def test_whatsapp(comes_back, stamp, turns, name, saving):
    lines = [f"{stamp}Messages and calls are end-to-end encrypted.\n"]
    lines += [f"{stamp}{who}: {said}\n" for who, said in spoken(turns, name, "~ Bo 🌻")]
    comes_back("".join(lines), [turns], saving)


@quick
@given(TALKS, st.sampled_from([None, 1]), SAVING)
def test_telegram(comes_back, talks, indent, saving):
    def chat(talk):
        messages = [{"id": 0, "type": "service", "date": "2024", "actor": "Ann", "text": ""}]
        for who, said in spoken(talk, "Ann", "Bo"):
            text = said if who == "Ann" else [said[:1], {"type": "bold", "text": said[1:]}]
            messages.append({"type": "message", "date": "2024", "from": who, "text": text})
            messages.append({"type": "message", "date": "2024", "from": "Cy", "text": ""})
        return {"name": "Bo", "type": "personal_chat", "messages": messages}

    comes_back(json.dumps(chat(talks[0]), indent=indent), talks[:1], saving)
    account = {"about": "Yours.", "contacts": {"list": [{"first_name": "Bo"}]}}
    account["chats"] = {"about": "All.", "list": [chat([]), *map(chat, talks)]}
    comes_back(json.dumps(account, indent=indent), talks, saving)


CUES = {
    "srt": ("", "{i}\n00:00:{i:02},000 --> 00:00:{i:02},900\n{said}\n\n"),
    "styled srt": ("", "{i}\n0:00:{i:02}.0-->0:00:{i:02}.9\n{{\\an8}}<i>{wrapped}</i>\n"),
    "vtt": ("WEBVTT\nKind: captions\n\n", "00:{i:02}.000 --> 00:{i:02}.900\n{escaped}\n\n"),
    "voiced vtt": (
        "WEBVTT - A film\n\nSTYLE\n::cue { color: red }\n\n",
        "NOTE hush\n\ncue-{i}\n00:{i:02}.000 --> 00:{i:02}.900 align:start\n<v {who}>{escaped}\n\n",
    ),
    "sbv": ("", "0:00:{i:02}.000,0:00:{i:02}.900\n{said}\n\n"),
}


@pytest.mark.parametrize("name", CUES)
@quick
@given(TURNS, SAVING)
def test_subtitles(comes_back, name, turns, saving):
    content, cue = CUES[name]
    for i, (who, said) in enumerate(spoken(turns, "Ann", "Bo")):
        spellings = {"wrapped": said.replace(" ", "\n", 1), "escaped": html.escape(said)}
        content += cue.format(i=i + 1, who=who, said=said, **spellings)
    comes_back(content, [turns], saving)


PREFIXES = ["{}: {}", "{}:\t{}", "**{}:** {}", "[09:15] <{}> {}", "{} (aside): {}", "{}:\n{}"]


@pytest.mark.parametrize("prefix", PREFIXES)
@quick
@given(
    TALKS,
    st.sampled_from([("A", "B"), ("Human 1", "Human 2"), ("User", "Bot"), ("MRS. LEE", "Zoë")]),
    st.sampled_from(["\n\n", "\n---\n", "\n[Scene: a shop]\n"]),
    SAVING,
)
def test_scripts(comes_back, prefix, talks, names, divider, saving):
    scenes = ("\n".join(prefix.format(*turn) for turn in spoken(talk, *names)) for talk in talks)
    comes_back(divider.join(scenes), talks, saving)


@quick
@given(
    TALKS,
    st.sampled_from(
        [
            ("scene", "speaker", "line"),
            ("Episode No", "Character", "Dialogue"),
            ("Dialogue_ID", "Speaker", "Utterance"),
            ("conversationId", "role", "content"),
            ("chat_id", "sender_name", "message"),
        ]
    ),
    st.permutations(range(3)),
    st.sampled_from(",;\t|"),
    SAVING,
)
def test_speaker_columns(comes_back, talks, header, order, delimiter, saving):
    rows = [header, *((i, *t) for i, talk in enumerate(talks) for t in spoken(talk, "Ann", "Bo"))]
    comes_back(table([[row[i] for i in order] for row in rows], delimiter), talks, saving)
    records = (json.dumps(dict(zip(header, row, strict=True))) for row in rows[1:])
    comes_back("\n".join(records), talks, saving)


@quick
@given(TALKS, st.sampled_from(["\n\n", "\n===\n", "\n\n-----\n\n"]), SAVING)
def test_a_turn_on_each_line(comes_back, talks, divider, saving):
    talks = [["Hello.", "Hi.", *talk, "Bye.", "Bye now.", "So long."] for talk in talks]
    comes_back(divider.join(map("\n".join, talks)), talks, saving)


@quick
@given(TALKS, st.sampled_from(["", " __eou__", " __eou__\t1\t2 1", " __eou__ 3 4"]), SAVING)
def test_a_conversation_on_each_line(comes_back, talks, end, saving):
    comes_back("".join(" __eou__ ".join(talk) + f"{end}\n" for talk in talks), talks, saving)


ROWS = {
    "plain": (None, lambda i, p, r: (p, r)),
    "credit": (None, lambda i, p, r: (p, r, f"CC-BY 2.0, sentence #{i}")),
    "ids": (None, lambda i, p, r: (i, p, f"id{i}", r)),
    "named": (("Answer", "id", "Question"), lambda i, p, r: (r, i, p)),
    "parties": (("source", "user_input", "botResponse"), lambda i, p, r: ("web", p, r)),
    "alpaca": (("input", "instruction", "output"), lambda i, p, r: (*p.split(" ", 1)[::-1], r)),
}


@pytest.mark.parametrize("name", ROWS)
@quick
@given(TALKS, st.sampled_from(",;\t|"), SAVING)
def test_pairs_in_columns(comes_back, name, talks, delimiter, saving):
    header, row = ROWS[name]
    pairs = pairs_of(talks)
    rows = [row(i, *pair) for i, pair in enumerate(pairs)]
    titled = [("My chats",), header, *rows] if header else rows
    comes_back(table(titled, delimiter), pairs, saving)


def messages(talk, role="role", content="content", roles=("user", "assistant"), wrap=str):
    turns = [("system", "Be brief."), *spoken(talk, *roles)]
    return [{role: who, content: wrap(said)} for who, said in turns]


def each_pair(record):
    return lambda talk: [record(*pair) for pair in itertools.pairwise(talk)]


RECORDS = {
    "openai": lambda talk: [{"messages": messages(talk)}],
    "parts": lambda talk: [{"messages": messages(talk, wrap=lambda t: [{"value": t}])}],
    "sharegpt": lambda talk: [
        {"id": 1, "conversations": messages(talk, "from", "value", ("human", "gpt"))}
    ],
    "bare messages": lambda talk: [messages(talk)],
    "bare turns": lambda talk: [talk],
    "dialog": lambda talk: [{"dialog": talk, "act": [1] * len(talk), "topics": ["a", "b"]}],
    "speakers": lambda talk: [{"turns": messages(talk, "speaker", "utterance", ("A", "B"))}],
    "marked": lambda talk: [
        {"text": "".join(f"### {who}: {said}" for who, said in spoken(talk, "Human", "Assistant"))}
    ],
    "trl": lambda talk: [{"prompt": messages(talk)[:-1], "completion": messages(talk)[-1:]}],
    "alpaca": each_pair(lambda p, r: {"output": r, "input": "", "instruction": p}),
    "dolly": each_pair(
        lambda p, r: {"context": p.partition(" ")[2], "instruction": p.split()[0], "response": r}
    ),
    "orca": each_pair(lambda p, r: {"system_prompt": "Be brief.", "Question": p, "response": r}),
    "squad": each_pair(lambda p, r: {"context": "Notes.", "question": p, "answers": {"text": [r]}}),
    "intents": each_pair(lambda p, r: {"tag": "any", "patterns": [p], "responses": [r]}),
}  # fmt: skip
CONTAINERS = [
    lambda records: "".join(json.dumps(record) + "\n" for record in records),
    lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    lambda records: json.dumps(records, ensure_ascii=False),
    lambda records: f"```json\n// Pasted.\n{json.dumps(records)}\n```",
    lambda records: json.dumps({"version": 1, "data": records}, indent=2),
]


@pytest.mark.parametrize("name", RECORDS)
@quick
@given(TALKS, st.sampled_from(CONTAINERS), SAVING)
def test_json(comes_back, name, talks, container, saving):
    comes_back(container([r for talk in talks for r in RECORDS[name](talk)]), talks, saving)


@quick
@given(TALKS, SAVING)
def test_chatterbot_yaml(comes_back, talks, saving):
    content = yaml.safe_dump({"categories": ["a", "b"], "conversations": talks}, allow_unicode=True)
    comes_back(content, talks, saving)


@quick
@given(TALKS, st.sampled_from(["sharegpt", "dolly", "dialog"]))
def test_parquet(tmp_path_factory, talks, name):
    path = tmp_path_factory.getbasetemp() / "talks.parquet"
    pq.write_table(pa.Table.from_pylist([r for talk in talks for r in RECORDS[name](talk)]), path)
    assert read_pairs(path) == pairs_of(talks)
