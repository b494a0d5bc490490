"""The recipe against transformers, which runs in the benchmark environment."""

import json
import subprocess

import numpy as np
import pytest

from common.data import ChatFormat, Message
from tests.support import ROOT, tiny_llama
from tests.support.tuned import MESSAGES, Tuned, as_json, default_model

pytestmark = pytest.mark.transformers

THEIRS = """
import json, sys, torch, transformers
for line in sys.stdin:
    folder, messages, count = json.loads(line)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = {"ids": ids}
    if count:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(loading.values()), loading
        answer["logits"] = model(torch.tensor([ids])).logits[0, -10:].tolist()
        whole = model.generate(torch.tensor([ids]), max_new_tokens=count)
        answer["reply"] = whole[0, len(ids) :].tolist()
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(scope="module")
def theirs():
    """Returns transformers' prompt and, with a `count` of tokens, its logits and default reply."""
    command, pipe = [ROOT / ".venv-benchmark/bin/python", "-c", THEIRS], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def ask(folder, messages=MESSAGES, count=0):
            request = [str(folder), as_json(messages), count]
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def assert_agrees(tuned, answer):
    assert tuned.format.prompt(MESSAGES) == answer["ids"]
    np.testing.assert_allclose(tuned.logits(answer["ids"]), answer["logits"], atol=1e-3)
    assert tuned.greedy_ids(answer["ids"], len(answer["reply"])) == answer["reply"]


def test_the_default_model(theirs):
    folder = default_model()
    assert_agrees(Tuned(folder, change=0, xla=True), theirs(folder, count=8))


@pytest.mark.parametrize("family", tiny_llama.FAMILIES)
def test_each_family_before_tuning_and_as_an_export(theirs, tmp_path, family):
    folder = tiny_llama.write(tmp_path / "base", vocab_size=258, **tiny_llama.FAMILIES[family])
    before = theirs(folder, count=12)
    assert_agrees(Tuned(folder, change=0), before)

    # The export must be greedy as chat is, and supply the system prompt.
    sampling = {"do_sample": True, "temperature": 9.0, "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    tuned = Tuned(folder, system=MESSAGES[0].content)
    after = theirs(tuned.export(tmp_path / "out"), MESSAGES[1:], count=12)
    assert_agrees(tuned, after)
    assert not np.allclose(before["logits"], after["logits"], atol=0.1)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str
)
@pytest.mark.parametrize("name", ["LlamaTokenizer", "PreTrainedTokenizerFast"])
def test_the_space_after_a_special_token(theirs, tmp_path, family, settings, name):
    tiny_llama.write_like_llama_2(tmp_path, settings | {"tokenizer_class": name}, model_type=family)
    assert ChatFormat(tmp_path).prompt(MESSAGES) == theirs(tmp_path)["ids"]


def test_a_templates_variables_and_the_stored_padding_and_truncation(theirs, tmp_path):
    opening = (
        "{% if tools is not none or documents is not none %}Tools{% endif %}"
        "{{ strftime_now('%Y') }}{{ {'a': '<é>'} | tojson }}{% generation %}G{% endgeneration %}"
        "{% for i in range(9) %}{% if i > 1 %}{% break %}{% endif %}\n  {{ i }}{% endfor %}"
    )
    tiny_llama.write(tmp_path, template=opening + tiny_llama.TEMPLATE)
    tiny_llama.edit(tmp_path / "tokenizer.json", **tiny_llama.PADDING_AND_TRUNCATION)
    asked = [Message("user", "Tea?")]
    assert ChatFormat(tmp_path).prompt(asked) == theirs(tmp_path, asked)["ids"]
