"""A record is read by its keys and exactly as written, or else it is refused."""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from common.base.errors import UserError
from common.data.dialogues.chats import read_as_written, read_chats
from common.data.dialogues.loading import read_pairs

CODE = 'Try:\n\n```python\ndef f(\n    input: int,\n):\n\treturn "a,  b"\n\n[1, 2]\n---\nQ: no\n```'
FAQ = [("Show a loop", CODE), ("Finish it", "    return x\n"), ("Greet me", "你好\xa0 😀")]
TEA = [("Tea?", "Yes.")]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, YES, NO = say("user", "Tea?"), say("assistant", "Yes."), say("assistant", "No.")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="f.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return save


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "yaml", "parquet", "csv", "xlsx"])
def test_replies_are_read_exactly_as_written(tmp_path, suffix):
    path, records = tmp_path / f"f.{suffix}", [{"question": q, "answer": a} for q, a in FAQ]
    if suffix == "jsonl":
        chats = ({"messages": [say("user", q), say("assistant", a)]} for q, a in FAQ)
        path.write_text("\n".join(map(json.dumps, chats)))
    elif suffix == "yaml":
        path.write_text(yaml.safe_dump(records))
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([("question", "answer"), *FAQ])
    else:
        workbook(path, FAQ=[("Question", "Answer"), *FAQ])
    assert read_as_written(path) == FAQ
    assert read_pairs(path) == [(q, " ".join(a.split())) for q, a in FAQ]


def test_answers_in_plain_text_keep_their_layout(saved):
    assert read_as_written(saved(f"Q: A loop?\nA: {CODE}\n\nQ: Tea?\nA: Yes.\n", "f")) == [
        ("A loop?", CODE),
        *TEA,
    ]
    marked = {"text": f"### Instruction:\nA loop?\n\n### Response:\n{CODE}"}
    assert read_as_written(saved(marked)) == [("A loop?", CODE)]


def test_json_has_no_marks_for_missing_values_and_keeps_its_numbers(saved):
    path = saved('{"q": "typeof x?", "a": "undefined"}\n{"q": "Price?", "a": 1.50}')
    assert read_as_written(path) == [("typeof x?", "undefined"), ("Price?", "1.50")]


def test_every_sheet_of_an_faq_is_read(tmp_path, capsys):
    shop = [["Our FAQ"], [], [None, "Topic", "Question", "Answer"], [None, "Drinks", *TEA[0]]]
    prices = [["answer", "question"], [12, "How many?"], ["One_x000D_\nTwo", "Which?"]]
    path = workbook(tmp_path / "f.xlsx", Notes=[["Ask Ann", "first"]], Shop=shop, Prices=prices)
    assert read_as_written(path) == [*TEA, ("How many?", "12"), ("Which?", "One\nTwo")]
    said = capsys.readouterr().err
    assert "sheet 'Notes'" in said and "ignored: Topic" in said
    assert read_as_written(workbook(tmp_path / "g.xlsx", Bare=TEA)) == TEA


def node(parent, role=None, text=None):
    content = {"content_type": "text", "parts": [text]}
    return {"parent": parent, "message": role and {"author": {"role": role}, "content": content}}


TREE = {
    "d": node("b", "assistant", "Yes."),
    "b": node("a", "user", "Tea?"),
    "c": node("b", "assistant", "No."),
    "a": node(None),
}
CALL = {"type": "tool_use", "name": "look", "input": {}}
AFTER_NO = [ASK, NO | {"weight": 0}, ASK, YES | {"weight": 1}]

# Each holds one reply to learn, and perhaps something that must be named as ignored.
RECORDS = {
    "chosen after the turns": (
        {
            "conversations": [{"from": "human", "value": "Tea?"}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        "rejected",
    ),
    "chosen repeats the prompt": (
        {"prompt": "Tea?", "chosen": [ASK, YES], "rejected": [ASK, NO], "score_chosen": 8},
        "rejected, score_chosen",
    ),
    "chosen alone": ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, "rejected"),
    "a reply after the messages": ({"messages": [ASK], "response": "Yes."}, ""),
    "a weight of 0": ({"messages": AFTER_NO}, ""),
    "a record's weight": ([{"messages": [ASK, NO], "weight": 0}, {"messages": [ASK, YES]}], ""),
    "the weight of marked text": (
        [
            {"text": f"### Human: Tea?\n### Assistant: {said}", "weight": int(said == "Yes.")}
            for said in ("No.", "Yes.")
        ],
        "",
    ),
    "an intent's weight": (
        [
            {"tag": said, "patterns": ["Tea?"], "responses": [said], "weight": int(said == "Yes.")}
            for said in ("No.", "Yes.")
        ],
        "",
    ),
    "a thread with capitalized roles": (
        [
            {"id": i, "parent_id": i - 1 or None, "role": role, "text": text}
            for i, (role, text) in enumerate(
                [("System", "Be brief."), ("User", "Tea?"), ("Assistant", "Yes.")], 1
            )
        ],
        "",
    ),
    "other spellings of a weight": (
        [
            {"messages": [ASK, reply]}
            for reply in (NO | {"Weight": "0.00"}, NO | {"trainable": False}, YES | {"loss": 1})
        ],
        "",
    ),
    "durations are not times": ([ASK | {"time": 20}, YES | {"time": 10}], ""),
    "an unknown switch": ({"messages": [ASK, YES | {"masked": False}]}, "masked"),
    "newest first": (
        [YES | {"created_at": "2024-01-02T10:00:00Z"}, ASK | {"created_at": "2024-01-02T09:00Z"}],
        "",
    ),
    "a newest-first script": (
        [
            {"from": "Bo", "text": "Yes.", "time": 1700000020},
            {"from": "Ann", "text": "Tea?", "time": 1700000010},
        ],
        "",
    ),
    "another weight": ({"messages": [ASK, YES | {"weight": 0.5}]}, "weight"),
    "kto": (
        [
            {"prompt": "Tea?", "completion": said, "label": said == "Yes."}
            for said in ("No.", "Yes.")
        ],
        "",
    ),
    "tools": (
        {"messages": [ASK, NO | {"tool_calls": [{"id": "1"}]}, say("tool", "ok"), YES]},
        "before it calls a tool",
    ),
    "tools in parts": (
        [
            ASK,
            say("assistant", [{"type": "text", "text": "Let me look."}, CALL]),
            say("user", [{"type": "tool_result", "content": "ok"}]),
            YES,
        ],
        "tool calls",
    ),
    "reasoning": ({"messages": [ASK, YES | {"reasoning_content": "Hmm."}]}, "reasoning_content"),
    "a picture": (
        [say("user", [{"type": "image_url"}, {"type": "text", "text": "Tea?"}]), YES],
        "image_url",
    ),
    "context": ({"id": "a1b", "question": "Tea?", "answer": "Yes.", "context": "Menu"}, "context"),
    "gemini": (
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Tea?"}]},
                {"role": "model", "parts": [{"text": "Yes."}]},
            ]
        },
        "",
    ),
    "langchain": (
        [{"type": t, "content": c} for t, c in (("human", "Tea?"), ("ai", "Yes."), ("human", "O"))],
        "",
    ),
    "chatgpt": ([{"mapping": TREE, "current_node": "d"}], "regenerated"),
    "openassistant": (
        [
            {"message_id": "c", "parent_id": "b", "role": "prompter", "text": "Good."},
            {"message_id": "b", "parent_id": "a", "role": "assistant", "text": "Yes."},
            {"message_id": "a", "parent_id": None, "role": "prompter", "text": "Tea?"},
        ],
        "out of order",
    ),
    "categories": (
        {"categories": [{"name": "Shop", "faqs": [{"q": "Tea?", "a": "Yes."}]}]},
        "name",
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_only_the_wanted_reply_is_learned_and_the_rest_is_named(saved, capsys, name):
    content, ignored = RECORDS[name]
    assert read_as_written(saved(content)) == TEA
    said = capsys.readouterr().err
    assert "kept 1 pair;" in said
    assert ignored in said.partition("are ignored:")[2] if ignored else "ignored" not in said


def test_a_reply_with_a_weight_of_0_is_only_context(saved):
    path = saved({"messages": AFTER_NO})
    assert read_chats(path)[0].exchanges == [("Tea?", "No."), *TEA]
    assert "No." not in [reply for _, reply in read_pairs(path)]


def test_a_weight_of_0_means_the_same_in_a_table(saved, capsys):
    assert read_as_written(saved("question,answer,weight\nTea?,No.,0\nTea?,Yes.,1\n", "f")) == TEA
    assert "ignored" not in capsys.readouterr().err


def test_a_prompt_with_a_weight_of_0_is_kept_whole(saved):
    path = saved({"messages": [ASK | {"weight": 0}, say("user", "Now?"), YES]})
    assert read_as_written(path) == [("Tea?\nNow?", "Yes.")]


def test_a_greeting_that_is_not_learned_is_counted(saved, capsys):
    assert read_as_written(saved({"messages": [say("assistant", "Welcome."), ASK, YES]})) == TEA
    assert "dropped 1 in which the bot speaks first" in capsys.readouterr().err


def test_each_chat_may_number_its_own_messages(saved):
    turns = enumerate([say("system", "Be brief."), ASK, YES], 1)
    chat = {"messages": [m | {"id": i, "parent_id": i - 1 or None} for i, m in turns]}
    assert read_chats(saved([chat, chat])) == [("Be brief.", TEA)] * 2


def test_no_reply_becomes_a_prompt(saved):
    path = saved({"messages": [ASK, say("user", "Now?"), YES, say("assistant", "Here.")]})
    assert read_as_written(path) == [("Tea?\nNow?", "Yes.\nHere.")]


def test_slack_gives_only_what_people_wrote_thread_by_thread(saved):
    def post(user, text, **more):
        return {"type": "message", "ts": "1", "user": user, "text": text, **more}

    posts = [
        post("U2", "<@U2> has joined the channel", subtype="channel_join"),
        post("U1", "Tea?", thread_ts="1", replies=[{"user": "U2", "ts": "2"}]),
        post("U3", "Hello."),
        post("U2", "Tea &amp; <https://example.org|cake>.", thread_ts="1"),
        post("U1", "Hi."),
    ]
    assert read_pairs(saved(posts)) == [("Tea?", "Tea & cake."), ("Hello.", "Hi.")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{ {'messages': [ASK, YES]} }\n" * 3, "single quotes"),
        ({"name": "job", "config": {"input": "a.txt", "output": "b.txt"}}, "among .name, config"),
        ([{"name": name, "value": "on"} for name in "ABCD"], "not a conversation"),
        ([{"source": 1, "target": 2}], "source holds a number"),
        ([{"input": "Ann, 7", "output": {"name": "Ann"}}], "output holds an object"),
        ({"messages": [ASK, say("critic", "Hm."), YES]}, "role 'critic'"),
        ('[{"q": "A", "a": "B"},\n{"q": "C", "answr": "D"}]', "line 2: .* among .q, answr"),
        ('{q: "A", a: "B"}\n' * 3, "not a JSON object"),
        ("id,messages\n" + f'1,"{[ASK, YES]}"\n' * 3, "messages inside its cells"),
        ("# FAQ\n\n## Tea?\nYes.\n\n## Milk?\nNo.\n", "is Markdown"),
        ('[{"q": "A", "a": "B"},', "ends inside a list"),
        ({"mapping": TREE | {"a": node("d")}, "current_node": "d"}, "do not lead to"),
        ("[" * 100_000 + '"a"]', "nested more than 100"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_known_is_refused_with_the_cause(saved, content, cause):
    with pytest.raises(UserError, match=cause):
        read_pairs(saved(content, "f"), "json" if "nested" in cause else "auto")


def test_json_of_any_layout_is_read_across_the_pieces_of_a_file(saved):
    pairs = [
        (f"Question {i}?", 'é\\"' * (i % 50) + "A" * (1 + 70_000 * (i == 9))) for i in range(2000)
    ]
    records = [{"prompt": prompt, "reply": reply, "ok": True} for prompt, reply in pairs]
    lines = "\n// A note.\n".join(map(json.dumps, records))
    for content in (lines, json.dumps(records, indent=1), json.dumps({"data": records})):
        assert read_as_written(saved(content)) == pairs
    with pytest.raises(UserError, match="line 4000: not a JSON"):
        read_pairs(saved(lines + '\n{"prompt": oops}\n' + lines))


ALIASES = "a0: &a0 [hi, hello]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]\n" for i in range(1, 10)
)
WORDS = [f"word {i}" for i in range(3000)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("f.yaml", ALIASES, "more than 256 MiB through its aliases"),
        ("f.yaml", "a: &a [*a]", r"alias \*a"),
        ("f.yaml", "[" * 500 + "]" * 500, "nested more than 100"),
        ("f.yaml", "q: A\na: B\nq: C\na: D", "'q' twice"),
        ("f.json", {"patterns": WORDS, "responses": WORDS}, "more than 256 MiB when each pattern"),
    ],
    ids=["aliases", "a cycle", "depth", "equal keys", "intents"],
)
def test_a_small_file_cannot_expand_without_limit(saved, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_pairs(saved(content, name))


def test_an_alias_may_share_an_answer(saved):
    path = saved("- {q: 'Tea?', a: &yes Yes.}\n- {q: 'Milk?', a: *yes}\n", "f.yaml")
    assert read_pairs(path) == [*TEA, ("Milk?", "Yes.")]


def test_null_is_text_in_json_even_beside_a_csv_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "No value in JSON?", "response": "null"}\n')
    (tmp_path / "b.csv").write_text("prompt,response\nTea?,Yes.\nCake?,NULL\n")
    assert read_as_written(tmp_path) == [("No value in JSON?", "null"), ("Tea?", "Yes.")]
