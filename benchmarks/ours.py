"""The recipes' own models and steps, as contenders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import workloads as w
from benchmarks.contest import Round, compete
from common import devices
from common.base.backend import Nest, keras, tf
from common.data import Message, Pretrained, PretrainedBot, Rows, TextGenerator
from common.data.text.characters import Characters
from common.hardware.step import TrainStep
from common.training.pipeline import prefetched
from recipes import chatbot, finetune, shakespeare

PRECISION = os.environ.get(w.PRECISION, "auto")
CHARS = shakespeare.Settings(
    embedding_dim=w.EMBEDDING,
    ngram=1,
    lookback=0,
    rnn_units=w.UNITS,
    dropout=0.0,
    precision=PRECISION,
)


def _train(step: TrainStep, batches: Sequence[Nest]) -> float:
    for batch in prefetched(lambda i: step.place(batches[i], 0, i), range(len(batches))):
        step(batch)
    return float(step.collect()[1])


def char_rnn(cell: str) -> Round:
    hardware = devices.connect(CHARS)
    with hardware.scope():
        model = shakespeare.CharRNN(w.SYMBOLS, replace(CHARS, cell=cell))
        optimizer = keras.optimizers.Adam()

    loss_fn = partial(shakespeare.window_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, state=model.initial_state(w.ROWS))
    return partial(_train, step, [w.char_windows()] * w.CHAR_STEPS)


def sampling() -> Round:
    hardware = devices.connect(CHARS)
    characters = Characters(bytes(range(33, 32 + w.SYMBOLS)))
    with hardware.scope():
        model = shakespeare.CharRNN(len(characters), CHARS)
    generator = TextGenerator(model, characters, hardware.function)
    return lambda: len("".join(generator.stream("", w.SAMPLE_LENGTH, CHARS.sampling)))


def seq2seq(batches: str) -> Round:
    settings = chatbot.Settings(
        embedding_dim=w.BOT_EMBEDDING, rnn_units=w.BOT_UNITS, precision=PRECISION
    )
    hardware = devices.connect(settings)
    with hardware.scope():
        model, optimizer = chatbot.Seq2Seq(w.SUBWORDS, settings), keras.optimizers.Adam()
    step = hardware.train_step(partial(chatbot.reply_loss, model, training=True), model, optimizer)
    return partial(_train, step, w.load_pairs(batches))


def finetuning() -> Round:
    settings = finetune.Settings(rank=w.RANK, precision=PRECISION)
    hardware, base = devices.connect(settings), _pretrained()
    with hardware.scope():
        model, optimizer = finetune.Llama(base, settings), keras.optimizers.Adam(1e-5)
    loss_fn = partial(finetune.reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0)
    ids = w.token_rows()
    positions = np.indices(ids.shape, np.int32)[1]
    rows = Rows(ids, positions, np.ones_like(ids), np.roll(ids, -1, axis=1))
    return partial(_train, step, [rows] * w.TUNING_STEPS)


def replying() -> Round:
    settings = finetune.Settings(max_tokens=w.REPLY_TOKENS, precision=PRECISION)
    hardware, base = devices.connect(settings), _pretrained()
    with hardware.scope():
        model = finetune.Llama(base, settings)
    base.chat_format.ends.clear()  # So that every reply has the full length.
    bot = PretrainedBot(model, finetune.reply_loss, base.chat_format, settings, hardware)

    def work() -> float:
        bot.generator.clear_cache()
        pieces = bot.stream([Message("user", w.QUESTION)], settings).pieces
        return sum(piece is not None for piece in pieces)

    return work


def _pretrained() -> Pretrained:
    return Pretrained(w.PRETRAINED, Pretrained.identify(w.PRETRAINED))


def large_matmuls() -> Round:
    """Counts floating-point operations."""
    hardware, size, times = devices.connect(CHARS), 2048, 4
    with hardware.scope():
        matrix = tf.constant(np.full((size, size), 1 / size, np.float32))

    def work() -> float:
        product = matrix
        for _ in range(times):
            product = product @ matrix
        product[0, 0].numpy()
        return 2 * size**3 * times

    return work


if __name__ == "__main__":
    contenders = (char_rnn, sampling, seq2seq, finetuning, replying, large_matmuls)
    compete({fn.__name__: fn for fn in contenders})
