"""Classifies texts with a pretrained sentence encoder, and declines when it is not sure.

    python -m recipes.classify --data=FILE                  a table of texts and labels, or an FAQ
    python -m recipes.classify --mode=predict --data=FILE
    python -m recipes.classify --mode=chat
    python -m recipes.classify --mode=serve                 a chat page and an OpenAI-compatible API

In an FAQ, each answer is a class. docs/classify.md explains the method and what to expect.
"""
# A line marked "Improvement" goes beyond logistic regression. You can delete it from a copy.

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import Recipe, Run, console, converse, devices, export, flag, keras, serving, tf
from common import to_json
from common.data import KnownTexts, Pair, SentenceEncoder, TextPredictor, TextSettings, TextVectors
from common.data import describe_scores, find_columns, load_texts, print_predictions
from common.data import shuffled_rows, shuffled_texts
from common.nn import Bert, NearestExamples, Trapezoid

BASE, EXAMPLES = "base.json", "examples.json"  # The run folder stores these with the weights.


@dataclass(frozen=True)
class Settings(TextSettings, serving.ServeSettings):
    """The text classifier."""

    pretrained: str = flag(
        "sentence-transformers/all-MiniLM-L6-v2",
        "Hugging Face name or folder of a sentence encoder with the BERT architecture.",
        path=True,
    )
    tuning: str = flag(
        "head", "Train only the head, or the whole model.", choices=("head", "full"), fixed=True
    )
    l2: float = flag(
        0.05, "Strength of the head's L2 penalty, like 1 / C in scikit-learn.", low=0, fixed=True
    )
    dropout: float = flag(0.1, "Dropout rate of the encoder, with --tuning=full.", low=0, high=0.99)

    learning_rate: float = 0.0001

    def total_steps(self, steps_per_epoch: int) -> int:
        """By default, a small data set gets more epochs than a large one."""
        if self.train_steps or self.train_epochs:
            return super().total_steps(steps_per_epoch)
        epochs, min_steps = (10, 1000) if self.tuning == "head" else (3, 150)
        return max(epochs * steps_per_epoch, min_steps)


Batch = tuple[np.ndarray, np.ndarray]  # Inputs [rows, ...], and labels [rows].


class Standardize(keras.Layer):
    """Centres and scales the vectors, which some encoders keep very close together."""

    def __init__(self, width: int):
        super().__init__(dtype="float32", trainable=False)
        self.mean = self.add_weight((width,), "zeros", name="mean")
        self.spread = self.add_weight((), "ones", name="spread")

    def adapt(self, vectors: np.ndarray) -> None:
        self.mean.assign(vectors.mean(axis=0))
        self.spread.assign(np.sqrt(vectors.var(axis=0).sum() + 1e-6))

    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        return (vectors - self.mean) / self.spread


class Head(keras.Layer):
    """Logistic regression on sentence vectors."""

    # The head and the encoder share one small learning rate. SCALE makes the head learn faster.
    SCALE = 200.0

    def __init__(self, width: int, classes: int, l2: float):
        super().__init__(dtype="float32")
        self.standardize = Standardize(width)
        penalty = keras.regularizers.L2(l2 / 2 * self.SCALE**2)  # It applies to SCALE * kernel.
        self.dense = keras.layers.Dense(
            classes, kernel_initializer="zeros", kernel_regularizer=penalty, dtype="float32"
        )
        self.dense.build((None, width))
        self.built = True

    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        vectors = self.standardize(vectors)  # Improvement: spreads the vectors out.
        return self.dense(vectors) * self.SCALE


class Classifier(keras.Model):
    def __init__(self, base: SentenceEncoder, known: KnownTexts, settings: Settings):
        super().__init__(autocast=False)
        # Frozen weights are not among the model's variables, so checkpoints hold only the head's.
        self.encoder = Bert(base.config, base.read, settings.tuning == "full", settings.dropout)
        self.head = Head(base.config.width, len(known.classes), settings.l2 / known.train_size)
        self.built = True

    def call(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Takes token IDs, [texts, tokens], and returns logits, [texts, classes]."""
        return self.head(self.encoder(ids, training=training))


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return -tf.gather(tf.nn.log_softmax(logits), labels, batch_dims=1)


def head_scores(head: Head, batch: Batch) -> dict[str, tf.Tensor]:
    vectors, labels = batch
    logits = head(vectors)
    is_right = tf.argmax(logits, 1, tf.int32) == labels
    return {"loss": cross_entropy(logits, labels), "head_accuracy": is_right}


class Task(NamedTuple):
    """What differs between training the head alone and training the whole model."""

    batch_at: Callable[[int], Batch]
    steps_per_epoch: int
    loss: Callable[[Batch], tf.Tensor]


def head_task(
    model: Classifier, frozen: np.ndarray, labels: np.ndarray, settings: Settings
) -> Task:
    """A frozen encoder needs to run only once. A batch holds indices into its vectors."""
    model.head.standardize.adapt(frozen)
    table = tf.Variable(frozen, trainable=False)
    rows_at, per_epoch = shuffled_rows(len(frozen), settings.batch_size, settings.seed)

    def loss(batch: Batch) -> tf.Tensor:
        return cross_entropy(model.head(tf.gather(table, batch[0])), batch[1])

    return Task(lambda step: (rows_at(step), labels[rows_at(step)]), per_epoch, loss)


def full_task(
    model: Classifier, vectors: TextVectors, known: KnownTexts, settings: Settings
) -> Task:
    """A batch holds token IDs, and the gradient flows through the encoder."""
    texts, base = known.texts[: known.train_size], vectors.base
    batch_at, per_epoch = shuffled_texts(
        base.tokenize(texts), known.labels, settings.batch_size, settings.seed, base.config.window
    )
    model.head.standardize.adapt(vectors.of(texts[:256]))

    def loss(batch: Batch) -> tf.Tensor:
        return cross_entropy(model(batch[0], training=True), batch[1])

    return Task(batch_at, per_epoch, loss)


def make_predictor(
    model: Classifier, vectors: TextVectors, known: KnownTexts, settings: Settings
) -> TextPredictor:
    """The predictor declines a text whose best class is less probable than --min_confidence."""
    return TextPredictor(
        model.head, vectors, known, settings,
        output=NearestExamples,  # Improvement: favors classes that have a training text nearby.
    )  # fmt: skip


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    settings = find_columns(settings)
    data = load_texts(settings)
    run.start(data)
    run.resolve(settings)
    # Store which encoder this run uses, so that later commands load the same files.
    identify = partial(SentenceEncoder.identify, settings.pretrained)
    base = run.asset(BASE, identify, parse=partial(SentenceEncoder, settings.pretrained))
    # Store the classes and examples. With --init_from, `extend` adds the new ones to the old ones.
    listing = partial(KnownTexts.dump, data)
    known = run.asset(EXAMPLES, listing, extend=listing, parse=KnownTexts.load)
    size, labels = known.train_size, known.labels

    with hardware.scope():
        model = Classifier(base, known, settings)
    vectors = TextVectors(model.encoder, base, hardware, run.folder.path)

    if settings.tuning == "head":
        frozen = vectors.of_known(known.texts)  # The training texts come first.
        with hardware.scope():
            task = head_task(model, frozen[:size], labels, settings)
    else:
        task = full_task(model, vectors, known, settings)

    def validate() -> dict[str, float]:
        """Scores the head alone. A small data set has no validation split."""
        if not data.validation:
            return {}
        inputs = frozen[size:] if settings.tuning == "head" else vectors.of(known.texts[size:])
        return hardware.evaluate(partial(head_scores, model.head), (inputs, labels[size:]))

    total_steps = settings.total_steps(task.steps_per_epoch)
    with hardware.scope():
        optimizer = keras.optimizers.Adam(Trapezoid(settings.learning_rate, total_steps))
    step = hardware.train_step(task.loss, model, optimizer)
    for batch in run.batches(task.batch_at, step, total_steps):
        step(batch)
        if run.evaluation_due:
            run.report(validate())

    predictor = make_predictor(model, vectors, known, settings)
    vectors.save()
    validation, test = validate() | predictor.score_validation(), predictor.score(data.test)
    then = "--mode=predict --data=FILE" if settings.label else "--mode=chat"
    run.finish(
        validation, test, describe_scores(test), then, more={"min_confidence": predictor.threshold}
    )


def load(settings: Settings, run: Run) -> tuple[Classifier, SentenceEncoder, KnownTexts]:
    base = run.asset(BASE, parse=partial(SentenceEncoder, settings.pretrained))
    known = run.asset(EXAMPLES, parse=KnownTexts.load)
    model = Classifier(base, known, settings)
    run.restore(model)
    return model, base, known


def load_predictor(settings: Settings, hardware: devices.Hardware, run: Run) -> TextPredictor:
    with hardware.scope():
        model, base, known = load(settings, run)
    vectors = TextVectors(model.encoder, base, hardware, run.folder.path)
    return make_predictor(model, vectors, known, settings)


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict:
    examples = run.test_split(load_texts)
    scores = load_predictor(settings, hardware, run).score(examples)
    console.say(describe_scores(scores))
    print(to_json(scores))
    return scores


def predict(settings: Settings, hardware: devices.Hardware, run: Run) -> np.ndarray | dict:
    return print_predictions(settings, load_predictor(settings, hardware, run).predict_table)


def chat(settings: Settings, hardware: devices.Hardware, run: Run) -> list[Pair]:
    return converse(load_predictor(settings, hardware, run).reply, settings.transcript)


def serve(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    predictor = load_predictor(settings, hardware, run)

    def answer(question: serving.Question) -> serving.Reply:
        """Reads only the last message. The reply is one piece, so a limit of 2 never cuts it."""
        reply = predictor.reply(question.messages[-1].content)
        return serving.Reply(prompt_tokens=0, pieces=[reply], max_tokens=2)

    serving.serve(answer, settings)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel that takes token IDs, and the tokenizer that gives them."""
    predictor = load_predictor(settings, hardware, run)
    with export.scope():
        model, base, _ = load(settings, run)
    signatures = {"classify": predictor.signature(model.encoder, model.head)}
    variables = [*model.variables, *model.encoder.frozen, *predictor.output.variables]
    return export.save(settings, signatures, variables, {"tokenizer.json": base.tokenizer_json})


modes = {"train": train, "eval": evaluate, "predict": predict, "chat": chat, "serve": serve}
recipe = Recipe(Settings, modes | {"export": export_model})
if __name__ == "__main__":
    recipe.main()
