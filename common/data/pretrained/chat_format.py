"""Messages as a model's tokens, by its own chat template and tokenizer."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common.base.errors import UserError
from common.data.messages import Message
from common.data.pretrained import hub

# Put inside what a message spells like a special token. Unicode keeps it for such private use.
_BREAK = "\ufdd0"


class ChatFormat:
    def __init__(self, folder: Path):
        self._folder, path = folder, folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(path).compile()
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read ({error}). Get another copy.") from None
        self.size = self._tokenizer.get_vocab_size()
        added = self._tokenizer.added_tokens.items()
        self._specials = {token.content: id_ for id_, token in added if token.special}
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special = "|".join(map(re.escape, longest_first)) or "(?!)"

        settings = {
            **hub.read_json(folder / "special_tokens_map.json", optional=True),
            **hub.read_json(folder / "tokenizer_config.json"),
        }
        self._names = {  # Such as bos_token, which templates use.
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self._template = self._compiled(settings.get("chat_template"))
        self.ends = {self._tokenizer.token_to_id(self._names.get("eos_token", ""))}  # Of a reply.
        for name in ("config.json", "generation_config.json"):
            ids = hub.read_json(folder / name, optional=True).get("eos_token_id")
            self.ends.update(ids if isinstance(ids, list) else [ids])

    def _compiled(self, source: str | list[dict[str, str]] | None) -> jinja2.Template:
        if (path := self._folder / "chat_template.jinja").exists():
            source = path.read_text(encoding="utf-8")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        if not source:
            raise UserError(
                f"{self._folder} has no chat template. Give --pretrained the Instruct model."
            )
        # These tags only mark the replies.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return sandbox.from_string(source, {"raise_exception": self._refuse})
        except jinja2.TemplateError as error:
            self._refuse(error)

    def _refuse(self, why: object) -> NoReturn:
        raise UserError(f"The chat template of {self._folder} fails: {why}") from None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """What the model reads before it replies to these."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def answered(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """The ids up to the end mark of the last message, a reply; and where that reply begins."""
        prompt, whole = self.prompt(messages[:-1]), self._encode(self._render(messages))
        start = shared_length(prompt, whole)
        ends = [i for i in range(start, len(whole)) if whole[i] in self.ends]
        if not ends or not start:
            self._refuse("it puts no prompt before a reply, or no eos_token after it.")
        return whole[: ends[0] + 1], start

    def decoder(self) -> Callable[[int], str | None]:
        """From each id of a reply to the text that it completes."""
        return self._tokenizer.decode_stream(skip_special_tokens=True).step

    def words(self) -> dict[str, int]:
        """The id of each token that begins a word and holds only letters, in the order of ids."""
        twice = (self._tokenizer.decode([id_, id_]).split() for id_ in range(self.size))
        return {
            parts[0]: id_
            for id_, parts in enumerate(twice)
            if len(parts) == 2 and parts[0].isalpha()
        }

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        def as_text(content: str) -> str:
            whole = content.encode(errors="replace").decode()  # With no half of a surrogate pair.
            return re.sub(f"(?={self._special})(.)", rf"\1{_BREAK}", whole, flags=re.DOTALL)

        listed = [{"role": role, "content": as_text(content)} for role, content in messages]
        try:
            return self._template.render(
                self._names, messages=listed, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError, OverflowError) as error:
            self._refuse(error)

    def _encode(self, text: str) -> list[int]:
        encode = self._tokenizer.encode
        if _BREAK not in text:
            return list(encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for part in re.split(f"({self._special})", text):
            if part in self._specials:  # Unbroken, so the template wrote it.
                ids.append(self._specials[part])
            else:
                plain = part.replace(_BREAK, "")
                ids += encode(plain, add_special_tokens=False, encode_special_tokens=True).ids
        return ids


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids they begin with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
