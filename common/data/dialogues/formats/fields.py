"""Finds the prompt, reply, speaker and scene by name, in a table's columns or a record's keys."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from common.data.dialogues.conversation import Conversation, Turn, from_speakers

# Each string lists names of equal priority. Earlier strings have higher priority.
_PROMPTS = (
    "prompt question query frage pregunta pergunta domanda vraag вопрос 问题",
    "input message q request pattern problem",
    "user human customer",
    "context",
    "source src",
    "from",
    "text utterance post comment",
)
_REPLIES = (
    "reply response answer output completion antwort respuesta resposta risposta réponse "
    "antwoord ответ 回答",
    "assistant bot target tgt chatbot gpt ai agent chosen solution",
    "a",
    "to",
)
_SPEAKERS = (
    "speaker role character sender author player",
    "from user username person actor who agent",
    "name",
)
_LINES = (
    "utterance text content message line_text spoken_word player_line",
    "dialogue dialog sentence speech value transcript body quote msg said",
    "line",  # Next to one of the names above, this column holds line numbers.
)
_SCENES = {
    *("scene", "episode", "season", "act", "film", "movie"),
    *("conversation", "conv", "dialogue", "dialog", "chat", "thread", "session"),
}
_PARTIES = {"user", "human", "customer", "bot", "chatbot", "assistant", "ai", "agent", "model"}
_FILLERS = {"text", "raw", "name", "id", "no", "number", "num", "idx", "index", "title"}
_BOOKKEEPING = {"id", "uuid", "idx", "type", "role", "date", "time", "timestamp", "at"}
_WEIGHTS = {"weight", "score", "rating", "reward", "rank", "label", "mask", "vote", "train"}
_SWITCHES = {"weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight"}


class PairFields(NamedTuple):
    prompt: tuple[int, ...]  # Several columns are joined, like Alpaca's instruction and input.
    reply: int
    system: int | None = None


class ScriptFields(NamedTuple):
    speaker: int | None
    line: int
    scene: tuple[int, ...] = ()


@functools.lru_cache(maxsize=256)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


@functools.lru_cache(maxsize=256)
def words(name: str) -> list[str]:
    """Splits a name into singular words: `botReplies` gives `bot` and `reply`."""
    parts = re.split(r"[\s_-]+", snake_case(name).rstrip(":").removesuffix("(s)"))
    return [re.sub("ies$", "y", word).removesuffix("s") for word in parts]


def _plain(name: str) -> str:
    """Reduces a name to its main word: `user_input` and `input_text` both give `input`."""
    main = [word for word in words(name) if word not in ("text", "raw")] or ["text"]
    if len(main) == 2 and main[0] in _PARTIES:
        is_speech = main[1] in ("message", "utterance")
        return main[0] if is_speech else main[1].replace("name", "username")
    return "_".join(main)


def matters(name: str, value: object) -> bool:
    """Whether a field carries text or a weight, so that the user must be told if it is ignored."""
    if value is None or value == "" or words(name)[-1] in _BOOKKEEPING:
        return False
    if isinstance(value, bool) or _WEIGHTS.intersection(words(name)):
        return True
    if isinstance(value, dict):
        return any(itertools.starmap(matters, value.items()))
    if isinstance(value, list | tuple):
        return any(matters(name, item) for item in value)
    return isinstance(value, str) and bool(re.search(r"[^\W\d_]{2}", value))


def is_switch(name: str) -> bool:
    """Whether a field says if its reply is to be learned."""
    return snake_case(name) in _SWITCHES


def switch(value: object) -> bool | None:
    """Reads 0, 1, false or true. Any other weight gives None."""
    found = re.fullmatch(r"(0(?:\.0*)?|false)|1(?:\.0*)?|true", str(value).lower())
    return not found[1] if found else None


def _best(names: Sequence[str], ranks: Iterable[str]) -> int | None:
    """Returns the index of the name with the highest priority in `ranks`, such as `_PROMPTS`."""
    return next((i for rank in ranks for i, name in enumerate(names) if name in rank.split()), None)


@functools.lru_cache(maxsize=256)
def named(header: tuple[str, ...]) -> PairFields | ScriptFields | None:
    """Returns the positions of the known names in a header, or None if it lacks the needed ones."""
    names = [_plain(name) for name in header]
    pair, script = _pair(names), _script(header, names)
    has_speakers = script and script.speaker is not None
    if pair and has_speakers and names[pair.reply] in ("to", "target", "agent"):
        return script  # A log of messages, with their sender and their addressee.
    return pair or script


def _pair(names: list[str]) -> PairFields | None:
    prompt: tuple[int | None, int | None]
    task = _best(names, ["instruction", "prompt"])
    if task is not None and names[task] == "instruction":
        prompt = task, _best(names, ["input", "question query", "context"])
    elif task is not None and "input" in names:
        prompt = task, names.index("input")
    else:
        prompt = _best(names, _PROMPTS), None
    if prompt[0] is None or (reply := _best(names, _REPLIES)) is None:
        return None
    system = _best(names, ["system system_prompt system_message"])
    return PairFields(tuple(i for i in prompt if i is not None), reply, system)


def _script(header: Sequence[str], names: list[str]) -> ScriptFields | None:
    bare = ["_".join(w for w in words(name) if w not in _FILLERS) for name in header]
    line = _best(names, _LINES)
    speaker = _best(names, _SPEAKERS[:1])
    speaker = _best(bare, _SPEAKERS[:2]) if speaker is None else speaker
    speaker = _best(names, _SPEAKERS) if speaker is None else speaker
    scene = tuple(i for i, name in enumerate(bare) if name in _SCENES and i != line)
    if line is None or line == speaker or (speaker is None and not scene):
        return None
    return ScriptFields(speaker, line, scene)


def scenes(rows: Iterable[Sequence[str]], fields: ScriptFields) -> Iterator[Conversation]:
    """Yields a conversation for each group of consecutive rows that share a scene."""

    def turn(cells: Sequence[str]) -> Turn:
        return "" if fields.speaker is None else cells[fields.speaker], cells[fields.line]

    scene: list[str] = [""] * len(fields.scene)

    def scene_of(cells: Sequence[str]) -> list[str]:
        nonlocal scene  # A spreadsheet often names a scene on its first row only.
        scene = [cells[i] or above for i, above in zip(fields.scene, scene, strict=True)]
        return scene

    for _, run in itertools.groupby(rows, scene_of):
        turns = list(map(turn, run))
        if fields.speaker is not None:  # A row that nobody speaks is a stage direction.
            turns = [(speaker.strip(), said) for speaker, said in turns if speaker]
        yield from by_speakers(turns)


def by_speakers(turns: Sequence[Turn]) -> Iterator[Conversation]:
    """Yields one conversation, or one per question if the speakers are `Q` and `A`."""
    roles = [re.sub(r"[\d\s.]+$", "", speaker.lower()) for speaker, _ in turns]
    asks = [role in ("q", "question", "prompt") for role in roles]
    starts = [i for i in range(1, len(turns)) if asks[i] and not asks[i - 1]]
    for start, end in itertools.pairwise([0, *starts, len(turns)]):
        yield from_speakers(turns[start:end])
