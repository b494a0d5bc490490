"""A chatbot: a recurrent encoder and decoder with attention, over subwords.

    python -m recipes.chatbot                  train on the Cornell Movie-Dialogs
    python -m recipes.chatbot --mode=chat
    python -m recipes.chatbot --mode=serve     a chat page, and OpenAI's API

Change first: --data for your own dialogues, then --train_steps. With a GPU, try --preset=gpu.
docs/chatbot.md has the method and what to expect.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import Loss, Recipe, Run, flag, keras, tf
from common import converse, devices, export, nn, serving, to_json
from common.data import END, PAD, SMALLEST, START, Subwords
from common.data import Pair, bucketed, each_once, load_pairs, read_pairs, within_length

LONGEST = 2048  # Subwords.


@dataclass(frozen=True)
class Settings(serving.ServeSettings):
    """The chatbot."""

    cell: str = flag("lstm", "The recurrent cell.", choices=("lstm", "gru"), fixed=True)
    embedding_dim: int = flag(128, "Width of a subword's vector.", low=1, high=8192, fixed=True)
    rnn_units: int = flag(256, "Width of each recurrent layer.", low=1, high=8192, fixed=True)
    num_layers: int = flag(1, "Recurrent layers on each side.", low=1, high=32, fixed=True)
    dropout: float = flag(0.0, "Share of each layer's outputs to drop.", low=0, high=0.99)
    vocab_size: int = flag(2000, "Subwords, at most.", low=SMALLEST, high=100_000, fixed=True)
    max_length: int = flag(
        32, "Subwords in a prompt or a reply.", low=1, high=LONGEST, fixed=True, inherited=False
    )

    beam_width: int = flag(8, "Replies to search among; 1 is greedy.", low=1, high=512, saved=False)
    length_penalty: float = flag(0.0, "Higher favours longer replies.", low=0, saved=False)
    relevance: float = flag(0.85, "How hard to avoid what suits any prompt.", low=0, saved=False)
    no_repeat_ngram: int = flag(
        3, "Never repeat so many subwords; 0 is off.", low=0, high=1024, saved=False
    )
    temperature: float = flag(0.0, "Above 0, sample in place of searching.", low=0, saved=False)
    top_p: float = flag(0.9, "Sample within this much probability.", low=0, high=1, saved=False)
    transcript: str = flag("", "A file that --mode=chat appends to.", saved=False)

    batch_size: int = 64
    learning_rate: float = 0.005
    train_steps: int = 4400
    train_epochs: float = 40  # Reached first only on a small set.


PRESETS: dict[str, dict[str, float]] = {
    "gpu": {
        "embedding_dim": 384,
        "rnn_units": 768,
        "num_layers": 2,
        "dropout": 0.25,
        "vocab_size": 8000,
        "batch_size": 256,
        "learning_rate": 0.002,
        "train_epochs": 15,
    },
}

TOKENIZER = "tokenizer.model"
UNPROMPTED = 0.05  # The share of replies that are trained without their prompts.
PLAUSIBLE = 0.2  # `relevance` promotes only subwords this likely, relative to the likeliest.

# The batches.

Ids = list[list[int]]
Batch = tuple[np.ndarray, np.ndarray]  # Prompts and replies, each [batch, time], padded.


def encode(pairs: Sequence[Pair], subwords: Subwords, max_length: int) -> tuple[Ids, Ids]:
    """Prompts keep their last `max_length` subwords. Replies are left whole.

    Every prompt begins with START, so no row is ever fully masked, which cuDNN would refuse.
    """
    prompts, replies = (subwords.encode(side) for side in zip(*pairs, strict=True))
    return [[START, *ids[-max_length:]] for ids in prompts], [[*ids, END] for ids in replies]


def training_batches(
    pairs: Sequence[Pair], subwords: Subwords, settings: Settings
) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch."""
    prompts, replies = (subwords.packed([pair[side] for pair in pairs]) for side in (0, 1))
    kept = within_length(prompts.lengths, replies.lengths, settings.max_length, LONGEST)
    prompts = prompts[kept].last(settings.max_length).starting_with(START)
    replies = replies[kept].ending_with(END)
    pairs_at, per_epoch = bucketed(prompts, replies, settings.batch_size, settings.seed)

    def batch_at(step: int) -> Batch:
        prompts, replies = pairs_at(step)
        # So the model also learns what people say whatever was asked, for `respond` to discount.
        chance = np.random.default_rng([settings.seed, step, 2]).random(len(prompts))
        prompts[chance < UNPROMPTED, 1:] = PAD
        return prompts, replies

    return batch_at, per_epoch


# The model.


class Encoded(NamedTuple):
    memory: tf.Tensor  # [batch, prompt, width]
    mask: tf.Tensor  # [batch, prompt]
    state: tf.Tensor  # The decoder's first, [batch, state_size].


class Seq2Seq(keras.Model):
    """One embedding serves the encoder, the decoder and the output."""

    def __init__(self, vocabulary_size: int, settings: Settings):
        super().__init__()
        width, units = settings.embedding_dim, settings.rnn_units
        normal = keras.initializers.RandomNormal(stddev=width**-0.5)
        self.embedding = self.add_weight((vocabulary_size, width), normal, name="embedding")
        self.bias = self.add_weight((vocabulary_size,), "zeros", name="bias")
        self.encoder = nn.Stack(settings.cell, units, settings.num_layers, settings.dropout)
        self.decoder = nn.Stack(settings.cell, units, settings.num_layers, settings.dropout)
        self.recall = nn.Dense(width)  # From the encoder's outputs to the attention's memory.
        self.query = nn.Dense(width)
        self.combine = nn.Dense(width)
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.dropout = nn.Dropout(settings.dropout)
        self(np.full((1, 1), START, np.int32), np.full((1, 1), END, np.int32))  # Creates weights.

    def embed(self, ids: tf.Tensor, training: bool) -> tf.Tensor:
        vectors = tf.gather(self.embedding, ids) * self.embedding.shape[1] ** 0.5
        return self.dropout(tf.cast(vectors, self.compute_dtype), training=training)

    def encode(self, prompts: tf.Tensor, training: bool = False) -> Encoded:
        vectors, mask = self.embed(prompts, training), prompts != PAD
        outputs, state = self.encoder(vectors, mask=mask, training=training)
        # With the subwords themselves in memory, attending to a name is enough to repeat it.
        return Encoded(self.recall(outputs) + vectors, mask, state)

    def decode(
        self,
        ids: tf.Tensor,
        memory: tf.Tensor,
        mask: tf.Tensor,
        state: tf.Tensor,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the logits after each id, the attention [batch, time, prompt] and the state."""
        outputs, state = self.decoder(self.embed(ids, training), state, training=training)
        # Attention is not fed back into the recurrence, so it runs for all steps at once.
        scores = tf.matmul(self.query(outputs), memory, transpose_b=True) * memory.shape[2] ** -0.5
        attention = tf.nn.softmax(tf.where(mask[:, None], scores, scores.dtype.min))
        mixed = self.norm(self.combine(outputs) + attention @ memory)
        mixed = tf.cast(self.dropout(mixed, training=training), tf.float32)
        table, bias = tf.cast(self.embedding, tf.float32), tf.cast(self.bias, tf.float32)
        # The bias goes on while the rows are flat: after a reshape, XLA's product is far slower.
        logits = nn.matmul(tf.reshape(mixed, [-1, table.shape[1]]), table, transpose_b=True) + bias
        return tf.reshape(logits, [*tf.unstack(tf.shape(ids)), table.shape[0]]), attention, state

    def call(
        self, prompts: tf.Tensor, replies: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits for each subword of the replies, given those before it; and the attention."""
        shifted = tf.pad(replies[:, :-1], [[0, 0], [1, 0]], constant_values=START)
        memory, mask, state = self.encode(prompts, training)
        return self.decode(shifted, memory, mask, state, training)[:2]


def reply_loss(model: Seq2Seq, batch: Batch, training: bool = False) -> Loss:
    prompts, replies = batch
    logits, _ = model(prompts, replies, training=training)
    losses = tf.reduce_logsumexp(logits, axis=2) - tf.gather(logits, replies, batch_dims=2)
    return Loss(losses, replies != PAD)


class Style(NamedTuple):
    """How to sample: the flags of the same names, as scalars."""

    temperature: tf.Tensor
    top_p: tf.Tensor


def forbidden(said: tf.Tensor, scores: tf.Tensor, subwords: Subwords, ngram: int) -> tf.Tensor:
    """The subwords that may not follow `said`, [beams, vocabulary]."""
    repeated = nn.decoding.repeats(said, ngram, len(subwords))
    # A reply may open with a lone space where the model is sure: a rare letter follows it.
    silent = tf.reduce_all(tf.gather(subwords.blank, said), axis=1, keepdims=True)
    sure = (scores > math.log(0.9)) & (tf.range(len(subwords)) != END)
    empty = subwords.blank & silent & ~sure  # END is blank too.
    return repeated | empty | subwords.unspeakable


def respond(
    model: Seq2Seq,
    subwords: Subwords,
    settings: Settings,
    prompt: tf.Tensor,
    seed: tf.Tensor,
    style: Style | None = None,
) -> tf.Tensor:
    """The ids of the reply to the ids of a prompt. A `style` overrules that of `settings`.

    The likeliest reply to almost anything is "I don't know". So the decoder runs twice, with the
    prompt and without, and a subword scores log p(it | prompt) - relevance * log p(it).
    """
    prompt = tf.concat([[START], prompt[-settings.max_length :]], 0)
    blanked = tf.where(prompt == START, START, PAD)
    memory, mask, state = model.encode(tf.stack([prompt, blanked]))
    in_prompt = tf.reduce_any(prompt[:, None] == tf.range(len(subwords)), axis=0)

    def advance(said: tf.Tensor, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        beams = tf.shape(said)[0]  # Each has two rows: `states` is [beams, 2, state].
        memories, masks = tf.tile(memory, [beams, 1, 1]), tf.tile(mask, [beams, 1])
        ids = tf.repeat(said[:, -1:], 2, axis=0)  # [2 * beams, 1]
        flat = tf.reshape(states, [-1, state.shape[1]])
        ids = tf.ensure_shape(ids, [None, 1])  # So that the decoder takes one step, with no loop.
        logits, _, flat = model.decode(ids, memories, masks, flat)
        prompted, unprompted = tf.nn.log_softmax(logits[::2, 0]), tf.nn.log_softmax(logits[1::2, 0])
        banned = forbidden(said, prompted, subwords, settings.no_repeat_ngram)
        prompted = tf.where(banned, nn.NEVER, prompted)

        # No credit for what is implausible, for inventing words, or for parroting the prompt.
        plausible = prompted >= tf.reduce_max(prompted, 1, keepdims=True) + math.log(PLAUSIBLE)
        usual = tf.where(in_prompt, tf.maximum(unprompted, prompted), unprompted)
        credit = tf.where(plausible & ~subwords.mid_word, -usual, 0.0)
        scores = prompted + settings.relevance * credit
        return scores, tf.reshape(flat, [-1, *state.shape])

    scorer: nn.decoding.Advance = advance
    width = settings.beam_width
    if style or settings.temperature:
        style = style or Style(settings.temperature, settings.top_p)
        scorer, width = nn.decoding.sampling(advance, seed, *style), 1
    return nn.decoding.beam_search(
        scorer, state[None], START, END, settings.max_length, width, settings.length_penalty
    )


class Bot:
    """The model, from text to text."""

    def __init__(
        self, model: Seq2Seq, subwords: Subwords, settings: Settings, hardware: devices.Hardware
    ):
        self.subwords, self.settings = subwords, settings
        searching = replace(settings, temperature=0)  # Unless a call brings a style.
        self._respond = hardware.function(partial(respond, model, subwords, searching))
        self._evaluate = partial(hardware.evaluate, partial(reply_loss, model))
        self._attention = hardware.function(lambda prompts, replies: model(prompts, replies)[1])
        self._turns = 0

    def _reply_ids(self, ids: np.ndarray, settings: Settings, seed: int) -> np.ndarray:
        style = Style(np.float32(settings.temperature), np.float32(settings.top_p))
        return self._respond(ids, np.int32(seed), style if settings.temperature else None)

    def reply(self, prompt: str) -> str:
        ids = np.array(self.subwords.encode([prompt])[0], np.int32)
        seed = (self.settings.seed + self._turns) % 2**31
        self._turns += 1
        return self.subwords.decode(self._reply_ids(ids, self.settings, seed))

    def answer(self, question: serving.Question) -> serving.Reply:
        """For --mode=serve. The model reads the last message alone."""
        asked, longest = question.applied_to(self.settings), self.settings.max_length
        prompt = " ".join(question.messages[-1].content.split())
        ids = np.array(self.subwords.encode([prompt])[0][-longest:], np.int32)
        reply = self._reply_ids(ids, asked, asked.seed)
        pieces = serving.text_pieces(reply, lambda said: self.subwords.decode(np.array(said)))
        return serving.Reply(len(ids), pieces, longest)

    def score(self, pairs: Sequence[Pair]) -> dict[str, float]:
        prompts, replies = encode(pairs, self.subwords, self.settings.max_length)
        loss = self._evaluate(each_once(prompts, replies))["loss"]
        bits = loss * sum(map(len, replies)) / math.log(2)
        size = sum(len(reply.encode()) + 1 for _, reply in pairs)
        return {"loss": loss, "perplexity": math.exp(min(loss, 100)), "bits_per_byte": bits / size}

    def assess(self, pairs: Sequence[Pair]) -> dict[str, float]:
        """`score`; the same with shuffled prompts, which a bot that listens finds harder; and
        the variety of its replies to 200 prompts."""
        order = np.random.default_rng(0).permutation(len(pairs))
        shuffled = self.score([(pairs[i][0], pairs[j][1]) for j, i in enumerate(order)])
        prompts, references = zip(*(pairs[i] for i in order[:200]), strict=True)
        variety = nn.reply_metrics([self.reply(prompt) for prompt in prompts], references)
        return self.score(pairs) | {f"shuffled_{k}": v for k, v in shuffled.items()} | variety

    def sample(self, pairs: Sequence[Pair]) -> str:
        prompts = [prompt for prompt, _ in pairs if len(prompt) < 70] or [pairs[0][0]]
        spread = prompts[:: math.ceil(len(prompts) / 5)]
        return "\n".join(f"you> {prompt}\nbot> {self.reply(prompt)}" for prompt in spread)

    def attention_picture(self, prompt: str) -> np.ndarray:
        pair = (prompt, self.reply(prompt))
        prompts, replies = encode([pair], self.subwords, self.settings.max_length)
        weights = self._attention(np.array(prompts, np.int32), np.array(replies, np.int32))[0]
        rows, columns = ([self.subwords.pieces[i] for i in ids[0]] for ids in (replies, prompts))
        return nn.heat_map(weights, rows, columns)


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    pairs = load_pairs(settings)
    run.start(pairs)
    texts = list(dict.fromkeys(text for pair in pairs.train for text in pair))
    subwords = run.asset(
        TOKENIZER,
        lambda: Subwords.learn(texts, settings.vocab_size),
        extend=lambda stored: Subwords.keep(stored, texts),
        parse=Subwords,
    )
    batch_at, per_epoch = training_batches(pairs.train, subwords, settings)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = Seq2Seq(len(subwords), settings)
        rate = nn.Trapezoid(settings.learning_rate, total_steps, warmup_steps=100)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1, beta_2=0.99)

    loss_fn = partial(reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0)
    bot = Bot(model, subwords, settings, hardware)
    some = pairs.validation[:: math.ceil(len(pairs.validation) / 2000)]  # To keep it brief.

    for batch in run.batches(batch_at, step, total_steps, unit="tokens"):
        step(batch)
        if run.evaluation_due:
            images = {"attention": bot.attention_picture(some[0][0])}
            run.report(bot.score(some), sample=bot.sample(some), images=images)

    validation, test = bot.score(pairs.validation), bot.assess(pairs.test)
    run.finish(validation, test, bot.sample(some), then="--mode=chat")


def load(settings: Settings, run: Run) -> tuple[Seq2Seq, Subwords]:
    subwords = run.asset(TOKENIZER, parse=Subwords)
    model = Seq2Seq(len(subwords), settings)
    run.restore(model)
    return model, subwords


def load_bot(settings: Settings, hardware: devices.Hardware, run: Run) -> Bot:
    with hardware.scope():
        return Bot(*load(settings, run), settings, hardware)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    if settings.eval_data:
        pairs = read_pairs(settings.eval_data, settings.dialogue_format, settings.encoding)
    else:
        pairs = run.test_split(load_pairs)
    scores = load_bot(settings, hardware, run).assess(pairs)
    print(to_json(scores))
    return scores


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    return converse(load_bot(settings, hardware, run).reply, settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    serving.serve(load_bot(settings, hardware, run).answer, settings)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel from the ids of a prompt to those of its reply, and the tokenizer."""
    with export.scope():
        model, subwords = load(settings, run)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def reply(prompt: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"reply": respond(model, subwords, settings, prompt, settings.seed)}

    return export.save(settings, {"reply": reply}, model.variables, {TOKENIZER: subwords.stored})


recipe = Recipe(
    Settings,
    {"train": train, "eval": evaluate, "chat": chat, "serve": serve, "export": export_model},
    PRESETS,
)
if __name__ == "__main__":
    recipe.main()
