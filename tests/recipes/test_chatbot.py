import csv
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from common import UserError, tf
from common.data.dialogues.buckets import each_once
from common.data.dialogues.encoded import EncodedPairs, encode_pairs, with_prompt_dropout
from common.data.dialogues.loading import read_pairs
from common.data.dialogues.subwords import PAD, Subwords
from recipes.chatbot import PRESETS, Settings, with_automatic_values
from tests.support import SAMPLES, TINY, python, results
from tests.support.serving import served

PAIRS = read_pairs(SAMPLES / "dialogues.tsv")
SUBWORDS = Subwords(Subwords.learn([text for pair in PAIRS for text in pair], 320))


@pytest.fixture(scope="module")
def folder(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bot")
    flags = [*TINY["chatbot"], "--rnn_units=48", "--embedding_dim=32", "--vocab_size=400"]
    flags += ["--hold_out=auto", "--batch_size=16", "--learning_rate=0.01", "--train_steps=250"]
    recipe("chatbot", *flags, f"--model_dir={folder}")
    return folder


@pytest.fixture
def chat(recipe, folder):
    def replies(prompts, *flags):
        typed = "".join(f"{prompt}\n" for prompt in prompts)
        outcome = recipe("chatbot", "--mode=chat", f"--model_dir={folder}", *flags, stdin=typed)
        return outcome.out.splitlines()

    return replies


@pytest.mark.parametrize(
    "flag", ["--beam_width=4", "--beam_width=1", "--temperature=0.2", "--relevance=0.5"]
)
def test_it_answers_the_question(chat, folder, flag):
    prompts, expected = zip(*PAIRS, strict=True)
    assert np.mean(np.array(chat(prompts, flag)) == expected) > 0.9
    scores = results(folder)["training_examples"]
    assert scores["shuffled_bits_per_byte"] > scores["bits_per_byte"]


def test_odd_input_gets_one_line_each_and_a_transcript(chat, tmp_path):
    prompts = ["", "word " * 50_000, "你好吗 🙂", "\x1b[2J\ttab"]
    replies = chat(prompts, f"--transcript={tmp_path}/log", "--temperature=9", "--top_p=1")
    assert len(replies) == len(prompts)
    assert all(reply.strip() and reply.isprintable() for reply in replies)
    rows = csv.reader((tmp_path / "log").read_text().splitlines(), "excel-tab")
    assert [reply.lstrip("'") for _, reply in rows] == [reply.lstrip("'") for reply in replies]


def saved_flags(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def test_a_short_list_is_decoded_plainly(folder):
    assert (saved_flags(folder)["relevance"], saved_flags(folder)["no_repeat_ngram"]) == (0, 0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (32, 0.85, 3)),
        ({"prompt_dropout": 0}, (32, 0, 3)),
        ({"max_length": 5, "relevance": 0.1, "no_repeat_ngram": 0}, (5, 0.1, 0)),
    ],
)
def test_only_the_flags_that_are_not_given_are_chosen(given, expected):
    encoded = EncodedPairs([("Tea?", "Yes.")] * 1000, SUBWORDS)
    chosen = with_automatic_values(Settings(**given), encoded)
    assert (chosen.max_length, chosen.relevance, chosen.no_repeat_ngram) == expected


@pytest.mark.parametrize(
    ("short", "long", "fits"),
    [(2, 1, True), (5000, 1, True), (20_000, 1, False), (15_000, 5000, True)],
)
def test_only_a_large_corpus_loses_its_few_long_replies(short, long, fits):
    reply = " ".join(["Yes."] * 50)
    encoded = EncodedPairs([("Tea?", "Yes.")] * short + [("More?", reply)] * long, SUBWORDS)
    length = encoded.automatic_length()
    assert length >= len(SUBWORDS.encode([reply])[0]) if fits else length == 32


def test_a_reply_that_cannot_fit_is_named(tmp_path):
    pairs = [("Tea?", "No."), ("More?", "Yes. " * 3000)]
    (tmp_path / "faq.tsv").write_text("\n".join(map("\t".join, pairs)))
    with pytest.raises(UserError, match=r"(?s)faq.tsv, line 2.*More\?.*--max_length"):
        with_automatic_values(Settings(data=f"{tmp_path}/faq.tsv"), EncodedPairs(pairs, SUBWORDS))


@pytest.mark.slow
def test_a_plain_run_on_a_long_answer_keeps_its_flags_in_later_commands(recipe, tmp_path):
    answer = " ".join(f"Clause {i} applies." for i in range(20))
    (tmp_path / "faq.csv").write_text(f"question,answer\nOpen?,At nine.\nTerms?,{answer}\n")
    flags = [f"--model_dir={tmp_path}/run", "--beam_width=1"]
    small = [
        "--rnn_units=8",
        "--embedding_dim=8",
        "--train_steps=2",
        f"--export_dir={tmp_path}/out",
    ]
    trained = recipe("chatbot", "--preset=plain", f"--data={tmp_path}/faq.csv", *flags, *small)
    assert "Training on 2 pairs" in trained.err
    saved = saved_flags(tmp_path / "run")
    assert saved["max_length"] > 60 and PRESETS["plain"].items() <= saved.items()

    printed = recipe("chatbot", "--mode=chat", *flags, stdin="Terms?\n").out
    subwords = Subwords((tmp_path / "out/tokenizer.model").read_bytes())
    exported = tf.saved_model.load(tmp_path / "out")
    reply = exported.reply(tf.constant(subwords.encode(["Terms?"])[0]))["reply"]
    assert printed == subwords.decode(reply.numpy()) + "\n"


def test_it_never_talks_from_random_weights(recipe, tmp_path):
    outcome = recipe("chatbot", "--mode=chat", f"--model_dir={tmp_path}", stdin="Hi\n", status=1)
    assert outcome.out == ""
    assert "Train one with" in outcome.err


def test_bits_a_byte_count_all_of_a_long_reply(recipe, folder, tmp_path):
    reply = "Zoë has tea. " * 30 + "Yes."
    (tmp_path / "f").write_text(f"Hello\t{reply}\n")
    scores = recipe(
        "chatbot", "--mode=eval", f"--model_dir={folder}", f"--eval_data={tmp_path}/f"
    ).json
    tokens = len(Subwords((folder / "assets/tokenizer.model").read_bytes()).encode([reply])[0]) + 1
    bits = scores["loss"] * tokens / math.log(2)
    assert scores["bits_per_byte"] == pytest.approx(bits / (len(reply.encode()) + 1))
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


def test_eval_reads_a_file_as_the_flags_say(recipe, folder, tmp_path):
    def scores(content, codec, *flags):
        (tmp_path / "f").write_bytes(content.encode(codec))
        paths = f"--model_dir={folder}", f"--eval_data={tmp_path}/f"
        return recipe("chatbot", "--mode=eval", *paths, *flags).json

    flags = "--encoding=cp1251", "--dialogue_format=lines"
    assert scores("Ты, чай?\nЯ, чай.\n", "cp1251", *flags) == scores("Ты, чай?\tЯ, чай.", "utf-8")


def test_every_mask_is_one_that_cudnn_accepts():
    from keras.src.backend.tensorflow.rnn import _assert_valid_mask

    pairs = [("", "Yes?"), *PAIRS * 10]
    batch_at, per_epoch = EncodedPairs(pairs, SUBWORDS).batches(32, batch_size=8, seed=0)
    batch_at = with_prompt_dropout(batch_at, 0.05, seed=0)
    batches = [*map(batch_at, range(per_epoch)), *each_once(*encode_pairs(pairs, SUBWORDS, 32))]
    for prompts, _ in batches:
        _assert_valid_mask(prompts != PAD)
    assert sum((prompts[:, 1] == PAD).sum() for prompts, _ in batches) > 10  # The risky rows.


@pytest.mark.slow
def test_the_export_gives_the_same_replies_without_our_code(recipe, chat, folder, tmp_path):
    recipe("chatbot", "--mode=export", f"--model_dir={folder}", f"--export_dir={tmp_path}")
    code = """if True:
        import sys, sentencepiece, tensorflow as tf
        model = tf.saved_model.load(".")
        tokenizer = sentencepiece.SentencePieceProcessor("tokenizer.model")
        for prompt in sys.argv[1:]:
            reply = model.reply(tf.constant(tokenizer.encode(prompt), tf.int32))["reply"]
            print(*tokenizer.decode(reply.numpy().tolist()).split())
    """
    prompts = ["Is the jam fresh?", "Thanks for the tea!", "What now?", ""]
    done = python("-I", "-c", code, *prompts, cwd=tmp_path)
    assert done.stdout.splitlines() == chat(prompts), done.stderr


@pytest.mark.slow
def test_it_serves_the_replies_of_the_chat_to_many_at_once_in_flat_memory(chat, folder):
    prompts = [prompt for prompt, _ in PAIRS[:20]]
    subwords = Subwords((folder / "assets/tokenizer.model").read_bytes())
    sampling = "--temperature=1.5"  # A request's 0 overrules it, and brings back the whole beam.
    with served("chatbot", folder, sampling) as (server, ask), ThreadPoolExecutor(20) as pool:
        ask = partial(ask, temperature=0)
        answers = list(pool.map(ask, prompts))
        replies = [answer.choices[0].message.content for answer in answers]
        assert replies == chat(prompts)
        assert {answer.choices[0].finish_reason for answer in answers} == {"stop"}
        assert [a.usage.prompt_tokens for a in answers] == list(map(len, subwords.encode(prompts)))
        chunks = [chunk.choices[0] for chunk in ask(prompts[0], stream=True, max_tokens=2)]
        assert chunks[-1].finish_reason == "length"
        assert replies[0].startswith(chunks[1].delta.content)

        wild = [ask("Hm?", temperature=2, top_p=1, seed=seed).choices for seed in (1, 1, 2, 3, 4)]
        assert wild[0] == wild[1] and wild[2:] != 3 * wild[:1]

        def memory_after(requests):
            list(pool.map(lambda i: ask(prompts[i % 20], temperature=i % 9 * i / 1e5), requests))
            return psutil.Process(server.pid).memory_info().rss

        warm = memory_after(range(200))
        assert memory_after(range(200, 1200)) - warm < 10e6


def test_there_is_nothing_to_serve_before_training(recipe, tmp_path):
    outcome = recipe("chatbot", "--mode=serve", f"--model_dir={tmp_path}", status=1)
    assert "no trained model" in outcome.err and "Train one with" in outcome.err
