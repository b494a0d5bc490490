"""A model's chat template and tokenizer. test_finetune_in_transformers.py compares them too."""

from datetime import datetime

import pytest
import tokenizers

from common import UserError
from common.data import ChatFormat, Message
from common.data.pretrained import template_worker
from tests.support import tiny_llama
from tests.support.tiny_llama import END, START

CHAT = [Message("user", "Tea?"), Message("assistant", "No.")]
LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def test_the_stored_padding_and_truncation_are_not_used(tmp_path):
    path = tiny_llama.write(tmp_path) / "tokenizer.json"
    tiny_llama.edit(path, **tiny_llama.PADDING_AND_TRUNCATION)
    ids, start = ChatFormat(tmp_path).answered(CHAT)
    assert ids[:start] == [START, *b"u\nTea?", END, 10, START, *b"a\n"]
    assert ids[start:] == [*b"No.", END]


def test_there_are_no_tools_and_training_keeps_its_date(tmp_path):
    opening = "{% if tools is not none %}Tools{% endif %}{{ strftime_now('%Y') }}"
    tiny_llama.write(tmp_path, template=opening + tiny_llama.TEMPLATE)
    format = ChatFormat(tmp_path, datetime(1999, 1, 1))
    assert format.answered(CHAT)[0][:5] == [*b"1999", START]
    assert format.prompt_text(CHAT[:1]).startswith(f"{datetime.now().year}<|start|>")


@pytest.mark.parametrize(("legacy", "start"), [(False, "<s>[INST]"), (True, "<s> [INST]")])
def test_only_a_legacy_tokenizer_adds_a_space_after_a_special_token(tmp_path, legacy, start):
    format = ChatFormat(tiny_llama.write_like_llama_2(tmp_path, {"legacy": legacy}))
    assert format.decode(format.prompt(CHAT[:1])) == f"{start} Tea? [/INST]"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 'a' * 10**10 }}", "1 GiB of memory"),
        ("{{ 'a' | center(10**6) }}", "it writes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param(LOOP, "runs for more than", marks=pytest.mark.slow),
        pytest.param("{{ 9 ** (9 ** 9) > 1 }}", "runs for more than", marks=pytest.mark.slow),
    ],
)
def test_a_templates_work_is_limited_and_the_next_one_still_renders(tmp_path, template, cause):
    with pytest.raises(UserError, match=cause):
        ChatFormat(tiny_llama.write(tmp_path, template=template)).prompt(CHAT)
    long = [Message("user", "x" * 2 * template_worker.MAX_ADDED_CHARACTERS)]
    assert long[0].content in ChatFormat(tiny_llama.write(tmp_path)).prompt_text(long)


def test_a_downgraded_tokenizers_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "0.22.2")
    with pytest.raises(UserError, match="Installing transformers downgrades it"):
        ChatFormat(tiny_llama.write(tmp_path))
