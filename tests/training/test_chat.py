import csv
import io

from common.training.chat import converse


def test_a_transcript_holds_no_formula_and_no_escape_code(tmp_path, monkeypatch):
    lines = ["=1+1", "@SUM(1)", '"=1+1"', "2 - 1", "\x1b[2J"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    converse(lambda prompt: " -2+3\tand\nmore", str(tmp_path / "log"))
    rows = list(csv.reader((tmp_path / "log").read_text().splitlines(), "excel-tab"))
    assert [prompt for prompt, _ in rows] == ["'=1+1", "'@SUM(1)", '"=1+1"', "2 - 1", r"\x1b[2J"]
    assert {reply for _, reply in rows} == {"' -2+3 and more"}


def test_a_transcript_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))
    converse(str.upper, "~/log")
    assert (tmp_path / "log").read_text() == "hello\tHELLO\n"
