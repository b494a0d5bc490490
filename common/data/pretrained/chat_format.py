"""Turns messages into a model's tokens, with the model's own chat template and tokenizer."""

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

# This noncharacter is put inside text that spells a special token, so that the text stays text.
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
        # The IDs that end a reply.
        self.ends = {self._tokenizer.token_to_id(self._names.get("eos_token", ""))}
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
        # transformers' `generation` tags only mark the replies, and do not change the text.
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
        """Returns the IDs that the model reads before it replies to these messages."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def answered(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """Returns the IDs up to the end token of the final reply, and where that reply starts."""
        prompt, whole = self.prompt(messages[:-1]), self._encode(self._render(messages))
        start = shared_length(prompt, whole)
        ends = [i for i in range(start, len(whole)) if whole[i] in self.ends]
        if not ends or not start:
            self._refuse("it puts no prompt before a reply, or no eos_token after it.")
        return whole[: ends[0] + 1], start

    def decoder(self) -> Callable[[int], str | None]:
        """Returns a function that takes a reply's IDs one by one, and returns any new text."""
        return self._tokenizer.decode_stream(skip_special_tokens=True).step

    def words(self) -> dict[str, int]:
        """Returns the tokens that start a word and hold only letters, in the order of their IDs."""
        twice = (self._tokenizer.decode([id_, id_]).split() for id_ in range(self.size))
        return {
            parts[0]: id_
            for id_, parts in enumerate(twice)
            if len(parts) == 2 and parts[0].isalpha()
        }

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        def as_text(content: str) -> str:
            whole = content.encode(errors="replace").decode()  # Replaces lone surrogates.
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
            if part in self._specials:  # It has no _BREAK, so the template wrote it.
                ids.append(self._specials[part])
            else:
                plain = part.replace(_BREAK, "")
                ids += encode(plain, add_special_tokens=False, encode_special_tokens=True).ids
        return ids


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of their common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
