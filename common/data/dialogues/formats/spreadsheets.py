"""CSV, TSV and Excel: one pair per row, or a script with a column for the speaker."""

import datetime
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from common.base.errors import UserError
from common.data.dialogues.conversation import ContextOnly, Exchange, Reading, Unrecognised, chained
from common.data.dialogues.formats import fields
from common.data.dialogues.formats.fields import PairFields, ScriptFields
from common.data.files import delimited, workbooks
from common.data.files.archives import File, report_skipped

SAMPLE_ROWS = 1000

_CODE = re.compile(r"[\d\W_]*|[A-Za-z_-]{0,8}\d[\w:.+/ -]*\d|[A-Za-z_-]{1,8}\d|[\da-f-]{16,}")
_NAME = re.compile(r"[^\W\d][\w.'-]*(?: [\w.'-]+){0,2}(?<![.])")
_ROLES = {"user", "human", "bot", "assistant", "system", "agent", "customer", "me", "a", "b"}


class Sheet(NamedTuple):
    file: File
    delimiter: str  # A sheet of a workbook has none.
    rows: Callable[[], Iterator[delimited.Row]]
    sample: list[list[str]]  # The first rows.
    header: int  # The index of the header row in the sample, or -1.
    named: PairFields | ScriptFields | None


def opened(file: File) -> Sheet:
    layout = delimited.find_layout(file)
    return _sampled(file, layout.delimiter, partial(delimited.rows, file, layout, keep_spaces=True))


def _sampled(file: File, delimiter: str, rows: Callable[[], Iterator[delimited.Row]]) -> Sheet:
    sample: list[list[str]] = []
    try:
        for _, cells in itertools.islice(rows(), SAMPLE_ROWS):
            sample.append([cell.strip() for cell in cells])
    except UserError:
        pass  # The file may not be a table. If it is one, `read` raises the same error.
    for i, cells in enumerate(sample[:10]):
        if named := fields.named(tuple(cells)):
            return Sheet(file, delimiter, rows, sample, i, named)
    return Sheet(file, delimiter, rows, sample, -1, None)


def read_workbook(file: File, kind: str) -> list[Reading]:
    """Reads every visible sheet with a known header, or a workbook's only sheet by its content."""
    sheets = []
    with workbooks.opened(file) as found:
        for each in found:
            named = replace(file, path=f"{file.path}, sheet {each.title!r}")
            if not each.is_visible:
                report_skipped(named.path, "is hidden")
            elif rows := _cells(each):
                sheets.append(_sampled(named, "", partial(iter, rows)))
    if len(sheets) > 1 and not kind:
        for sheet in sheets:
            if not sheet.named:
                report_skipped(sheet.file.path, "has no columns headed question and answer")
        sheets = [sheet for sheet in sheets if sheet.named]
    return [read(sheet, kind) for sheet in sheets]


def _cells(sheet: workbooks.Sheet) -> list[delimited.Row]:
    """Returns the cells as text, without the blank rows and columns."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.15g}"
        if isinstance(value, datetime.datetime | datetime.time):
            return str(value).removesuffix(" 00:00:00").removesuffix(":00")
        written = "" if value is None else re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))
        return written if written.strip() else ""

    rows = [(number, list(map(text, values))) for number, values in sheet.rows()]
    used = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell})
    return [(n, [c[i] if i < len(c) else "" for i in used]) for n, c in rows if any(c)]


def read(sheet: Sheet, kind: str = "") -> Reading:
    """`kind` is "pairs" or "script", if the user has said which."""
    unwanted = {"pairs": ScriptFields, "script": PairFields}.get(kind, ())
    chosen = sheet.named
    if chosen is None or isinstance(chosen, unwanted):
        chosen = _by_content(sheet, kind)
    header = sheet.sample[sheet.header] if sheet.named else []
    width = len(header) or max(_width(sheet.sample), 2)
    if not sheet.delimiter:  # Every row of a workbook has the same columns.
        width = max(width, len(sheet.sample[0]))
    titles = [header[i] if header and header[i] else f"column {i + 1}" for i in range(width)]
    if isinstance(chosen, ScriptFields):
        used = {chosen.speaker, chosen.line, *chosen.scene}
    else:
        used = {*chosen.prompt, chosen.reply, chosen.system}
    switches = [i for i, title in enumerate(titles) if fields.is_switch(title) and i not in used]
    said = chosen.line if isinstance(chosen, ScriptFields) else chosen.reply
    ignored: list[str] = []

    def rows() -> Iterator[list[str]]:
        unused = set(range(width)) - used
        for cells in _rows(sheet, width):
            for i in switches:
                if (is_learned := fields.switch(cells[i])) is not None:
                    cells[i] = ""
                    cells[said] = cells[said] if is_learned else ContextOnly(cells[said])
            for i in sorted(i for i in unused if fields.matters(titles[i], cells[i])):
                ignored.append(titles[i])
                unused.remove(i)
            yield cells

    if isinstance(chosen, ScriptFields):
        scene = " + ".join(titles[i] for i in chosen.scene)
        title = f"a script (lines from {titles[chosen.line]}{scene and f', within each {scene}'})"
        return Reading(title, list(fields.scenes(rows(), chosen)), ignored)
    title = f"pairs ({' + '.join(titles[i] for i in chosen.prompt)}, then {titles[chosen.reply]})"
    column = chosen.system
    runs = itertools.groupby(rows(), lambda cells: "" if column is None else cells[column])
    groups = (chained((_exchange(cells, chosen) for cells in run), system) for system, run in runs)
    return Reading(title, list(itertools.chain.from_iterable(groups)), ignored)


def _exchange(cells: Sequence[str], pair: PairFields) -> Exchange:
    if len(pair.prompt) == 1:
        return cells[pair.prompt[0]], cells[pair.reply]
    return "\n".join(filter(None, (cells[i] for i in pair.prompt))), cells[pair.reply]


def _rows(sheet: Sheet, width: int) -> Iterator[list[str]]:
    for index, (number, cells) in enumerate(sheet.rows()):
        if index < sheet.header:
            report_skipped(f"{sheet.file.path}, line {number}", "is above the header row")
        if index <= sheet.header:
            continue
        if len(cells) != width:
            if any(cells[width:]):
                raise UserError(
                    f"{sheet.file.path}, line {number}: {len(cells)} cells where {width} are "
                    f"expected.\nPut quotes around any cell that contains "
                    f"{sheet.delimiter!r}. If each line is one turn, pass "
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
