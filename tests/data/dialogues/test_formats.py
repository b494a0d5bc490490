"""What is particular to each format: what is no turn, and where a turn or a conversation ends."""

import json

import pytest

from common.base.errors import UserError
from common.data.dialogues.loading import read_pairs
from common.data.dialogues.reading import read

ANDROID = """\
03/01/24, 09:00 - Ann created group "Trip: May"
03/01/24, 09:00 - Ann: Tea?
Or coffee: your choice
03/01/24, 09:01 - Ann: I have both.
03/01/24, 09:02 - Bo: <Médias omis>
03/01/24, 09:02 - Bo: This message was deleted
03/01/24, 09:03 - Bo: IMG-20240103-WA0001.jpg (file attached)
This one <This message was edited>
03/01/24, 09:04 - Cy left
03/01/24, 09:05 - Ann: <3
"""
IPHONE = """\
[03/01/2024, 09:00:00] Trip: \u200eMessages and calls are end-to-end encrypted.
[03/01/2024, 09:00:01] Ann: Tea?
Or coffee: your choice

I have both.
\u200e[03/01/2024, 09:02:00] Bo: \u200e<attached: 00000012-PHOTO-2024-01-03.jpg>
\u200e[03/01/2024, 09:02:01] Bo: menu.pdf • \u200e2 pages \u200edocument omitted
\u200e[03/01/2024, 09:03:00] Bo: This one \u200eimage omitted
[03/01/2024, 09:05:00] Ann: <3 \u200e<This message was edited>
"""
SUBTITLES = """\
1
00:00:01,000 --> 00:00:02,000
[door creaks]

2
00:00:02,000 --> 00:00:03,000
If you would like some,

3
00:00:03,000 --> 00:00:04,000
there is tea.

4
00:00:04,000 --> 00:00:05,000
- How many cups?
- 42

5
00:00:05,000 --> 00:00:06,000
♪ La la la ♪

6
00:00:06,000 --> 00:00:07,000
ANN: (SIGHS) Too many.
"""
SCREENPLAY = """\
INT. SHOP - DAY

     ANN
  (softly)
  Tea, or
  coffee?

     BO (V.O.)
  Tea.

Rain falls.

     ANN
  Milk?

     BO
  No.
"""
CHAT = ["Tea? Or coffee: your choice I have both.", "This one", "<3"]
MESSENGER = [
    {"sender_name": "Bo", "timestamp_ms": 2, "content": "Oui, ZoÃ«."},
    {"sender_name": "Zo", "timestamp_ms": 1, "content": "Tea?"},
]
TOOLS = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    {"role": "tool", "content": "{}"},
    {"role": "assistant", "content": "No."},
]
TOPICAL = [{"message": "Tea?", "agent": "agent_1"}, {"message": "No.", "agent": "agent_2"}]
LINES = [f"Line {i}." for i in range(12)]

# A file, and the turns of each of its conversations.
FILES = {
    "android": (ANDROID, [CHAT]),
    "iphone": (IPHONE, [CHAT]),
    "subtitles": (
        SUBTITLES,
        [["If you would like some, there is tea.", "How many cups?", "42", "Too many."]],
    ),
    "screenplay": (SCREENPLAY, [["Tea, or coffee?", "Tea.", "Milk?", "No."]]),
    "questions": (
        "Q1: Tea?\nA1: Yes.\n\nNote: hot.\nQ2: Milk?\nA2: No.\n",
        [["Tea?", "Yes. Note: hot."], ["Milk?", "No."]],
    ),
    "system prefix": ("System: Be brief.\nUser: Tea?\nBot: No.\n", [["Tea?", "No."]]),
    "system as the bot": ("USER: Tea?\nSYSTEM: No.\nUSER: Oh.\n", [["Tea?", "No.", "Oh."]]),
    "stage directions": (
        "Scene,Speaker,Line\n1,Ann,Tea?\n,,Rain falls.\n,Ann,Or not?\n,Bo,No.\n2,Ann,A\n,Bo,B\n",
        [["Tea? Or not?", "No."], ["A", "B"]],
    ),
    "a log of messages": ("from,to,message\nAnn,Bo,Tea?\nBo,Ann,No.\n", [["Tea?", "No."]]),
    "speakers with no header": (
        "".join(f"{'AB'[i % 2]}\t{line}\n" for i, line in enumerate(LINES)),
        [LINES],
    ),
    "numbered lines": ("".join(f"{i}\t{line}\n" for i, line in enumerate(LINES)), [LINES]),
    "a topic before each pair": (
        "".join(f"shop\tAny {line}\t{line}\n" for line in LINES),
        [[f"Any {line}", line] for line in LINES],
    ),
    "prefixes in a table": (
        "".join(f"{task}: {line},Done\n" for line in LINES for task in ("say", "sing")),
        [[f"{task}: {line}", "Done"] for line in LINES for task in ("say", "sing")],
    ),
    "padded commas": ("Tea?, Yes.\nMilk?, No.\n", [["Tea?", "Yes."], ["Milk?", "No."]]),
    "double spaced": ("\n\n".join(LINES), [LINES]),
    "messenger": (json.dumps({"messages": MESSENGER}), [["Tea?", "Oui, Zoë."]]),
    "tools": (json.dumps({"messages": TOOLS}), [["Rain?", "No."]]),
    "by id": (json.dumps({"t1": {"url": "x", "content": TOPICAL}}), [["Tea?", "No."]]),
    "history": (
        json.dumps([{"instruction": "Milk?", "output": "No.", "history": [["Tea?", "Yes."]]}]),
        [["Tea?", "Yes.", "Milk?", "No."]],
    ),
    "columns": (
        json.dumps({"question": {"0": "Tea?", "1": "Milk?"}, "answer": {"0": "Yes.", "1": "No."}}),
        [["Tea?", "Yes."], ["Milk?", "No."]],
    ),
    "a mapping": (json.dumps({"Any tea?": "Yes."}), [["Any tea?", "Yes."]]),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="f"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", FILES)
def test_only_what_people_say_is_a_turn(saved, name):
    content, talks = FILES[name]
    found = [c.exchanges for c in read(saved(content)).conversations if c.exchanges]
    turns = [[pairs[0][0], *(reply for _, reply in pairs)] for pairs in found]
    assert [[" ".join(turn.split()) for turn in talk] for talk in turns] == talks


def test_the_format_and_the_first_pair_are_said_in_one_line(saved, capsys):
    read_pairs(saved(ANDROID))
    line = f'Read as a WhatsApp export. The first pair: "{CHAT[0]}" -> "This one"'
    assert line in capsys.readouterr().err.splitlines()


@pytest.mark.parametrize("name", ["f.txt", "f.csv"])
def test_a_comma_in_every_line_needs_the_flag(saved, name):
    path = saved("Excuse me, is there tea?\nWell, there is.\n", name)
    with pytest.raises(UserError, match="--dialogue_format=lines or --dialogue_format=pairs"):
        read_pairs(path)
    assert read_pairs(path, "lines") == [("Excuse me, is there tea?", "Well, there is.")]
    assert read_pairs(path, "pairs") == [("Excuse me", "is there tea?"), ("Well", "there is.")]


def test_a_spreadsheet_of_one_column_loses_its_header_and_quotes(saved):
    path = saved('text\n"Tea, then?"\nNo.\nOh.\n', "f.csv")
    assert read_pairs(path) == [("Tea, then?", "No."), ("No.", "Oh.")]


@pytest.mark.parametrize("blank", ["NULL", r"\N", "NaN", "None", "N/A"])
def test_a_mark_for_no_value_is_dropped_and_counted(saved, capsys, blank):
    assert read_pairs(saved(f"Tea?\t{blank}\nMilk?\tNo.\nJam?\t{blank}\n")) == [("Milk?", "No.")]
    assert f"dropped 2 with {blank} for a side" in capsys.readouterr().err


def test_none_is_also_an_answer(saved):
    assert ("How many?", "None") in read_pairs(saved("Tea?\tYes.\nHow many?\tNone\n"))


def test_notes_beside_dialogues_are_not_learned(saved, capsys):
    saved("Collected in May.\nAsk before sharing.\n", "notes.txt")
    assert read_pairs(saved("Tea?\tNo.\n").parent) == [("Tea?", "No.")]
    assert "notes.txt" in capsys.readouterr().err


def test_files_of_questions_and_of_answers_are_parallel(saved):
    saved("Tea?\nMilk?\n", "shop_questions.txt")
    path = saved("Yes.\nNo.\n", "shop_answers.txt")
    assert read_pairs(path) == read_pairs(path.parent) == [("Tea?", "Yes."), ("Milk?", "No.")]


def test_a_table_is_read_whatever_a_file_named_like_its_partner_holds(saved):
    saved("", "output.csv")
    path = saved("question,answer\nTea?,No.\n", "input.csv")
    assert read_pairs(path) == read_pairs(path.parent) == [("Tea?", "No.")]


def test_a_folder_is_not_one_of_two_parallel_files(saved, tmp_path):
    (tmp_path / "output").mkdir()
    saved("Started.\nFinished.\n", "output/log")
    assert read_pairs(saved("Tea?\nNo.\n", "input")) == [("Tea?", "No.")]


def test_a_conversation_keeps_its_system_prompt_and_who_replies(saved):
    turns = [("system", "Be brief."), ("human", "Tea?"), ("gpt", "No."), ("human", "Oh.")]
    record = {"conversations": [{"from": who, "value": said} for who, said in turns]}
    (talk,) = read(saved(json.dumps(record))).conversations
    assert (talk.system, talk.repliers) == ("Be brief.", ("gpt", "human"))
