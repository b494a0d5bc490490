"""Turns messages into a model's tokens, with the model's own chat template and tokenizer."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import tokenizers

from common.base.errors import UserError
from common.data.messages import Message
from common.data.pretrained import hub, template
from common.data.pretrained.hub import Json

# This noncharacter is put inside text that spells a special token, so that the text stays text.
# The tokenizer removes it after it has found the real special tokens.
_BREAK = "\ufdd0"


class ChatFormat:
    def __init__(self, folder: Path, training_date: datetime | None = None):
        """Some templates write the date. Training uses a fixed one, so that a run can resume."""
        self._folder, self._training_date = folder, training_date or datetime.now()
        settings = {
            **hub.read_json(folder / "special_tokens_map.json", optional=True),
            **hub.read_json(folder / "tokenizer_config.json"),
        }
        self._tokenizer = _tokenizer(folder, settings)
        self.size = self._tokenizer.get_vocab_size()
        specials = [each.content for each in self._tokenizer.added_tokens.values() if each.special]
        self._special = "|".join(map(re.escape, specials)) or "(?!)"
        self.named_tokens = {  # Such as bos_token, which templates use.
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self.template = _template(folder, settings)
        # The IDs that end a reply.
        self.ends = {self.id_of(self.named_tokens.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            ids = hub.read_json(folder / name, optional=True).get("eos_token_id")
            self.ends.update(ids if isinstance(ids, list) else [ids])

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Returns the IDs that the model reads before it replies to these messages."""
        return self.encode(self.prompt_text(messages))

    def prompt_text(self, messages: Sequence[Message]) -> str:
        return self._render(datetime.now(), (messages, True))[0]

    def answered(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """Returns the IDs up to the end token of the final reply, and where that reply starts."""
        texts = self._render(self._training_date, (messages[:-1], True), (messages, False))
        prompt, whole = map(self.encode, texts)
        if messages[-1].content[:1].isspace() and whole[: len(prompt)] != prompt:
            # The reply's indentation has merged with the prompt's last token. That cannot happen
            # when the model generates the reply, so the two are encoded separately.
            apart = prompt + self.encode(texts[1].removeprefix(texts[0]))
            whole = apart if self.decode(apart) == self.decode(whole) else whole
        start = shared_length(prompt, whole)
        ends = [i for i in range(start, len(whole)) if whole[i] in self.ends]
        if not ends or not start:
            self._refuse("it puts no prompt before a reply, or no eos_token after it.")
        return whole[: ends[0] + 1], start

    @functools.cached_property
    def reply_opening(self) -> str:
        """What the template puts between the prompt and every reply: Qwen3's empty <think>."""
        messages = [Message("user", "Hello"), Message("assistant", "Goodbye")]
        prompt, whole = self._render(self._training_date, (messages[:1], True), (messages, False))
        opening = whole[len(prompt) :].partition("Goodbye")[0] if whole.startswith(prompt) else ""
        return opening if opening.strip() else ""

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, including its special tokens."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def decoder(self) -> Callable[[int], str | None]:
        """Returns a function that takes a reply's IDs one by one, and returns any new text."""
        return self._tokenizer.decode_stream(skip_special_tokens=True).step

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def words(self) -> dict[str, int]:
        """Returns the tokens that start a word and hold only letters, in the order of their IDs."""
        twice = (self._tokenizer.decode([id_, id_]).split() for id_ in range(self.size))
        return {
            parts[0]: id_
            for id_, parts in enumerate(twice)
            if len(parts) == 2 and parts[0].isalpha()
        }

    def _render(self, now: datetime, *chats: tuple[Sequence[Message], bool]) -> list[str]:
        """Each chat is some messages, and whether to add the generation prompt."""

        def as_text(content: str) -> str:
            whole = content.encode(errors="replace").decode()  # Replaces lone surrogates.
            return re.sub(f"(?={self._special})(.)", rf"\1{_BREAK}", whole, flags=re.DOTALL)

        contexts = [
            {
                **self.named_tokens,
                "messages": [{"role": role, "content": as_text(text)} for role, text in messages],
                "add_generation_prompt": add_generation_prompt,
            }
            for messages, add_generation_prompt in chats
        ]
        try:
            return template.render(self.template, contexts, now)
        except template.TemplateError as error:
            self._refuse(error)

    def _refuse(self, why: object) -> NoReturn:
        raise UserError(f"The chat template of {self._folder} fails: {why}") from None


def _template(folder: Path, settings: Json) -> str:
    source = settings.get("chat_template")
    if (path := folder / "chat_template.jinja").exists():
        source = path.read_text(encoding="utf-8")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        raise UserError(f"{folder} has no chat template. Give --pretrained the Instruct model.")
    return source


def _tokenizer(folder: Path, settings: Json) -> "tokenizers.CompiledTokenizer":
    """Loads tokenizer.json, with the changes that transformers makes when it builds a prompt."""
    if tokenizers.__version__.startswith("0."):
        raise UserError(
            f"tokenizers {tokenizers.__version__} is too old. Installing transformers downgrades "
            "it.\nRun `pip install 'tokenizers>=1'`, and give transformers its own environment."
        )
    path = folder / "tokenizer.json"
    stored = dict(hub.read_json(path))
    stored.update(truncation=None, padding=None)
    try:
        # Llama 2's file adds a space after each special token. That is right only with `legacy`.
        family = hub.read_json(folder / "config.json", optional=True).get("model_type")
        is_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
        if is_llama_class and stored["model"].get("byte_fallback") and family != "mistral":
            scheme = "always" if settings.get("legacy") else "first"
            scheme = "never" if settings.get("add_prefix_space") is False else scheme
            metaspace = {"replacement": "▁", "prepend_scheme": scheme, "split": False}
            stored |= {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", **metaspace}}
        remove_break = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        own = stored.get("normalizer") or {}
        steps = [remove_break, *own.get("normalizers", [own] if own else [])]
        stored["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in stored.get("added_tokens", ()):
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(stored)).compile()
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Get another copy.") from None


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of their common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
