"""A GAN that learns to draw points on a ring: two models, two optimizers and two steps.

    python -m examples.gan
    python -m examples.gan --mode=sample

Checkpoints hold both models and both optimizers, with no extra code.
"""

from dataclasses import dataclass

import numpy as np

from common import Recipe, Run, RunSettings, devices, flag, keras, tf
from common.nn import normal_noise

NOISE = 8  # Size of the generator's noise vector.


@dataclass(frozen=True)
class Settings(RunSettings):
    """The GAN."""

    units: int = flag(64, "Width of each hidden layer.", low=1, high=8192, fixed=True)
    points: int = flag(10, "Number of points to sample.", low=1, high=10**7, saved=False)

    batch_size: int = 128
    train_steps: int = 3000


def real_points(settings: Settings, step: int) -> np.ndarray:
    """Returns a batch of points on a ring of radius 1, [batch_size, 2]."""
    random = np.random.default_rng([settings.seed, step])
    angle = random.uniform(0, 2 * np.pi, settings.batch_size)
    radius = random.normal(1, 0.02, settings.batch_size)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1, dtype=np.float32)


def network(name: str, inputs: int, units: int, outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(units, "leaky_relu") for _ in range(2)]
    return keras.Sequential(
        [keras.Input([inputs]), *hidden, keras.layers.Dense(outputs)], name=name
    )


def generate(
    generator: keras.Model, hardware: devices.Hardware, count: int, seed: int
) -> np.ndarray:
    noise = np.random.default_rng(seed).standard_normal((count, NOISE), np.float32)
    return hardware.predict(generator, noise)


def scores(points: np.ndarray) -> dict[str, float]:
    """No score is named "loss", so the run uses its last checkpoint instead of a best one."""
    x, y = points.T
    sectors, _ = np.histogram(np.arctan2(y, x), bins=20, range=(-np.pi, np.pi))
    return {
        "distance_from_ring": np.abs(np.hypot(x, y) - 1).mean(),
        "share_of_ring_covered": np.mean(sectors > len(points) / 100),
    }


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    with hardware.scope():
        generator = network("generator", NOISE, settings.units, 2)
        critic = network("critic", 2, settings.units, 1)
        optimizers = [keras.optimizers.Adam(settings.learning_rate, beta_1=0.5) for _ in range(2)]

    def logits_of_fakes(real: tf.Tensor) -> tf.Tensor:
        return critic(generator(normal_noise(tf.shape(real)[0], NOISE)))

    def critic_loss(real: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-critic(real)) + tf.nn.softplus(logits_of_fakes(real))

    def generator_loss(real: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-logits_of_fakes(real))

    critic_step = hardware.train_step(critic_loss, critic, optimizers[0])
    generator_step = hardware.train_step(generator_loss, generator, optimizers[1])

    for batch in run.batches(lambda i: real_points(settings, i), critic_step):
        critic_step(batch)
        generator_step(batch)
        if run.evaluation_due:
            run.report(scores(generate(generator, hardware, 1000, settings.seed)))

    run.finish(then="--mode=sample")


def sample(settings: Settings, hardware: devices.Hardware, run: Run) -> np.ndarray:
    with hardware.scope():
        generator = network("generator", NOISE, settings.units, 2)
        run.restore(generator)
    points = generate(generator, hardware, settings.points, settings.seed)
    for x, y in points:
        print(f"{x:.4f},{y:.4f}")
    return points


recipe = Recipe(Settings, {"train": train, "sample": sample})
if __name__ == "__main__":
    recipe.main()
