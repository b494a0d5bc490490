"""An image classifier on a tf.data pipeline, with augmentation.

    python -m examples.images                      generated squares, discs and diamonds
    python -m examples.images --data=mnist.npz     arrays x_train, y_train, x_test and y_test
    python -m examples.images --data=photos        a folder of images for each class

Stop it at any time. The same command resumes, with the same batches as an uninterrupted run.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from common import Recipe, Run, RunSettings, Splits, UserError, console, devices, flag, keras, tf
from common.nn import Dropout, Trapezoid


@dataclass(frozen=True)
class Settings(RunSettings):
    """The image classifier."""

    filters: int = flag(16, "Channels of the first layer.", low=1, high=1024, fixed=True)
    image_size: int = flag(32, "Resize a folder's images to N by N.", low=4, high=1024, fixed=True)
    shift: int = flag(2, "Maximum random shift of an image, in pixels.", low=0, high=64)

    learning_rate: float = 0.01
    train_epochs: float = 5


Images = tuple[np.ndarray, np.ndarray]  # Pixels [rows, height, width, channels]; labels [rows].


def shapes(count: int, seed: int) -> Images:
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    centre = random.uniform(7, 13, (2, count, 1, 1))
    offsets = abs(np.indices((20, 20))[:, None] - centre)  # [2, count, 20, 20]
    power = np.array([1, 2, 16])[labels, None, None]  # A diamond, a disc or a square.
    distance = (offsets**power).sum(axis=0) ** (1 / power)
    inside = distance < random.uniform(4, 7, (count, 1, 1))
    return (200 * inside + random.integers(55, size=inside.shape)).astype(np.uint8), labels


def load_images(settings: Settings) -> Splits[Images]:
    source = Path(settings.data).expanduser()
    if settings.data in ("", "builtin"):
        images, test = tidy(*shapes(2000, seed=0)), tidy(*shapes(400, seed=1))
    elif source.is_dir():
        images, test = hold_out(shuffled(read_folder(source, settings.image_size)))
    else:
        with np.load(source) as file:
            images = shuffled(tidy(file["x_train"], file["y_train"]))
            test = tidy(file["x_test"], file["y_test"])
    return Splits(*hold_out(images), test)


def read_folder(folder: Path, size: int) -> Images:
    if (folder / "train").is_dir():
        raise UserError(f"{folder} holds splits, not classes. Give --data={folder / 'train'}.")
    batches = keras.utils.image_dataset_from_directory(
        folder, image_size=(size, size), shuffle=False, verbose=False
    )
    console.say(f"Classes: {', '.join(batches.class_names)}.")
    as_bytes = batches.map(lambda pixels, labels: (tf.cast(pixels, tf.uint8), labels))
    pixels, labels = zip(*as_bytes.as_numpy_iterator(), strict=True)
    return np.concatenate(pixels), np.concatenate(labels)


def shuffled(images: Images) -> Images:
    """Shuffles images, which are often sorted by class. A fixed seed gives all runs one split."""
    order = np.random.default_rng(0).permutation(len(images[1]))
    return images[0][order], images[1][order]


def hold_out(images: Images) -> tuple[Images, Images]:
    """Returns nine tenths of the images, and the other tenth."""
    (pixels, labels), cut = images, max(len(images[1]) // 10, 1)
    return (pixels[cut:], labels[cut:]), (pixels[:cut], labels[:cut])


def tidy(pixels: np.ndarray, labels: np.ndarray) -> Images:
    return pixels.reshape(*pixels.shape[:3], -1), labels.ravel().astype(np.int32)


def pipeline(images: Images, settings: Settings) -> tf.data.Dataset:
    """Uses stateless random ops with seeds from a dataset, so that a resume is exact."""

    def augment(example: Images, seed: tf.Tensor) -> Images:
        pixels, label = example
        border = [[settings.shift] * 2, [settings.shift] * 2, [0, 0]]
        padded = tf.pad(pixels, border, "SYMMETRIC")
        return tf.image.stateless_random_crop(padded, pixels.shape, seed), label

    examples = tf.data.Dataset.from_tensor_slices(images).shuffle(2000, settings.seed)
    seeds = tf.data.Dataset.random(settings.seed, rerandomize_each_iteration=True).batch(2)
    augmented = tf.data.Dataset.zip(examples, seeds).map(augment, tf.data.AUTOTUNE)
    return augmented.batch(settings.batch_size)


def build_model(shape: tuple[int, ...], classes: int, filters: int) -> keras.Model:
    layers = [keras.Input(shape), keras.layers.Rescaling(1 / 255)]
    for width in (filters, 2 * filters):
        layers += [
            keras.layers.Conv2D(width, 5, strides=2, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
    return keras.Sequential(
        [*layers, keras.layers.Flatten(), Dropout(0.2), keras.layers.Dense(classes)]
    )


def scores(model: keras.Model, batch: Images, training: bool = False) -> dict[str, tf.Tensor]:
    pixels, labels = batch
    logits = model(pixels, training=training)
    return {
        "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
        "accuracy": tf.argmax(logits, 1, tf.int32) == labels,
    }


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_images(settings)
    run.start(data)
    image_shape = data.train[0].shape[1:]
    classes = 1 + max(int(labels.max()) for _, labels in (data.train, data.validation, data.test))
    dataset = pipeline(data.train, settings)
    total_steps = settings.total_steps(len(dataset))

    with hardware.scope():
        model = build_model(image_shape, classes, settings.filters)
        optimizer = keras.optimizers.AdamW(Trapezoid(settings.learning_rate, total_steps))

    step = hardware.train_step(lambda batch: scores(model, batch, True)["loss"], model, optimizer)
    score = partial(hardware.evaluate, partial(scores, model))

    for batch in run.batches(dataset, step, total_steps):
        step(batch)
        if run.evaluation_due:
            run.report(score(data.validation))

    run.finish(score(data.validation), score(data.test))


recipe = Recipe(Settings, {"train": train})
if __name__ == "__main__":
    recipe.main()
