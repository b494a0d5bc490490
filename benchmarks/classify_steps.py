"""The text classifier's encoder, and its training step with --tuning=full, as contenders."""

from benchmarks.contest import Round, compete
from benchmarks.whole_runs import OUTPUT
from common import devices, keras, tf
from common.data import KnownTexts, SentenceEncoder, TextVectors, load_texts, shuffled_texts
from recipes import classify

ENCODER = classify.Settings.pretrained


class Contender:
    def __init__(self, path: str, tuning: str):
        self.settings = classify.Settings(data=path, tuning=tuning, hold_out="never")
        self.hardware = devices.connect(self.settings)
        self.base = SentenceEncoder(ENCODER, SentenceEncoder.identify(ENCODER))
        self.known = KnownTexts.load(KnownTexts.dump(load_texts(self.settings)))
        with self.hardware.scope():
            self.model = classify.Classifier(self.base, self.known, self.settings)


def encoding(path: str) -> Round:
    ours = Contender(path, "head")
    vectors = TextVectors(ours.model.encoder, ours.base, ours.hardware, OUTPUT)
    return lambda: len(vectors.of(ours.known.texts))


def tuning(path: str) -> Round:
    """One epoch. The texts that fill up a last batch are not counted."""
    ours = Contender(path, "full")
    ids, window = ours.base.tokenize(ours.known.texts), ours.base.config.window
    batch_at, steps = shuffled_texts(ids, ours.known.labels, ours.settings.batch_size, 0, window)

    def loss(batch: classify.Batch) -> tf.Tensor:
        return classify.cross_entropy(ours.model(batch[0], training=True), batch[1])

    with ours.hardware.scope():
        optimizer = keras.optimizers.Adam(ours.settings.learning_rate)
    step = ours.hardware.train_step(loss, ours.model, optimizer)

    def work() -> float:
        for i in range(steps):
            step(step.place(batch_at(i), 0, i))
        step.collect()  # Waits for the device.
        return len(ids)

    return work


if __name__ == "__main__":
    compete({"encoding": encoding, "tuning": tuning})
