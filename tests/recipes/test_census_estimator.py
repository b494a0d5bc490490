"""Runs the real Estimator, in the environment that `make test-estimator` builds."""

import json
import shlex
import shutil
import signal
import subprocess

import numpy as np
import pytest

from common.base.backend import tf
from common.data.tables.synthetic import synthetic_census
from tests.support import ROOT, contents, read_until, results

pytestmark = pytest.mark.estimator


def start(folder, *flags, program=("-m", "recipes.census_estimator")):
    command = [ROOT / ".venv-estimator/bin/python", *program]
    command += ["--data=builtin", f"--model_dir={folder}", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(folder, *flags):
    process = start(folder, *flags)
    out, log = process.communicate(timeout=180)
    assert process.returncode == 0, log
    return out, log


def weights(folder):
    reader = tf.train.load_checkpoint(folder / "estimator")
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def saved_graph(folder, step):
    saved = (folder / f"estimator/model.ckpt-{step}.meta").read_bytes()
    return tf.compat.v1.MetaGraphDef.FromString(saved).graph_def.node


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimator")
    run(folder, "-te", "3", "-ed", folder / "out", "-inter", "3")
    return folder


def test_it_trains_evaluates_predicts_and_exports(trained, tmp_path):
    assert results(trained)["test"]["auc"] > 0.85
    assert results(trained)["train"]["loss"] == pytest.approx(
        results(trained)["test"]["loss"], abs=0.1
    )
    assert json.loads(run(trained, "--mode=eval")[0]) == results(trained)["test"]

    person = {name: values[0] for name, values in synthetic_census(1).items()}
    people = [person, person | {"age": np.nan, "occupation": "", "education": " Masters "}]
    rows = [",".join(person), *(",".join(map(str, each.values())) for each in people)]
    (tmp_path / "f").write_text("\n".join(rows))
    printed = run(trained, "--mode=predict", f"--data={tmp_path}/f")[0].splitlines()[1:]
    examples = [tf.train.Example(), tf.train.Example()]
    for example, each in zip(examples, people, strict=True):
        for name, value in each.items():
            if isinstance(value, str):
                example.features.feature[name].bytes_list.value.append(value.encode())
            else:
                example.features.feature[name].float_list.value.append(value)
    model = tf.saved_model.load(next((trained / "out").iterdir()))
    serialized = tf.constant([example.SerializeToString() for example in examples])
    served = model.signatures["predict"](examples=serialized)["logistic"].numpy().ravel()
    assert served == pytest.approx([float(row.split(",")[-1]) for row in printed], abs=1e-5)


def test_an_export_replaces_nothing(trained, tmp_path):
    (tmp_path / "saved_model.pb").write_text("another program's")
    run(trained, "--mode=export", "-ed", tmp_path)
    assert (tmp_path / "saved_model.pb").read_text() == "another program's"
    assert len(list(tmp_path.glob("[0-9]*/saved_model.pb"))) == 1


@pytest.mark.parametrize(
    ("old", "new", "mode"),
    [
        ("dnn_hidden_units=", "dnn_activation_fn=tf.nn.elu, dnn_hidden_units=", "train"),
        ('"capital_loss": 2000', '"capital_loss": 1900', "eval"),
        ('"<=50k", ">50k"', '">50k", "<=50k"', "export"),
        ('"occupation")', '"occupation", "race")', "train"),
    ],
    ids=["activation", "scale", "label", "column"],
)
def test_saved_weights_are_refused_after_an_edit_to_the_model(trained, tmp_path, old, new, mode):
    source = (ROOT / "recipes/census_estimator.py").read_text()
    assert source.count(old) == 1
    (tmp_path / "census_estimator.py").write_text(source.replace(old, new))
    before = contents(trained)
    process = start(trained, f"--mode={mode}", program=[tmp_path / "census_estimator.py"])
    log = process.communicate(timeout=180)[1]
    assert process.returncode == 1
    assert "has changed" in log
    assert "--model_dir" in log
    assert contents(trained) == before


def test_help_leaves_out_the_flags_that_do_nothing(tmp_path):
    listed = run(tmp_path, "--help")[0]
    assert "--model_type" in listed
    assert not {"--accumulate", "--checkpoint=best|last", "--[no]xla"} & set(listed.split())


def test_stopped_and_resumed_it_ends_the_same(trained, tmp_path):
    process = start(tmp_path, "-te", "3")
    read_until(process.stderr, "loss")
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 143
    assert "Resuming" in run(tmp_path)[1]
    np.testing.assert_equal(weights(tmp_path), weights(trained))


def test_the_wide_columns_are_added_in_a_fixed_order(trained):
    nodes = {node.name: node for node in saved_graph(trained, 1200)}
    sums = [node for node in nodes.values() if node.op == "AddN" and len(node.input) > 2]
    rounded = [node for node in sums if tf.as_dtype(node.attr["T"].type).is_floating]
    assert {nodes[node.input[0]].op for node in rounded} == {"DeepCopy"}


def test_a_damaged_checkpoint_falls_back_to_the_one_before(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    next(folder.glob("estimator/model.ckpt-1200.data*")).write_bytes(b"oops")
    assert "from step 800" in run(folder)[1]
    np.testing.assert_equal(weights(folder), weights(trained))


def test_on_two_devices_the_saver_stays_on_the_cpu(tmp_path):
    run(tmp_path, "--cpu_replicas=2", "--train_steps=300")
    assert results(tmp_path)["devices"] == ["CPU:0", "CPU:1"]
    assert results(tmp_path)["test"]["auc"] > 0.8
    nodes = saved_graph(tmp_path, 300)
    assert any(node.device.endswith("CPU:1") for node in nodes)
    saving = [n for n in nodes if n.name == "save/Const" or n.op in ("SaveV2", "RestoreV2")]
    assert {node.device.rpartition("device:")[2] for node in saving} == {"CPU:0"}


def test_a_format_1_run_still_scores_the_same_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/census_estimator", tmp_path / "run")
    assert json.loads(run(folder, "--mode=eval")[0]) == pytest.approx(
        results(folder)["test"], abs=1e-4
    )
    assert "from step 20" in run(folder, "--train_steps=21")[1]


def test_a_run_starts_from_another_estimators_weights(trained, tmp_path):
    before = contents(trained)
    run(tmp_path / "new", f"--init_from={trained}", "--train_steps=2", "-bs", "20")
    assert contents(trained) == before
    ours, theirs = weights(tmp_path / "new"), weights(trained)
    assert ours.pop("global_step") == 2
    for name in (name for name in ours if name.startswith(("dnn/", "linear/"))):
        np.testing.assert_allclose(ours[name], theirs[name], atol=0.05, err_msg=name)

    other = start(tmp_path / "other", f"--init_from={ROOT}/tests/fixtures/format-1/census")
    assert "not an Estimator" in other.communicate(timeout=180)[1]


def test_the_advice_after_divergence_gives_a_sound_run(tmp_path):
    process = start(tmp_path / "run", "--learning_rate=1000", "--train_steps=300")
    log = process.communicate(timeout=180)[1]
    subprocess.run(shlex.split(log.partition("at a lower rate: ")[2]), check=True, timeout=180)
    assert results(tmp_path / "run-2")["test"]["auc"] > 0.8


def test_a_run_that_reached_the_threshold_trains_no_further(tmp_path):
    run(tmp_path, "-st", "0.5", "-ebe", "1")
    stopped_at = results(tmp_path)["step"]
    run(tmp_path)
    assert results(tmp_path)["step"] == stopped_at


def test_patience_ends_a_run_and_holds_on_a_rerun(tmp_path):
    flags = ["--patience=1", "-ebe", "1", "-te", "12", "--learning_rate=0.3", "--batch_size=512"]
    assert "no longer improves" in run(tmp_path, *flags)[1]
    stopped_at = results(tmp_path)["step"]
    assert "no longer improves" in run(tmp_path, *flags)[1]
    assert results(tmp_path)["step"] == stopped_at and results(tmp_path)["finished"]
