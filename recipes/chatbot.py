"""A chatbot: a recurrent sequence-to-sequence model with attention, over subwords.

    python -m recipes.chatbot                  train on the Cornell Movie-Dialogs
    python -m recipes.chatbot --preset=plain   train the textbook model
    python -m recipes.chatbot --mode=chat
    python -m recipes.chatbot --mode=serve     serve a chat page and an OpenAI-compatible API

Use --data for your own dialogues, and then try --train_steps. With a GPU, try --preset=gpu.
docs/chatbot.md explains the model and how to change it.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from common import Loss, Recipe, Run, converse, devices, export, flag, keras, nn, serving, tf
from common import to_json
from common.data import END, MAX_SUBWORDS, PAD, SMALLEST, START, Chatbot, EncodedPairs, Pair
from common.data import MutualInformation, ReplySearch, Subwords, load_pairs, with_prompt_dropout


@dataclass(frozen=True)
class Settings(serving.ServeSettings):
    """Flags of the chatbot."""

    cell: str = flag("lstm", "Type of recurrent layer.", choices=("lstm", "gru"), fixed=True)
    embedding_dim: int = flag(128, "Size of a subword embedding.", low=1, high=8192, fixed=True)
    rnn_units: int = flag(256, "Units in each recurrent layer.", low=1, high=8192, fixed=True)
    num_layers: int = flag(1, "Depth of the encoder and the decoder.", low=1, high=32, fixed=True)
    dropout: float = flag(0.0, "Dropout rate after each layer.", low=0, high=0.99)
    vocab_size: int = flag(2000, "Maximum vocabulary size.", low=SMALLEST, high=100_000, fixed=True)
    max_length: int = flag(
        0, "Maximum number of subwords in a prompt or a reply. 0 chooses it from the data.",
        low=0, high=MAX_SUBWORDS, fixed=True, inherited=False,
    )  # fmt: skip

    # The flags of the lines that are marked "Improvement". --preset=plain turns them all off.
    embedding_shortcut: bool = flag(True, "Add the embeddings to the attention memory.", fixed=True)
    layer_norm: bool = flag(True, "After attention, use layer normalization, not tanh.", fixed=True)
    tie_embeddings: bool = flag(True, "Reuse the embedding table as the output layer.", fixed=True)
    prompt_dropout: float = flag(0.05, "Fraction of training prompts to hide.", low=0, high=1)
    relevance: float = flag(
        -1.0, "Weight of reranking by maximum mutual information. 0 disables this. -1 means 0.85, "
        "but 0 with fewer than 1,000 pairs or with --prompt_dropout=0.", low=-1, inherited=False,
    )  # fmt: skip
    no_repeat_ngram: int = flag(
        -1, "Never repeat an n-gram of this length in a reply. 0 disables this. -1 means 3, "
        "but 0 with fewer than 1,000 pairs.", low=-1, high=1024, inherited=False,
    )  # fmt: skip

    beam_width: int = flag(8, "Beam search width. 1 is greedy.", low=1, high=512, saved=False)
    length_penalty: float = flag(0.0, "Higher values favor longer replies.", low=0)
    temperature: float = flag(0.0, "Sampling temperature. 0 uses beam search.", low=0, saved=False)
    top_p: float = flag(0.9, "Threshold of nucleus (top-p) sampling.", low=0, high=1, saved=False)
    transcript: str = flag("", "File that --mode=chat appends each exchange to.", saved=False)

    batch_size: int = 64
    learning_rate: float = 0.005
    train_steps: int = 4400
    train_epochs: float = 40  # Only a small data set reaches this limit first.

    @property
    def sampling(self) -> nn.Sampling:
        return nn.Sampling(self.seed, self.temperature, top_p=self.top_p)


PRESETS: dict[str, dict[str, float]] = {
    "plain": {
        "embedding_shortcut": False,
        "layer_norm": False,
        "tie_embeddings": False,
        "prompt_dropout": 0.0,
        "relevance": 0.0,
        "no_repeat_ngram": 0,
        "length_penalty": 0.7,
    },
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

# The model.

State = list[tf.Tensor]  # The recurrent state. Each tensor is [batch, size].


class Encoder(keras.layers.Layer):
    def __init__(self, embedding: nn.Embedding, rnn: nn.Stack, settings: Settings):
        super().__init__()
        self.embedding, self.rnn, self.dropout = embedding, rnn, nn.Dropout(settings.dropout)
        self.memory = nn.Dense(settings.embedding_dim)
        self.shortcut = nn.EmbeddingShortcut(enabled=settings.embedding_shortcut)

    def call(self, prompts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, State]:
        """Returns the attention memory [batch, prompt, width], its mask, and the last state."""
        x, mask = self.dropout(self.embedding(prompts)), prompts != PAD
        outputs, *state = self.rnn(x, mask=mask)
        memory = self.memory(outputs)
        memory = self.shortcut(memory, x)  # Improvement: helps to repeat a word of the prompt.
        return memory, mask, state


class LuongAttention(keras.layers.Layer):
    """Dot-product attention (Luong et al., 2015), scaled as in the Transformer."""

    def call(
        self, query: tf.Tensor, memory: tf.Tensor, memory_mask: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        scores = tf.matmul(query, memory, transpose_b=True) * memory.shape[2] ** -0.5
        weights = tf.nn.softmax(tf.where(memory_mask[:, None], scores, scores.dtype.min))
        return weights @ memory, weights  # [batch, time, width] and [batch, time, prompt]


class Decoder(keras.layers.Layer):
    def __init__(self, embedding: nn.Embedding, rnn: nn.Stack, settings: Settings):
        super().__init__()
        self.embedding, self.rnn, self.dropout = embedding, rnn, nn.Dropout(settings.dropout)
        self.query = nn.Dense(settings.embedding_dim)
        self.attention = LuongAttention()  # Or one of Keras's, such as MultiHeadAttention(4, 32).
        self.combine = nn.Dense(settings.embedding_dim)
        self.activation = keras.layers.Activation("tanh")
        self.logits = nn.OutputLayer(embedding.input_dim)
        if settings.layer_norm:  # Improvement: layer normalization replaces the tanh.
            self.activation = keras.layers.LayerNormalization(epsilon=1e-5)
        if settings.tie_embeddings:  # Improvement: weight tying (Press and Wolf, 2017).
            self.logits.tie_weights(embedding)

    def call(
        self, ids: tf.Tensor, memory: tf.Tensor, memory_mask: tf.Tensor, state: State
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        """Returns the logits that follow each id, the attention weights, and the next state."""
        outputs, *state = self.rnn(self.dropout(self.embedding(ids)), state)
        # The context is not fed back into the RNN, so attention runs for all time steps at once.
        context, weights = nn.attend(self.attention, self.query(outputs), memory, memory_mask)
        x = self.activation(self.combine(outputs) + context)  # Luong's attentional hidden state.
        return self.logits(self.dropout(x)), weights, state


class Seq2Seq(keras.Model):
    def __init__(self, vocabulary_size: int, settings: Settings):
        super().__init__()
        width, units = settings.embedding_dim, settings.rnn_units
        embedding = nn.Embedding(vocabulary_size, width, scale=width**0.5)
        cell = settings.cell  # Or any Keras recurrent layer, such as keras.layers.SimpleRNN.
        rnns = [nn.Stack(cell, units, settings.num_layers, settings.dropout) for _ in range(2)]
        self.encoder = Encoder(embedding, rnns[0], settings)
        self.decoder = Decoder(embedding, rnns[1], settings)
        self(np.full((1, 2), START, np.int32), np.full((1, 1), END, np.int32))  # Creates weights.

    def call(self, prompts: tf.Tensor, replies: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Teacher forcing: predicts each subword of the replies from the true ones before it."""
        # Keras passes `training` down to the dropout layers, so `call` does not need to.
        shifted = tf.pad(replies[:, :-1], [[0, 0], [1, 0]], constant_values=START)
        logits, attention_weights, _ = self.decoder(shifted, *self.encoder(prompts))
        return logits, attention_weights


def reply_loss(model: Seq2Seq, batch: tuple[tf.Tensor, tf.Tensor], training: bool = False) -> Loss:
    """Returns the cross-entropy of each subword of the replies, [batch, time]."""
    prompts, replies = batch
    logits, _ = model(prompts, replies, training=training)
    # Softmax cross-entropy, written out: the log of the normalizer, minus the true logit.
    losses = tf.reduce_logsumexp(logits, axis=2) - tf.gather(logits, replies, batch_dims=2)
    return Loss(losses, mask=replies != PAD)


# Decoding.


def make_search(model: Seq2Seq, subwords: Subwords, settings: Settings) -> ReplySearch:
    return ReplySearch(
        model,
        subwords,
        max_length=settings.max_length,
        beam_width=settings.beam_width,
        length_penalty=settings.length_penalty,
        no_repeat_ngram=settings.no_repeat_ngram,  # Improvement: n-gram blocking.
        rerank=MutualInformation(settings.relevance),  # Improvement: reranking (Li et al., 2016).
    )


def make_bot(
    model: Seq2Seq, subwords: Subwords, settings: Settings, hardware: devices.Hardware
) -> Chatbot:
    search = make_search(model, subwords, settings)
    return Chatbot(search, settings.sampling, partial(reply_loss, model), hardware)


# The modes.


def with_automatic_values(settings: Settings, encoded: EncodedPairs) -> Settings:
    """Fills in the automatic flags. An FAQ needs exact replies, so a small set is not reranked."""
    relevance = 0.85 if settings.prompt_dropout and not encoded.is_short else 0.0
    ngram = 0 if encoded.is_short else 3
    return replace(
        settings,
        max_length=settings.max_length or encoded.automatic_length(settings),
        relevance=relevance if settings.relevance < 0 else settings.relevance,
        no_repeat_ngram=ngram if settings.no_repeat_ngram < 0 else settings.no_repeat_ngram,
    )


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
    encoded = EncodedPairs(pairs.train, subwords)
    settings = run.resolve(with_automatic_values(settings, encoded))
    batch_at, per_epoch = encoded.batches(settings.max_length, settings.batch_size, settings.seed)
    # Reranking needs the next line. If you delete that line, also pass --relevance=0.
    batch_at = with_prompt_dropout(batch_at, settings.prompt_dropout, settings.seed)  # Improvement.
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = Seq2Seq(len(subwords), settings)
        learning_rate = nn.Trapezoid(settings.learning_rate, total_steps, warmup_steps=100)
        optimizer = keras.optimizers.AdamW(learning_rate, weight_decay=0.1, beta_2=0.99)

    loss_fn = partial(reply_loss, model, training=True)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0)
    bot = make_bot(model, subwords, settings, hardware)
    subset = pairs.validation[:: math.ceil(len(pairs.validation) / 2000)]  # For quick evaluations.

    for batch in run.batches(batch_at, step, total_steps, unit="tokens"):
        step(batch)
        if run.evaluation_due:
            images = {"attention": bot.attention_picture(subset[0][0])}
            run.report(bot.score(subset), sample=bot.sample(subset), images=images)

    validation, test = bot.score(pairs.validation), bot.full_score(pairs.test)
    run.finish(validation, test, sample=bot.sample(subset), then="--mode=chat")


def load_model(settings: Settings, run: Run) -> tuple[Seq2Seq, Subwords]:
    subwords = run.asset(TOKENIZER, parse=Subwords)
    model = Seq2Seq(len(subwords), settings)
    run.restore(model)
    return model, subwords


def load_bot(settings: Settings, hardware: devices.Hardware, run: Run) -> Chatbot:
    with hardware.scope():
        return make_bot(*load_model(settings, run), settings, hardware)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    pairs = run.test_split(load_pairs)
    scores = load_bot(settings, hardware, run).full_score(pairs)
    print(to_json(scores))
    return scores


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    return converse(load_bot(settings, hardware, run).reply, settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    bot = load_bot(settings, hardware, run)

    def answer(question: serving.Question) -> serving.Reply:
        last_message = question.messages[-1].content
        prompt, reply = bot.exchange(last_message, question.applied_to(settings).sampling)
        pieces = serving.text_pieces(reply, bot.subwords.decode)
        return serving.Reply(len(prompt), pieces, settings.max_length)

    serving.serve(answer, settings, recent=lambda messages: messages[-1:])  # It reads one turn.


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes the tokenizer, and a SavedModel that maps the ids of a prompt to those of a reply."""
    with export.scope():
        model, subwords = load_model(settings, run)
    reply = make_search(model, subwords, settings).signature(settings.sampling)
    return export.save(settings, {"reply": reply}, model.variables, {TOKENIZER: subwords.stored})


modes = {"train": train, "eval": evaluate, "chat": chat, "serve": serve, "export": export_model}
recipe = Recipe(Settings, modes, PRESETS)
if __name__ == "__main__":
    recipe.main()
