import itertools

import numpy as np
import pytest

from common.base.backend import keras, tf
from common.training.folder import RunFolder
from common.training.run import Run
from recipes.shakespeare import (
    PRESETS,
    CharRNN,
    Settings,
    load_model,
    training_batches,
    window_loss,
)
from tests.support import TINY, python, results

VERSE = "月が出た🌙山の上🏔月が沈む"  # No space, no newline, and characters beyond 16 bits.


@pytest.fixture(scope="module")
def poet(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poet")
    (folder / "verse.txt").write_text(VERSE * 204)
    flags = [*TINY["shakespeare"], f"--data={folder}/verse.txt", "--cell=gru", "--num_layers=2"]
    recipe(
        "shakespeare", *flags, "--train_steps=120", "--learning_rate=0.03", f"--model_dir={folder}"
    )
    return lambda *flags: recipe("shakespeare", f"--model_dir={folder}", *flags)


def test_it_learns_any_unicode_text(poet):
    sample = poet("--mode=sample", f"--prompt={VERSE[:4]}", "--temperature=0", "--length=140")
    assert sample.out == (VERSE * 12)[:144] + "\n"


def test_unseen_characters_in_a_prompt_are_skipped_with_a_warning(poet):
    sample = poet("--mode=sample", "--prompt=月がX出", "--top_k=1", "--length=3")
    without = poet("--mode=sample", "--prompt=月が出", "--top_k=1", "--length=3")
    assert sample.out == without.out.replace("月が出", "月がX出", 1)
    assert "never seen 'X'" in sample.err


def test_the_seed_decides_the_sample(poet):
    a, b, c = (poet("--mode=sample", "--temperature=5", f"--seed={s}").out for s in (1, 1, 2))
    assert a == b != c


@pytest.mark.slow
def test_the_export_writes_the_same_without_our_code(poet, tmp_path):
    poet("--mode=export", f"--export_dir={tmp_path}", "--temperature=3", "--length=120")
    code = """if True:
        import sys, tensorflow as tf
        model = tf.saved_model.load(".")
        print(model.signatures["serving_default"](tf.constant("月X"))["text"].numpy().decode())
        print(model.generate("", length=9, seed=4, top_p=0.5)["text"].numpy().decode())
        assert "common" not in sys.modules
    """
    expected = poet("--mode=sample", "--temperature=3", "--length=120", "--prompt=月X").out
    expected += poet("--mode=sample", "--temperature=3", "--length=9", "--seed=4", "--top_p=.5").out
    done = python("-I", "-c", code, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr


def test_evaluation_scores_every_character_once(recipe, reference, tmp_path):
    folder, text = reference("shakespeare"), "The well was dry.\n" * 17
    (tmp_path / "f").write_text(text)
    scores = recipe(
        "shakespeare", "--mode=eval", f"--model_dir={folder}", f"--eval_data={tmp_path}/f"
    )
    settings = Settings(rnn_units=16, embedding_dim=8)
    model, characters = load_model(settings, Run(settings, RunFolder(folder, "shakespeare"), None))
    ids = characters.encode("\n" + text).astype(np.int32)[None]
    loss = np.mean(window_loss(model, ids, model.initial_state(1), training=False).values)
    assert scores.json == pytest.approx({"loss": loss, "bits_per_char": loss / np.log(2)}, rel=1e-5)
    default = recipe("shakespeare", "--mode=eval", f"--model_dir={folder}").json
    assert default == pytest.approx(results(folder)["test"])


@pytest.mark.parametrize("ngram", [1, 2, 4])
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_reading_one_character_at_a_time_gives_the_same_logits(ngram, policy):
    """So no logit sees a later character."""
    keras.config.set_dtype_policy(policy)
    try:
        model = CharRNN(5000, Settings(rnn_units=8, embedding_dim=4, ngram=ngram))
    finally:
        keras.config.set_dtype_policy("float32")
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.5, w.shape) for w in model.get_weights()])
    ids, state = random.integers(4097, 5000, (2, 7), np.int32), model.initial_state(2)
    whole, _ = model(ids, state)
    for t in range(7):
        logits, state = model(ids[:, t : t + 1], state)
        np.testing.assert_allclose(logits[:, 0], whole[:, t], atol=0.05)


def test_the_plain_model_trains_with_no_recent_ids_to_carry(recipe, tmp_path):
    flags = ["--preset=plain", "--train_steps=2", "--cpu_replicas=2", f"--model_dir={tmp_path}"]
    recipe("shakespeare", *TINY["shakespeare"], *flags)
    assert results(tmp_path)["step"] == 2


def test_lookback_is_used_without_ngrams():
    model = CharRNN(9, Settings(rnn_units=4, embedding_dim=4, ngram=1, lookback=8))
    state, ids = model.initial_state(1), np.array([[1, 2]], np.int32)
    seen = state._replace(history=np.array([[0, 0, 0, 0, 0, 1, 2, 3]]))
    assert not np.allclose(model(ids, state)[0], model(ids, seen)[0])


def test_the_plain_model_is_embedding_lstm_dense():
    model = CharRNN(9, Settings(rnn_units=4, embedding_dim=6, **PRESETS["plain"]))
    layers = keras.layers
    textbook = keras.Sequential(
        [layers.Embedding(9, 6), layers.LSTM(4, return_sequences=True), layers.Dense(9)]
    )
    ids = np.array([[1, 2, 1, 2, 8]], np.int32)
    textbook(ids)
    textbook.set_weights(model.get_weights())
    np.testing.assert_allclose(model(ids, model.initial_state(1))[0], textbook(ids), atol=1e-5)


def test_the_repeat_search_is_compiled_once_for_both_layers():
    model = CharRNN(9, Settings(rnn_units=4, embedding_dim=4, lookback=8))
    call = tf.function(model, jit_compile=True, autograph=False)
    compiled = call.experimental_get_compiler_ir(np.ones((2, 5), np.int32), model.initial_state(2))
    assert compiled(stage="optimized_hlo").count(" xor(") == 1


def test_each_row_reads_on_where_it_stopped():
    batch_at, per_epoch = training_batches(np.arange(1000), Settings(batch_size=4, seq_length=10))
    windows = [batch_at(step)[0] for step in range(per_epoch)]
    assert all((a[:, -1] == b[:, 0]).all() for a, b in itertools.pairwise(windows))
    assert sorted(np.concatenate([w[:, 1:] for w in windows], axis=None)) == list(range(1000))
    assert batch_at(per_epoch)[1].all()


def test_a_text_too_short_says_how_much_is_needed(recipe, tmp_path):
    outcome = recipe("shakespeare", TINY["shakespeare"][0], f"--model_dir={tmp_path}", status=1)
    assert "2,276 characters" in outcome.err
