"""CSV and TSV: one pair per row, or a script with a column for the speaker."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from common.base.errors import UserError
from common.data.dialogues.conversation import Conversation, Exchange, Unrecognised, chained
from common.data.dialogues.formats import fields
from common.data.dialogues.formats.fields import PairFields, ScriptFields
from common.data.files import delimited
from common.data.files.archives import File, report_skipped

SAMPLE_ROWS = 1000

_CODE = re.compile(r"[\d\W_]*|[A-Za-z_-]{0,8}\d[\w:.+/ -]*\d|[A-Za-z_-]{1,8}\d|[\da-f-]{16,}")
_NAME = re.compile(r"[^\W\d][\w.'-]*(?: [\w.'-]+){0,2}(?<![.])")
_ROLES = {"user", "human", "bot", "assistant", "system", "agent", "customer", "me", "a", "b"}


class Sheet(NamedTuple):
    file: File
    layout: delimited.Layout
    sample: list[list[str]]  # The first rows.
    header: int  # The index of the header row in the sample, or -1.
    named: PairFields | ScriptFields | None


def opened(file: File) -> Sheet:
    layout = delimited.find_layout(file)
    sample: list[list[str]] = []
    try:
        for _, cells in itertools.islice(delimited.rows(file, layout), SAMPLE_ROWS):
            sample.append(cells)
    except UserError:
        pass  # The file may not be a table. If it is one, `read` raises the same error.
    for i, cells in enumerate(sample[:10]):
        if named := fields.named(tuple(cells)):
            return Sheet(file, layout, sample, i, named)
    return Sheet(file, layout, sample, -1, None)


def read(sheet: Sheet, kind: str = "") -> tuple[str, Iterable[Conversation]]:
    """Returns a description and the conversations. `kind` is "pairs" or "script", if known."""
    unwanted = {"pairs": ScriptFields, "script": PairFields}.get(kind, ())
    chosen = sheet.named
    if chosen is None or isinstance(chosen, unwanted):
        chosen = _by_content(sheet, kind)
    header = sheet.sample[sheet.header] if sheet.named else []
    rows = _rows(sheet, len(header) or max(_width(sheet.sample), 2))

    def titles(*columns: int) -> str:
        return " + ".join(header[i] if header else f"column {i + 1}" for i in columns)

    if isinstance(chosen, ScriptFields):
        within = f", within each {titles(*chosen.scene)}" if chosen.scene else ""
        return f"a script (lines from {titles(chosen.line)}{within})", fields.scenes(rows, chosen)
    title = f"pairs ({titles(*chosen.prompt)}, then {titles(chosen.reply)})"
    if chosen.system is None:
        return title, chained(_exchange(cells, chosen) for cells in rows)
    system = chosen.system
    return title, [
        Conversation(conversation.exchanges, system=instructions)
        for instructions, run in itertools.groupby(rows, lambda cells: cells[system])
        for conversation in chained(_exchange(cells, chosen) for cells in run)
    ]


def _exchange(cells: Sequence[str], pair: PairFields) -> Exchange:
    if len(pair.prompt) == 1:
        return cells[pair.prompt[0]], cells[pair.reply]
    return "\n".join(filter(None, (cells[i] for i in pair.prompt))), cells[pair.reply]


def _rows(sheet: Sheet, width: int) -> Iterator[list[str]]:
    rows = delimited.rows(sheet.file, sheet.layout)
    for index, (number, cells) in enumerate(rows):
        if index < sheet.header:
            report_skipped(f"{sheet.file.path}, line {number}", "is above the header row")
        if index <= sheet.header:
            continue
        if len(cells) != width:
            if any(cells[width:]):
                raise UserError(
                    f"{sheet.file.path}, line {number}: {len(cells)} cells where {width} are "
                    f"expected.\nPut quotes around any cell that contains "
                    f"{sheet.layout.delimiter!r}. If each line is one turn, pass "
                    "--dialogue_format=lines."
                )
            cells += [""] * (width - len(cells))
        yield cells


def _width(sample: list[list[str]]) -> int:
    """Counts the columns in use. A rare extra cell comes from a delimiter that was not quoted."""
    filled = [max(i for i, cell in enumerate(cells, 1) if cell) for cells in sample]
    widest = max(filled, default=0)
    if sum(len(cells) >= widest for cells in sample) >= 0.9 * len(sample):
        return widest
    return sorted(filled)[(len(filled) - 1) // 2]


def _by_content(sheet: Sheet, kind: str) -> PairFields | ScriptFields:
    """Chooses columns without a header: the first two with text, or speakers and then text."""
    width = max(_width(sheet.sample), 2)
    rows = [cells for cells in sheet.sample[sheet.header + 1 :] if len(cells) >= width]
    columns = list(zip(*rows, strict=False))[:width]
    worded = [i for i, cells in enumerate(columns) if not _are_codes(cells)]
    labels = [i for i in worded if _are_labels(columns[i])]
    texts = [i for i in worded if i not in labels]
    if kind == "script" or (not kind and len(texts) == 1 and labels and labels[0] < texts[0]):
        line = texts[0] if texts and texts[0] else width - 1
        speaker = max((i for i in labels if i < line), default=max(line - 1, 0))
        if kind == "script" or _take_turns(columns[speaker], columns[line]):
            scene = [i for i in range(speaker) if len(set(columns[i])) <= len(rows) / 2]
            return ScriptFields(speaker, line, tuple(scene))
    if width == 2:
        is_log = not kind and worded == [1] and _are_numbered(*columns)
        return ScriptFields(None, 1) if is_log else PairFields((0,), 1)
    has_names = all(_NAME.fullmatch(cell) or not cell for cell in rows[0]) if rows else False
    if not kind and (len(texts) < 2 or (has_names and not _are_names(columns[texts[0]][1:]))):
        raise Unrecognised(sheet.file, "has over two columns, and none headed prompt and reply")
    prompt, reply = (texts if len(texts) > 1 else worded if len(worded) > 1 else [0, 1])[:2]
    return PairFields((prompt,), reply)


def _are_codes(cells: Sequence[str]) -> bool:
    """Whether most cells are numbers, dates or IDs."""
    return sum(bool(_CODE.fullmatch(cell)) for cell in cells) > 0.8 * len(cells)


def _are_numbered(stamps: Sequence[str], lines: Sequence[str]) -> bool:
    """Whether the first column only numbers or timestamps the sentences in the second."""
    are_stamps = all(re.fullmatch(r"[\d:./ TZ-]+", mark) for mark in stamps[1:])
    are_sentences = sum(line.endswith((".", "?", "!")) for line in lines) > len(lines) / 2
    return are_stamps and are_sentences and len(set(stamps)) > max(0.9 * len(stamps), 10)


def _are_names(cells: Sequence[str]) -> bool:
    return sum(bool(_NAME.fullmatch(cell)) for cell in cells) > 0.9 * len(cells)


def _are_labels(cells: Sequence[str]) -> bool:
    """Whether the cells are a few short names that repeat, such as speakers or topics."""
    return _are_names(cells) and len(set(cells)) <= len(cells) / 3


def _take_turns(speakers: Sequence[str], lines: Sequence[str]) -> bool:
    """Tells speakers from short prompts, which are grouped, lower case or answered alike."""
    changes = sum(first != second for first, second in itertools.pairwise(speakers))
    are_people = all(not name[:1].islower() or name in _ROLES for name in speakers)
    return are_people and changes >= len(speakers) / 2 and len(set(lines)) > 2 * len(set(speakers))
