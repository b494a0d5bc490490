import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from common import devices
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.jobs import job, packages, sensitive
from common.jobs.far import environment


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write("train.py")
    return tmp_path / "project"


def write(*names, text="x"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def plan(*words, script="train.py", there=()):
    command = job.Job("host", "", 1, words, words, Path(script), "")
    return job.plan(command, "/M", lambda paths: [path for path in paths if path in there])


def sent(*words, **options):
    return {os.path.relpath(path) for path in plan(*words, **options).selection.files}


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "-x@host", "a b", "h;x", "h:p", "h/dir"])
def test_a_host_cannot_become_an_option(host):
    with pytest.raises(UserError, match="must look like"):
        DeviceSettings(run_on=host)


def test_a_call_from_python_never_runs_here_in_place_of_there():
    with pytest.raises(UserError, match="--run_on=desktop"):
        devices.connect(DeviceSettings(run_on="desktop"))


def test_secrets_are_told_from_their_lookalikes(project):
    secret = ".env .env.local prod.env id_ed25519 a.pem kaggle.json .netrc secrets.yaml api_key.txt"
    secret += " client_secret_1.json hf_token credentials.json .git-credentials"
    plain = ".env.example tokenizer.json tokens.txt id_to_token.json keys.py environment.yml"
    plain += " secret_garden.txt model.keras passwords.csv"
    write(*secret.split(), *plain.split(), ".aws/config", "../.ssh/config")
    write("my-project-12.json", "deploy", text='"-----BEGIN OPENSSH PRIVATE KEY-----"')
    os.symlink(".env", "settings")
    os.symlink("../.ssh/config", "hosts")
    assert sent("--key=a.pem", "-F", "../.ssh/config") == {"train.py", *plain.split()}
    assert sensitive.looks_secret("passwords.txt")
    write("passwords.txt")
    assert "passwords.txt" in sent("--data=passwords.txt")


@pytest.mark.parametrize("repository", [None, ".", "..", "ignoring all"])
def test_what_git_ignores_stays_unless_a_flag_names_it(project, repository):
    if repository:
        subprocess.run(["git", "init", "-q", repository.replace("ignoring all", "..")], check=True)
    if repository == "ignoring all":
        write("../.gitignore", text="*")
    write(".gitignore", text="*.log\n!keep.log\n/data/\n")
    write("a.log", "keep.log", "sub/b.log", "sub/data/c", "data/d", "data/.env", "e/pyvenv.cfg")
    write("inner/.gitignore", text="own")
    write("inner/own", "inner/f.py")
    subprocess.run(["git", "init", "-q", "inner"], check=True)
    always = {"train.py", ".gitignore", "keep.log", "sub/data/c", "inner/.gitignore", "inner/f.py"}
    assert sent() == sent("--out=.") == always
    assert sent("--images", "data", "*.log") == always | {"data/d", "a.log"}


def test_links_are_followed_but_not_in_a_loop(project):
    write("../big/set.txt")
    os.symlink("../big", "data")
    os.symlink("..", "up")
    os.symlink("nowhere", "broken")
    os.mkfifo("pipe")
    assert sent() == {"train.py", "data/set.txt"}


def test_only_paths_are_moved_into_the_mirror(project):
    up = project.parent
    write("../set/a.enc", "../set/a.dec", "../set/b.enc", "../one.csv")
    texts = ["/", "..", "/dev/null", "/usr/bin/env", f"--prompt={up}/one.csv", "/no/such", "a=b"]
    texts += [f"--data={up}/theirs", "what?", "*", "x" * 5000]
    result = plan(*texts, there=[f"{up}/theirs"])
    assert result.words == texts and len(result.selection.files) == 1

    paths = [f"--data={up}/set/a.enc", f"{up}/one.csv", f"out={up}/new/deep/", f"--log={up}"]
    result = plan(*paths)
    assert result.words == [path.replace(str(up), f"/M{up}") for path in paths]
    assert sent(*paths) == {"train.py", "../set/a.enc", "../set/a.dec", "../one.csv"}
    assert f"{up}/new/deep" in result.roots


def test_a_script_outside_the_working_folder_brings_its_modules(project):
    write("../tools/run.py", "../tools/config.json", "../helper.py", "../unrelated.py")
    write("../loose.py", text="import helper")
    assert sent(script="../tools/run.py") == {"train.py", "../tools/run.py", "../tools/config.json"}
    assert sent(script="../loose.py") == {"train.py", "../loose.py", "../helper.py"}


def test_the_environment_has_the_versions_here_of_what_the_script_imports(project):
    write("train.py", text="import os, keras\nfrom lib import io\nfrom common import devices")
    write("lib/io.py", text="def f():\n  import sklearn.metrics, only_there\nfrom . import more")
    write("lib/more.py", text="import pytest")
    write("requirements.txt", text="Only_There>=2  # why\n-e .\nnumpy==1.0\n")
    wanted = packages.requirements(plan().modules)
    versions = {"tensorflow": "tensorflow", "numpy": "numpy", "pytest": "pytest"}
    for package, module in versions.items():
        assert wanted[package] == f"{package}=={sys.modules[module].__version__}"
    assert wanted["only-there"] == "Only_There>=2"
    assert "scikit-learn" in wanted and not {"lib", "os", "ruff", "tf-recipes"} & wanted.keys()


@pytest.mark.slow
@pytest.mark.parametrize("has_ensurepip", [True, False])
def test_an_environment_is_built_once_and_then_only_added_to(
    tmp_path, monkeypatch, capfd, has_ensurepip
):
    for name in ("alpha", "beta"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            about = f"{name}-1.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{about}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(environment, "has_ensurepip", lambda: has_ensurepip)
    (tmp_path / "spare").mkdir()
    (tmp_path / "spare/pip").symlink_to(pytest.importorskip("pip").__path__[0])

    def prepare(**wanted):
        python = environment.prepare(tmp_path / "environments", wanted, tmp_path / "spare")
        subprocess.run([python, "-c", f"import {', '.join(wanted)}"], check=True)
        return capfd.readouterr().err

    assert "Building" in prepare(alpha="alpha==1")
    assert prepare(alpha="alpha==1") == ""
    said = prepare(alpha="alpha==1", beta="beta==2")
    assert "Adding beta" in said and "Trying again" in said and "Building" not in said
    with pytest.raises(SystemExit, match=r"(?s)pip could not.*--remote_python"):
        prepare(gamma="gamma")
