"""The recipe against transformers, which runs in the benchmark environment."""

import json
import subprocess

import numpy as np
import pytest

from common.data import Message, Pretrained
from recipes import finetune
from tests.support import ROOT, SAMPLES, tiny_llama

pytestmark = pytest.mark.transformers

MESSAGES = [
    *(Message("system", "Be brief."), Message("user", "Is Zoë's tea 2.50?")),
    *(Message("assistant", "Yes. 🙂"), Message("user", "And the jam?")),
]
THEIRS = """
import json, sys, torch, transformers
name, messages = sys.argv[1], json.loads(sys.argv[2])
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
logits = model(torch.tensor([ids])).logits[0, -20:]
print(json.dumps([ids, logits.tolist()]))
"""
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def opened(name):
    return Pretrained(str(name), Pretrained.identify(str(name)))


def assert_agrees(model, format, name):
    listed = json.dumps([message._asdict() for message in MESSAGES])
    command = [ROOT / ".venv-benchmark/bin/python", "-c", THEIRS, name, listed]
    ids, logits = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert format.prompt(MESSAGES) == ids
    order = np.arange(len(ids), dtype=np.int32)[None]
    vectors, _ = model(np.int32([ids]), order, np.tri(len(ids), dtype=bool)[None])
    np.testing.assert_allclose(model.logits(vectors[-20:]), logits, atol=1e-3)


def test_the_default_model(monkeypatch):
    """It is downloaded, unless it is in the cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    base = opened(finetune.Settings.pretrained)
    assert_agrees(finetune.Llama(base, finetune.Settings()), base.chat_format, base.folder)


def test_an_export_of_a_model_with_the_other_options(recipe, tmp_path):
    rope = LLAMA_3 | {"original_max_position_embeddings": 64}
    options = {"tie_word_embeddings": False, "head_dim": 16, "rope_scaling": rope}
    base = opened(tiny_llama.write(tmp_path / "base", **options))
    flags = f"--pretrained={base.folder}", f"--data={SAMPLES}/dialogues.tsv", "--learning_rate=0.01"
    paths = f"--model_dir={tmp_path}/run", f"--export_dir={tmp_path}/out"
    recipe("finetune", *flags, *paths, "--train_steps=5")
    model = finetune.Llama(base, finetune.Settings())
    with np.load(next(tmp_path.glob("run/checkpoints/*.npz"))) as saved:
        for weight in model.lora.weights:
            weight.assign(saved[f"model/lora/{weight.name}.0"])
    assert_agrees(model, base.chat_format, tmp_path / "out")
