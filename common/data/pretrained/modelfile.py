"""Writes the Modelfile from which `ollama create` builds a model."""

import itertools
import json
import re

from common.base import console
from common.base.errors import UserError
from common.data.messages import Message
from common.data.pretrained import gguf_file
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.config import LlamaConfig
from common.data.pretrained.settings import TOP_K, GenerationSettings

_CONTEXT = 4096  # Ollama's default.
_MARK = "\ue000"  # Stands for a message's text.
_TEMPLATE = (
    "{{ $turn := false }}{{ range .Messages }}"
    '{{ if eq .Role "user" }}'
    "{{ if $turn }}{{ %(after_reply)s }}"
    "{{ else if $.System }}{{ %(before_system)s }}{{ $.System }}{{ %(after_system)s }}"
    "{{ else }}{{ %(start)s }}{{ end }}{{ .Content }}{{ $turn = true }}"
    '{{ else if eq .Role "assistant" }}{{ %(before_reply)s }}{{ .Content }}{{ end }}'
    "{{ end }}{{ %(before_new_reply)s }}"
)


def text(format: ChatFormat, config: LlamaConfig, system: str, settings: GenerationSettings) -> str:
    """`format` has the export's template, in which `system` is the default system prompt."""
    lines = ["FROM ./model.gguf"]
    if template := _go_template(format):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        console.warn(
            "the chat template cannot be translated for Ollama, so the Modelfile has no TEMPLATE. "
            "Ollama will guess one from the GGUF file. llama.cpp uses the original."
        )
    # A Modelfile cannot escape quotes. The template holds the default system prompt as well.
    if system and '"' not in system:
        lines.append(f'SYSTEM """{system}"""')
    parameters = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": TOP_K,
        "repeat_penalty": 1,
        "num_predict": settings.max_tokens,
        "num_ctx": min(_CONTEXT, gguf_file.context_length(config)),
    }
    return "\n".join([*lines, *(f"PARAMETER {k} {v}" for k, v in parameters.items())]) + "\n"


def _go_template(format: ChatFormat) -> str:
    """Translates the chat template for Ollama, whose templates use Go's syntax.

    It renders some chats, and copies the text between their messages. It returns "" if that text
    depends on a turn's position in the chat.
    """

    def between(*roles: str) -> list[str]:
        messages = [Message(role, f"{_MARK}{i}{_MARK}") for i, role in enumerate(roles)]
        parts = re.split(f"{_MARK}(\\d){_MARK}", format.prompt_text(messages))
        return parts[::2] if parts[1::2] == [str(i) for i in range(len(roles))] else []

    turns = "user", "assistant", "user", "assistant", "user"
    start, before_reply, after_reply, *_, last = between(*turns) or [""] * 4
    try:
        before_system, after_system, *_ = between("system", "user") or [start, "\n\n"]
        openings = {(): [start], ("system",): [before_system, after_system]}
    except UserError:  # The template has no system role, so the prompt joins the first message.
        before_system, after_system, openings = start, "\n\n", {(): [start]}
    for (first, opening), count in itertools.product(openings.items(), range(3)):
        expected = [*opening, *[before_reply, after_reply] * count, last]
        if between(*first, *turns[: 2 * count + 1]) != expected:
            return ""
    pieces = {
        "start": start,
        "before_system": before_system,
        "after_system": after_system,
        "before_reply": before_reply,
        "after_reply": after_reply,
        "before_new_reply": last + format.reply_opening,
    }
    return _TEMPLATE % {name: _go_string(piece) for name, piece in pieces.items()}


def _go_string(text: str) -> str:
    return json.dumps(text.replace('"', _MARK), ensure_ascii=False).replace(_MARK, r"\x22")
