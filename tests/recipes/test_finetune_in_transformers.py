"""The recipe against transformers, which runs in the benchmark environment."""

import json
import subprocess

import numpy as np
import pytest

from common import tf
from common.data import UNSCORED, ChatFormat, Message, Rows
from common.data.pretrained import weights
from common.hardware.graphs import graph_of
from recipes import finetune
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
        output = model(torch.tensor([ids]), labels=torch.tensor([ids]))
        answer["logits"] = output.logits[0, -10:].tolist()
        if model.num_parameters() < 1e6:
            output.loss.backward()
            answer["gradients"] = {k: v.grad.tolist() for k, v in model.named_parameters()}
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


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
def test_the_gradients_of_a_row_that_is_computed_in_chunks(theirs, tmp_path, family):
    tiny_llama.write(tmp_path, max_position_embeddings=1024, **tiny_llama.FAMILIES[family])
    answer = theirs(tmp_path, [Message("user", "Tea or jam? " * 50)], count=1)
    tuned, ids = Tuned(tmp_path, tuning="full"), np.int32([answer["ids"]])
    order = np.arange(ids.size, dtype=np.int32)[None]
    rows = Rows(ids, order, 0 * order, np.int32([[*ids[0, 1:], UNSCORED]]))

    def gradients():
        with tf.GradientTape() as tape:
            losses = finetune.reply_loss(tuned.model, rows, training=True).values
            loss = tf.reduce_mean(losses[0, :-1])
        return tape.gradient(loss, {v.name: v.value for v in tuned.model.trainable_variables})

    values = {}
    for role, gradient in graph_of(gradients)().items():
        whole = tf.convert_to_tensor(gradient).numpy()
        values |= {role: whole, f"{role}.0": whole[0], f"{role}.1": whole[1]}
    for name, gradient in weights.unfused(values, tuned.base.config):
        np.testing.assert_allclose(gradient, answer["gradients"][name], atol=1e-4, err_msg=name)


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
