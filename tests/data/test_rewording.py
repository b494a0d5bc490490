import json
from types import SimpleNamespace

import numpy as np
import pytest

from common.data import Chat, ChatFormat, Rewording, training_rows
from common.data.pretrained.rewording import Thesaurus
from tests.support import tiny_llama

PAIRS = [
    ("How do I pay an invoice?", "By card."),
    ("How do I get a refund?", "Write to us."),
    ("How do I find the shop?", "It is in Porto."),
]
CHATS = [Chat("", [pair]) for pair in PAIRS]


@pytest.fixture(scope="module")
def base():
    """Of its 300 words, "bill" and "refund" lie beside "invoice"."""
    words = ["invoice", "bill", "refund", *(f"w{i}" for i in range(297))]
    embedding = np.random.default_rng(0).normal(size=(300, 64)).astype(np.float32)
    embedding[1:3] = embedding[0] + 0.1 * embedding[1:3]
    format = SimpleNamespace(words=lambda: {word: id_ for id_, word in enumerate(words)})
    return SimpleNamespace(chat_format=format, weights={"embedding": embedding})


def prompts(base, share, chat=CHATS[0]):
    reword, random = Rewording(CHATS, base, share), np.random.default_rng(0)
    pairs = [reword(chat, random).exchanges[0] for _ in range(400)]
    assert {reply for _, reply in pairs} == {chat.exchanges[0][1]}
    return [prompt for prompt, _ in pairs]


def test_the_thesaurus_ranks_words_by_their_vectors(base):
    thesaurus = Thesaurus(base)
    assert set(thesaurus.near("invoice")[:3]) == {"invoice", "bill", "refund"}
    assert thesaurus.near("unheard") == []


def test_a_rewording_takes_alike_words_but_none_of_another_question(base):
    said = " ".join(prompts(base, 1.0)).lower()
    assert all(word in said for word in ("invoice", "bill", "card"))
    assert not any(word in said for word in ("refund", "shop", "porto"))


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_the_rest_stay_as_they_were_written(base, share):
    assert prompts(base, share).count(PAIRS[0][0]) / 400 == pytest.approx(1 - share, abs=0.08)


@pytest.mark.parametrize("prompt", ["?", "👍", "退款要多久"])
def test_a_prompt_with_no_known_word_is_kept_within(base, prompt):
    assert all(prompt in each for each in prompts(base, 1.0, Chat("", [(prompt, "Yes.")])))


def test_words_are_the_tokens_that_begin_one(tmp_path):
    tokenizer = tiny_llama.tokenizer()
    tokenizer["added_tokens"] = []
    tokenizer["model"]["vocab"] |= {"Ġtea": 256, "ing": 257, "Ġ42": 258}
    (tiny_llama.write(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert ChatFormat(tmp_path).words() == {"tea": 256}


@pytest.mark.parametrize(
    ("chats", "is_reworded"),
    [(CHATS, True), ([Chat("", PAIRS)], False), (CHATS * 334, False)],
    ids=["a short list", "a conversation", "a long list"],
)
def test_only_a_short_list_is_reworded(tmp_path, chats, is_reworded):
    def reword(chat, random):
        return Chat("", [("#", reply) for _, reply in chat.exchanges])

    format = ChatFormat(tiny_llama.write(tmp_path))
    batch_at, per_epoch = training_rows(chats, format, 256, 4, 0, reword)
    assert b"invoice" in bytes(np.minimum(batch_at(0).ids, 255).astype(np.uint8))
    assert (ord("#") in batch_at(2 * per_epoch).ids) == is_reworded
