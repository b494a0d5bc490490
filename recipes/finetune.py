"""A chatbot from a pretrained model: a Llama, fine-tuned on the replies in your dialogues.

    python -m recipes.finetune --data=FILE
    python -m recipes.finetune --mode=chat
    python -m recipes.finetune --mode=serve    a chat page, and OpenAI's API

Change first: --data, then --train_steps. With a GPU, try --preset=gpu.
docs/finetune.md has the method and what to expect.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import Loss, Recipe, Run, UserError, flag, keras, tf
from common import converse, devices, export, serving, to_json
from common.data import (
    Chat, Message, Pair, load_chats, pair_by_pair, read_chats,
    ChatFormat, Pretrained, Rewording, shared_length,
    UNSCORED, Rows, scoring_rows, training_rows,
)  # fmt: skip
from common.nn import NEVER, Trapezoid, decoding, matmul


@dataclass(frozen=True)
class Settings(serving.ServeSettings):
    """The fine-tuned chatbot."""

    pretrained: str = flag(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama-shaped model on the hub, or its folder."
    )
    tuning: str = flag(
        "adapters", "Train low-rank adapters, or every weight.",
        choices=("adapters", "full"), fixed=True,
    )  # fmt: skip
    rank: int = flag(16, "The rank of the adapters.", low=1, high=1024, fixed=True)
    system: str = flag("", "The system prompt, where the data has none. Unset: the model's own.")
    max_length: int = flag(
        0, "Tokens in a row of a batch. Unset: fitted to the data.",
        low=0, high=16_384, fixed=True, inherited=False,
    )  # fmt: skip
    reword: float = flag(
        0.85, "Share of a short FAQ's questions to train on in other words.",
        low=0, high=1, fixed=True, formerly=0.0,
    )  # fmt: skip
    scored_pairs: int = flag(
        400, "Of a split, when training ends; 0 is all.", low=0, high=10**9, inherited=False
    )

    temperature: float = flag(0.0, "0 is greedy; above it, sample.", low=0, saved=False)
    top_p: float = flag(0.9, "Sample within this much probability.", low=0, high=1, saved=False)
    max_tokens: int = flag(512, "Tokens in a reply, at most.", low=1, high=16_384, saved=False)
    history: int = flag(
        512, "Tokens of earlier turns that a reply may read.", low=0, high=131_072, saved=False
    )
    transcript: str = flag("", "A file that --mode=chat appends to.", saved=False)

    batch_size: int = 2
    learning_rate: float = 0.0002
    train_steps: int = 120
    train_epochs: float = 60  # Reached first only on a small set.


PRESETS: dict[str, dict[str, float | str]] = {
    "gpu": {
        "pretrained": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "batch_size": 8,
        "learning_rate": 0.0001,
        "train_steps": 2000,
        "train_epochs": 60,
        "scored_pairs": 0,
    },
}

BASE, SYSTEM = "base.json", "system.txt"
TOP_K = 50  # Sampling draws among so many tokens, as that of transformers does.
CHUNK, CACHED = 64, 1024  # Tokens of a prompt to read at once, and of the smallest cache.

# The model.

Past = tuple[tf.Tensor, tf.Tensor]  # A layer's keys and values, [batch, key heads, time, width].
Cache = list[Past]


class Adapters(keras.Model):
    """Each matrix of the blocks gains `up @ down`, which starts at zero (Hu et al., 2021)."""

    MATRICES = ("attention_in", "attention_out", "mlp_in", "mlp_out")
    GAIN = 8.0  # With it, one learning rate suits both adapters and full tuning.

    def __init__(self, base: Pretrained, rank: int):
        super().__init__()
        self.ups, self.downs = [], []  # All layers' in one weight, for fewer and larger updates.
        for name in self.MATRICES:
            layers, (outputs, inputs) = base.config.layers, base.weights[f"{name}.0"].shape
            normal = keras.initializers.RandomNormal(stddev=inputs**-0.5)
            self.ups.append(self.add_weight((layers, outputs, rank), "zeros", name=f"{name}_up"))
            self.downs.append(self.add_weight((layers, rank, inputs), normal, name=f"{name}_down"))

    def factors(self) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        """By the name of the matrix that they adapt."""
        found: dict[str, tuple[tf.Tensor, tf.Tensor]] = {}
        for name, ups, downs in zip(self.MATRICES, self.ups, self.downs, strict=True):
            pairs = zip(tf.unstack(ups * self.GAIN), tf.unstack(downs), strict=True)
            found |= {f"{name}.{i}": pair for i, pair in enumerate(pairs)}
        return found


class Llama(keras.Model):
    """Products are in the compute type. Norms, attention and the residual stream stay float32."""

    def __init__(self, base: Pretrained, settings: Settings):
        super().__init__(autocast=False)
        self.sizes, is_full = base.config, settings.tuning == "full"
        self.named = {
            name: keras.Variable(value, trainable=is_full, autocast=False, name=name)
            for name, value in base.weights.items()
        }
        self.adapters = None if is_full else Adapters(base, settings.rank)
        self.built = True

    @property
    def tuned(self) -> keras.Model:
        """What is trained, and so all that a checkpoint holds."""
        return self.adapters or self

    def merge_adapters(self) -> None:
        for name, (up, down) in (self.adapters.factors() if self.adapters else {}).items():
            self.named[name].assign_add(up @ down)
        self.adapters = None

    def times(self, x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
        """[..., inputs] times [outputs, inputs]."""
        x, matrix = tf.cast(x, self.compute_dtype), tf.cast(matrix, self.compute_dtype)
        return tf.cast(matmul(x, matrix, transpose_b=True), tf.float32)

    def norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        mean_square = tf.reduce_mean(tf.square(x), axis=-1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + self.sizes.epsilon) * self.named[name]

    def attend(
        self,
        x: tf.Tensor,
        rotation: tf.Tensor,
        mask: tf.Tensor,
        past: Past | None,
        start: tf.Tensor,
    ) -> tuple[tf.Tensor, Past]:
        """`x` is each token's queries, keys and values. Several query heads share a key head."""
        heads, groups, width = self.sizes.heads, self.sizes.key_heads, self.sizes.head_width
        batch, time = tf.shape(mask)[0], tf.shape(mask)[1]
        x = tf.transpose(tf.reshape(x, [batch, time, heads + 2 * groups, width]), [0, 2, 1, 3])
        x, values = tf.split(x, [heads + groups, groups], axis=1)  # Each [batch, n, time, width].
        queries, keys = tf.split(rotate(x, rotation), [heads, groups], axis=1)

        if past:
            keys, values = update_cache(past[0], keys, start), update_cache(past[1], values, start)
        queries = tf.reshape(queries * width**-0.5, [batch, groups, -1, width])
        scores = tf.matmul(queries, keys, transpose_b=True)  # [batch, groups, sharers * time, keys]
        weights = tf.nn.softmax(scores + tf.tile(mask, [1, heads // groups, 1])[:, None])
        mixed = tf.reshape(weights @ values, [batch, heads, time, width])
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * width]), (keys, values)

    def call(
        self, ids: tf.Tensor, positions: tf.Tensor, visible: tf.Tensor, cache: Cache | None = None
    ) -> tuple[tf.Tensor, Cache]:
        """Returns each token's last vector, [batch * time, width], and the cache with them added.

        `visible` says which tokens each may read: [batch, time, time], or with a cache, which
        holds each token at its position, [1, time, the cache's size].
        """
        factors = self.adapters.factors() if self.adapters else {}

        def project(x: tf.Tensor, name: str) -> tf.Tensor:
            if name not in factors:
                return self.times(x, self.named[name])
            up, down = factors[name]
            return self.times(x, self.named[name]) + self.times(self.times(x, down), up)

        angles = tf.cast(positions, tf.float32)[:, None, :, None] * self.sizes.frequencies
        rotation = tf.stack([tf.cos(angles), tf.sin(angles)])
        mask = tf.where(visible, 0.0, NEVER)
        x, after = tf.gather(self.named["embedding"], tf.reshape(ids, [-1])), []
        for i in range(self.sizes.layers):
            past = cache[i] if cache else None
            inputs = project(self.norm(x, f"attention_norm.{i}"), f"attention_in.{i}")
            mixed, present = self.attend(inputs, rotation, mask, past, positions[0, 0])
            x += project(mixed, f"attention_out.{i}")
            gate, value = tf.split(project(self.norm(x, f"mlp_norm.{i}"), f"mlp_in.{i}"), 2, axis=1)
            x += project(gate * tf.sigmoid(gate) * value, f"mlp_out.{i}")
            after.append(present)
        return self.norm(x, "norm"), after

    def logits(self, vectors: tf.Tensor) -> tf.Tensor:
        return self.times(vectors, self.named["embedding" if self.sizes.is_tied else "head"])


def rotate(x: tf.Tensor, rotation: tf.Tensor) -> tf.Tensor:
    """The rotary position embedding. `rotation` stacks the cosines and sines of the angles."""
    real, imaginary = tf.split(x, 2, axis=3)
    cos, sin = tf.unstack(rotation)
    return tf.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=3)


def update_cache(old: tf.Tensor, new: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """`old`, with `new` in its places from `start` on. A cache of one size is compiled once."""
    offsets = tf.range(tf.shape(old)[2]) - start
    spread = tf.gather(new, tf.clip_by_value(offsets, 0, tf.shape(new)[2] - 1), axis=2)
    return tf.where(offsets[:, None] >= 0, spread, old)


# The loss.


def token_losses(model: Llama, vectors: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    logits = model.logits(vectors)  # [tokens, vocabulary]
    right = tf.gather(logits, tf.maximum(targets, 0), batch_dims=1)
    return tf.reduce_logsumexp(logits, axis=1) - right


def reply_loss(model: Llama, rows: Rows, training: bool = False) -> Loss:
    """Of the replies' tokens alone. Each reads what comes before it in its own chat."""
    order = tf.range(tf.shape(rows.ids)[1])
    causal = order <= order[:, None]  # [time, time]
    same_chat = rows.owners[:, None] == rows.owners[:, :, None]  # [batch, time, time]
    shared = rows.owners[:, None] == 0  # The opening that all of a row's chats have.
    vectors, _ = model(rows.ids, rows.positions, causal & (same_chat | shared))

    scored, shape = rows.targets != UNSCORED, tf.shape(rows.targets, tf.int64)
    if training:
        losses = token_losses(model, vectors, tf.reshape(rows.targets, [-1]))
        return Loss(tf.reshape(losses, shape), scored)
    # Scoring need not keep to one shape, so it spares the other tokens' logits.
    losses = token_losses(model, vectors[tf.reshape(scored, [-1])], rows.targets[scored])
    return Loss(tf.scatter_nd(tf.where(scored), losses, shape), scored)


# Replying.


class Style(NamedTuple):
    seed: np.int32
    temperature: np.float32
    top_p: np.float32


def next_token(
    model: Llama, vocabulary: int, ids: tf.Tensor, span: tf.Tensor, style: Style, cache: Cache
) -> tuple[tf.Tensor, Cache]:
    """Reads the tokens of a span of positions, padded in `ids`, and draws the one that follows."""
    start, end = span[0], span[1]
    positions = start + tf.range(tf.size(ids))
    visible = tf.range(tf.shape(cache[0][0])[2]) <= positions[:, None]
    vectors, cache = model(ids[None], positions[None], visible[None], cache)
    logits = model.logits(tf.gather(vectors, [end - start - 1]))[:, :vocabulary]
    return decoding.draw(logits, [style.seed, end], style.temperature, TOP_K, style.top_p)[0], cache


class Bot:
    """The model, from text to text."""

    def __init__(
        self, model: Llama, format: ChatFormat, settings: Settings, hardware: devices.Hardware
    ):
        self.format, self.settings, self.sizes = format, settings, model.sizes
        self._evaluate = partial(hardware.evaluate, partial(reply_loss, model))
        advance = partial(next_token, model, format.size)
        self._next = hardware.function(advance, keeps_state=True, compiled=True)
        self.forget()

    def forget(self) -> None:
        """Drops the ids that were last read, and their cache."""
        self._latest: tuple[list[int], Cache] = [], []

    def _next_token(
        self, ids: list[int], style: Style, known: list[int], cache: Cache
    ) -> tuple[int, Cache]:
        """The next token and the new cache. What `ids` share with the `known` is not read again."""
        if not cache or cache[0][0].shape[2] < len(ids):
            size = max(CACHED, 1 << (len(ids) - 1).bit_length())  # The next power of two.
            blank = np.zeros((1, self.sizes.key_heads, size, self.sizes.head_width), np.float32)
            known, cache = [], [(blank, blank)] * self.sizes.layers
        first_new = min(shared_length(known, ids), len(ids) - 1)
        for start in range(first_new, len(ids), CHUNK):
            part = np.array(ids[start : start + CHUNK], np.int32)
            span = np.array([start, start + len(part)], np.int32)
            padded = part if len(part) == 1 else np.resize(part, CHUNK)  # Two shapes to compile.
            token, cache = self._next(padded, span, style, cache)
        return int(token), cache

    def stream(self, messages: Sequence[Message], settings: Settings) -> serving.Reply:
        """The reply to the messages, a token at a time. `settings` gives the decoding flags."""
        prompt, limit = self.format.prompt(messages), self.sizes.positions
        most = min(settings.max_tokens, limit - len(prompt))
        if most < 1:
            raise UserError(f"That is {len(prompt):,} tokens. The model reads {limit:,}.")
        numbers = np.float32(settings.temperature), np.float32(settings.top_p)
        style = Style(np.int32(settings.seed), *numbers)

        def pieces() -> Iterator[str]:
            ids, latest, decode = prompt, self._latest, self.format.decoder()
            for _ in range(most):
                token, cache = self._next_token(ids, style, *latest)
                latest = self._latest = ids, cache
                if token in self.format.ends:
                    return
                ids = [*ids, token]
                yield decode(token) or ""

        return serving.Reply(len(prompt), pieces(), most)

    def answer(self, system: str, turns: list[Message], line: str) -> Iterator[str]:
        """Yields the reply to a line. `turns` gains both, and loses those beyond --history."""
        settings, limit = self.settings, self.sizes.positions
        first = [Message("system", system)] if system else []
        last = [Message("user", line)]
        room = len(self.format.prompt(first + last)) + settings.history
        room = min(room, limit - min(settings.max_tokens, limit // 2))
        recent = turns[:]
        while recent and len(self.format.prompt(first + recent + last)) > room:
            # The older half, in whole exchanges: all that stays is read again after each cut.
            del recent[: 2 * math.ceil(len(recent) / 4)]
        reply = ""
        for piece in self.stream(first + recent + last, settings).pieces:
            reply += piece
            yield piece
        turns[:] = [*recent, *last, Message("assistant", reply)]

    def score(self, pairs: Sequence[Chat]) -> dict[str, float]:
        batches = scoring_rows(pairs, self.format)
        loss = self._evaluate(batches)["loss"]
        bits = loss * sum((rows.targets != UNSCORED).sum() for rows in batches) / math.log(2)
        size = sum(len(reply.encode()) + 1 for pair in pairs for _, reply in pair.exchanges)
        return {"loss": loss, "perplexity": math.exp(min(loss, 100)), "bits_per_byte": bits / size}

    def assess(self, pairs: Sequence[Chat]) -> dict[str, float]:
        return self.score(pairs) | {"pairs": float(len(pairs))}

    def sample(self, pairs: Sequence[Chat]) -> str:
        lines = []
        for system, [(prompt, _)] in pair_by_pair(pairs, 5):
            start = itertools.islice(self.answer(system, [], prompt[-200:]), 40)
            lines += [f"you> {prompt[-200:]}", f"bot> {''.join(start)}"]
        return "\n".join(lines)


def instructed(chats: Sequence[Chat], system: str) -> list[Chat]:
    return [Chat(chat.system or system, chat.exchanges) for chat in chats]


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_chats(settings)
    run.start(data)
    identify = partial(Pretrained.identify, settings.pretrained)
    base = run.asset(BASE, identify, parse=partial(Pretrained, settings.pretrained))
    chats, validation, test = (
        instructed(split, settings.system) for split in (data.train, data.validation, data.test)
    )
    usual = statistics.mode(chat.system for chat in data.train).encode()  # For --mode=chat.
    run.asset(SYSTEM, lambda: usual, extend=lambda _: usual)
    reword = Rewording(chats, base, settings.reword) if settings.reword else None
    batch_at, per_epoch = training_rows(
        chats, base.chat_format, settings.max_length, settings.batch_size, settings.seed, reword
    )
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = Llama(base, settings)
        rate = Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.Adam(rate, beta_2=0.99)

    loss_fn = partial(reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model.tuned, optimizer, clip_norm=1.0)
    bot = Bot(model, base.chat_format, settings, hardware)
    some = pair_by_pair(validation, 100)  # To keep it brief.

    every = max(math.ceil(total_steps / 5), 20)
    for batch in run.batches(batch_at, step, total_steps, unit="tokens", evaluate_every=every):
        step(batch)
        if run.evaluation_due:
            run.report(bot.score(some))

    validation = pair_by_pair(validation, settings.scored_pairs)
    test = pair_by_pair(test, 0 if settings.eval_data else settings.scored_pairs)
    run.finish(bot.assess(validation), bot.assess(test), bot.sample(some), then="--mode=chat")


def load(settings: Settings, run: Run) -> tuple[Llama, Pretrained]:
    base = run.asset(BASE, parse=partial(Pretrained, settings.pretrained))
    model = Llama(base, settings)
    run.restore(model.tuned)
    model.merge_adapters()
    return model, base


def load_bot(settings: Settings, hardware: devices.Hardware, run: Run) -> Bot:
    with hardware.scope():
        model, base = load(settings, run)
    return Bot(model, base.chat_format, settings, hardware)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    if settings.eval_data:
        chats = read_chats(settings.eval_data, settings.dialogue_format, settings.encoding)
    else:
        chats = run.test_split(load_chats)
    pairs = pair_by_pair(instructed(chats, settings.system))
    scores = load_bot(settings, hardware, run).assess(pairs)
    print(to_json(scores))
    return scores


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    system = settings.system or run.asset(SYSTEM).decode()
    bot = load_bot(settings, hardware, run)
    return converse(partial(bot.answer, system, []), settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    system = settings.system or run.asset(SYSTEM).decode()
    bot = load_bot(settings, hardware, run)

    def answer(question: serving.Question) -> serving.Reply:
        is_bare = all(message.role != "system" for message in question.messages)
        first = [Message("system", system)] if system and is_bare else []
        return bot.stream([*first, *question.messages], question.applied_to(settings))

    serving.serve(answer, settings)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a folder that transformers loads."""
    with export.scope():
        model, base = load(settings, run)
        values = {name: weight.numpy() for name, weight in model.named.items()}
    return base.save(values, export.folder(settings))


recipe = Recipe(
    Settings,
    {"train": train, "eval": evaluate, "chat": chat, "serve": serve, "export": export_model},
    PRESETS,
)
if __name__ == "__main__":
    recipe.main()
