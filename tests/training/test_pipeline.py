import numpy as np
import pytest

from common import UserError, tf
from common.training.pipeline import Pipeline
from tests.support import assert_same_values, newest_values
from tests.support.toys import X, Y, interrupt, regression, toy

Dataset = tf.data.Dataset


def noisy(x, seed):
    return x + tf.random.stateless_normal([], seed)


def from_files(folder):
    for i in range(0 if any(folder.iterdir()) else 3):  # Never under a reader's feet.
        (folder / f"{i}.txt").write_text("\n".join(f"é{i}{j}" for j in range(4)))
    files = Dataset.list_files(f"{folder}/*.txt", seed=3)
    lines = files.interleave(tf.data.TextLineDataset, num_parallel_calls=2).shuffle(3, 1)
    return lines.map(lambda line: {"text": line}).batch(5)


def looked_up(_):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["3"], [7]), 0)
    return Dataset.range(9).map(lambda i: table.lookup(tf.as_string(i))).batch(2)


EXACT = {
    "finite": lambda _: Dataset.range(10).shuffle(10, 1).batch(4).prefetch(2),
    "repeating": lambda _: Dataset.range(10).cache().shuffle(5, 1).repeat().batch(4),
    "repeated last": lambda _: Dataset.range(10).shuffle(10, 1).batch(4).repeat().prefetch(1),
    "cached": lambda _: Dataset.range(10).cache().shuffle(10, 1).batch(4).prefetch(3),
    "mixed": lambda _: Dataset.sample_from_datasets(
        [Dataset.range(4).shuffle(4, 1).repeat(), Dataset.range(5, 9).repeat()], seed=1
    ).batch(3),
    "augmented": lambda _: (
        Dataset.zip(
            Dataset.from_tensor_slices(X[:7]),
            Dataset.random(5, rerandomize_each_iteration=True).batch(2),
        )
        .map(noisy, tf.data.AUTOTUNE)
        .batch(3)
    ),
    "files": from_files,
    "lookup": looked_up,
}


def read(pipeline, steps):
    return [[a.tolist() for a in tf.nest.flatten(pipeline(step))] for step in steps]


def resumed(make, step, ahead=2):
    before = Pipeline(make())
    read(before, range(step + ahead))
    after = Pipeline(make())
    after.resume(before.position(step), step)
    return after


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize(("step", "ahead"), [(2, 1), (3, 4), (8, 0)])
def test_a_seeded_pipeline_goes_on_as_an_unbroken_one(kind, step, ahead, tmp_path, capsys):
    unbroken = read(Pipeline(EXACT[kind](tmp_path)), range(20))
    after = resumed(lambda: EXACT[kind](tmp_path), step, ahead)
    assert read(after, range(step, 20)) == unbroken[step:]
    assert capsys.readouterr().err == ""


def test_each_pass_has_an_order_of_its_own():
    batches = read(Pipeline(EXACT["finite"](None)), range(6))
    first, second = (np.concatenate(batches[i : i + 3], axis=1)[0] for i in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(first) != list(second)


def test_stateful_draws_keep_the_order_and_are_owned_up_to_once(capsys):
    def make():
        return Dataset.range(9).shuffle(9, 1).map(lambda i: (i, tf.random.uniform([]))).batch(2)

    expected = [rows for rows, _ in read(Pipeline(make()), range(12))]
    after = resumed(make, 7)
    capsys.readouterr()
    assert [rows for rows, _ in read(after, range(7, 12))] == expected[7:]
    fresh = Pipeline(make())
    for step in range(3):
        fresh(step)
        fresh.position(step + 1)
    assert capsys.readouterr().err.count("cannot resume exactly") == 1


@pytest.mark.parametrize(("endless", "first"), [(False, 3), (True, 0)])
def test_a_generator_is_never_replayed_beyond_a_pass(endless, first, capsys):
    drawn = []

    def numbers():
        for i in range(5):
            drawn.append(i)
            yield [i]

    def make():
        drawn.clear()
        dataset = Dataset.from_generator(numbers, output_signature=tf.TensorSpec([1], tf.int32))
        return dataset.repeat() if endless else dataset

    before = Pipeline(make())
    read(before, range(53))
    position = before.position(53)
    del before
    after = Pipeline(make())
    after.resume(position, 53)
    assert after(53).tolist() == [first]
    assert len(drawn) < 30
    assert "cannot resume exactly" in capsys.readouterr().err


def test_a_mixture_of_parts_that_end_finds_its_place_by_reading(capsys):
    def make():
        return Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(2, 9)], seed=1).batch(
            2
        )

    unbroken = read(Pipeline(make()), range(12))
    assert read(resumed(make, 8), range(8, 12)) == unbroken[8:]
    assert "cannot resume exactly" in capsys.readouterr().err


def test_another_pipeline_starts_from_its_beginning_and_says_so(capsys):
    before, after = Pipeline(EXACT["finite"](None)), Pipeline(Dataset.range(10).batch(4))
    before(0)
    after.resume(before.position(1), 1)
    assert after(1).tolist() == [0, 1, 2, 3]
    assert "starts from its beginning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dataset.range(4), r"\.batch\(settings.batch_size\)"),
        (lambda: Dataset.range(4).map(tf.range).ragged_batch(2), "Pad it"),
        (lambda: Dataset.range(4).batch(5, drop_remainder=True), "gives no batch"),
    ],
)
def test_a_pipeline_that_cannot_train_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        Pipeline(make())(0)


def train(settings, hardware, run):
    """Its last batch has one row, which leaves replicas with none."""
    step = regression(hardware, settings)
    for batch in run.batches(Dataset.from_tensor_slices((X, Y)).shuffle(23).batch(11), step):
        step(batch)


@pytest.mark.slow
def test_a_run_on_a_pipeline_is_the_same_resumed_and_on_any_devices(tmp_path, during_step):
    one, stopped, three = (tmp_path / name for name in "abc")
    assert toy(train, one)(train_steps=0, train_epochs=4)["step"] == 12
    during_step(5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy(train, stopped)()
    toy(train, stopped)()
    assert_same_values(stopped, one)
    toy(train, three)(cpu_replicas=3, accumulate=2)
    for name, value in newest_values(three).items():
        np.testing.assert_allclose(value, newest_values(one)[name], atol=1e-5)
