import shutil

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from common import keras
from examples import gan, images, transformer
from tests.support import ROOT, assert_same_values, newest_values
from tests.support.toys import interrupt


def stopped_and_resumed(recipe, tmp_path, during_step, at, **flags):
    results = recipe.run(model_dir=tmp_path / "unbroken", **flags)
    during_step(at, interrupt)
    with pytest.raises(KeyboardInterrupt):
        recipe.run(model_dir=tmp_path / "resumed", **flags)
    recipe.run(model_dir=tmp_path / "resumed", **flags)
    assert_same_values(tmp_path / "resumed", tmp_path / "unbroken")
    return results


def test_the_image_classifier_learns_and_resumes(tmp_path, during_step, capsys):
    flags = {"filters": 8, "train_epochs": 3, "xla": False}
    results = stopped_and_resumed(images.recipe, tmp_path, during_step, 70, **flags)
    assert results["test"]["accuracy"] > 0.7
    assert "cannot resume exactly" not in capsys.readouterr().err


@pytest.mark.parametrize("source", ["sorted.npz", "photos"])
def test_images_that_are_sorted_by_class_are_shuffled_before_the_split(tmp_path, source):
    pixels, labels = images.shapes(200, seed=0)
    pixels, labels = pixels[np.argsort(labels)], np.sort(labels)
    np.savez(tmp_path / "sorted.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    for i, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder := tmp_path / f"photos/class {label}").mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / f"{i}.png", image[..., None])
    data = images.load_images(images.Settings(data=str(tmp_path / source)))
    assert [set(split[1]) for split in (data.train, data.validation, data.test)] == [{0, 1, 2}] * 3


@pytest.mark.slow
def test_the_transformer_resumes_and_is_the_same_on_two_devices(tmp_path, during_step, capsys):
    pattern = transformer.write_sums(tmp_path / "shards")
    flags = {"data": pattern, "width": 16, "blocks": 1, "train_steps": 30, "xla": False}
    results = stopped_and_resumed(transformer.recipe, tmp_path, during_step, 24, **flags)
    shared = transformer.recipe.run(model_dir=tmp_path / "two", cpu_replicas=2, **flags)
    assert shared["test"] == pytest.approx(results["test"], rel=1e-3)
    assert results["test"]["loss"] < np.log(transformer.VOCABULARY) - 0.3
    assert "splitting" not in capsys.readouterr().err


def test_the_gan_resumes_both_models_and_samples_from_its_generator(tmp_path, during_step):
    flags = {"units": 16, "train_steps": 30, "xla": False}
    results = stopped_and_resumed(gan.recipe, tmp_path, during_step, 27, **flags)
    points = gan.recipe.run(mode="sample", model_dir=tmp_path / "resumed", points=1000)
    assert gan.scores(points) == pytest.approx(results["validation"])
    gan.recipe.run(model_dir=tmp_path / "three", cpu_replicas=3, **flags)
    for name, value in newest_values(tmp_path / "three").items():
        np.testing.assert_allclose(value, newest_values(tmp_path / "resumed")[name], atol=1e-4)


BEFORE = """
import os, signal, threading, time
from pathlib import Path
import tensorflow as tf
from common import UserError
from recipes.shakespeare import recipe

tf.ones(2) + 1
for mistake in ({"rnn_unit": 3}, {"cpu_replicas": 2}):
    try:
        recipe.run(**mistake)
    except UserError as error:
        print(error)

def interrupt():
    while not list(Path("runs/prose").glob("checkpoints/*.npz")):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=interrupt).start()
"""


@pytest.mark.slow
def test_the_notebook_in_a_real_kernel_after_ops_mistakes_and_an_interrupt(tmp_path):
    notebook = nbformat.read(shutil.copy(ROOT / "examples/notebook.ipynb", tmp_path), 4)
    training, *rest = [cell for cell in notebook.cells if cell.cell_type == "code"]
    stopped = nbformat.v4.new_code_cell(training.source, metadata={"tags": ["raises-exception"]})
    check = "assert tuned['step'] == 100 and code.startswith('def ') and len(text) == 213"
    before, after = map(nbformat.v4.new_code_cell, (BEFORE, check))
    notebook.cells = [before, stopped, training, *rest, after]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    def streamed(cell):
        return "".join(output.get("text", "") for output in cell.outputs)

    assert "Did you mean: rnn_units" in streamed(before)
    assert "Restart the kernel" in streamed(before)
    assert stopped.outputs[-1].ename == "KeyboardInterrupt"
    assert "Saved step" in streamed(stopped)
    assert "Resuming runs/prose from step" in streamed(training)
    (bar,) = [output.data for output in training.outputs if output.output_type == "display_data"]
    assert '<progress value="300" max="300">' in bar["text/html"]
    assert "\r" not in streamed(training)
    assert "Starting from step" in streamed(rest[1])
