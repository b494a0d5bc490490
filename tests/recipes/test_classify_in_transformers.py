"""The sentence encoder against transformers, which runs in the benchmark environment."""

import json
import subprocess

import numpy as np
import pytest

from common.data import SentenceEncoder
from common.data.classification.batches import padded
from common.nn import Bert
from recipes import classify
from tests.support import ROOT, SAMPLES, tiny_bert

pytestmark = pytest.mark.transformers

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    *("Where is my card?", "  Zoë's  CAFÉ\tcosts £2.50 🙂 ", "Wie spät ist es?\nGröße ﬁ"),
    *("我的卡在哪里", "Где моя карта?", "a [SEP] b </s>", ""),
]
THEIRS = """
import json, sys, torch, transformers
name, texts, pooling = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
model = transformers.AutoModel.from_pretrained(name)
ids = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
states = [model(torch.tensor([each])).last_hidden_state[0] for each in ids]
vectors = torch.stack([each[0] if pooling == "cls" else each.mean(0) for each in states])
print(json.dumps([ids, torch.nn.functional.normalize(vectors).tolist()]))
"""


@pytest.fixture
def online(monkeypatch):
    """A model is downloaded, unless it is in the cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_HUB_OFFLINE")


def assert_agrees(name, texts, pooling="mean"):
    base = SentenceEncoder(name, SentenceEncoder.identify(name))
    python = ROOT / ".venv-benchmark/bin/python"
    command = [python, "-c", THEIRS, name, json.dumps(texts), pooling]
    ids, vectors = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ours, config = base.tokenize(texts), base.config
    assert [[config.cls_id, *each, config.sep_id] for each in ours] == ids
    batch = padded(ours, np.arange(len(ours)), max(map(len, ours)))
    np.testing.assert_allclose(Bert(config, base.read, False)(batch), vectors, atol=1e-5)


@pytest.mark.parametrize("name", [classify.Settings.pretrained, MULTILINGUAL])
def test_a_published_encoder(online, name):
    assert_agrees(name, TEXTS)


def test_an_encoder_that_pools_its_first_token(tmp_path):
    folder = tiny_bert.write(tmp_path, pooling="cls_token", num_hidden_layers=2)
    assert_agrees(str(folder), ["My parcel is late!", "refund"], "cls")


def test_the_multilingual_encoder_answers_in_other_languages(online, recipe, tmp_path):
    recipe("classify", f"--data={SAMPLES}/faq.csv", f"--pretrained={MULTILINGUAL}", "-md", tmp_path)
    stdin = "Wie setze ich mein Passwort zurück?\n¿Cuánto cuesta el envío?\n"
    assert recipe("classify", "--mode=chat", "-md", tmp_path, stdin=stdin).out.splitlines() == [
        "Open Settings, choose Security, and click Reset password.",
        "Shipping is 4.99, and free above 50 euros.",
    ]
