import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from common import devices
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.jobs import consent, packages, sensitive
from common.jobs.plan import Job, Plan
from common.jobs.remote import environment
from tests.support import ROOT, SAMPLES

# These are put together here, so that no scanner takes this file for a leak.
RANDOM = "a1B2c3D4" * 5
PRIVATE_KEY = "-----BEGIN RSA PRIVATE" + " KEY-----\nMIIE"
PASSWORD = "pass" + "word"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(packages, "SOURCE", tmp_path / "library")
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    write("train.py")
    return tmp_path / "project"


def write(*names, text="x"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def track_all():
    git("init")
    git("add", ".")


def plan(*words, script="train.py", there=(), send=()):
    job = Job("host", Path(script), words, send=send)
    return Plan(job, "/M", lambda paths: [path for path in paths if path in there])


def sent(*words, **options):
    return {os.path.relpath(path) for path in plan(*words, **options).selection.files}


def settled(host="host", send=()):
    selection = plan(send=send).selection
    consent.settle_untracked(selection, consent.Answers(host), bool(send))
    return {os.path.relpath(path) for path in selection.files}


def test_a_call_from_python_never_runs_here_in_place_of_there():
    with pytest.raises(UserError, match="--run_on=desktop"):
        devices.connect(DeviceSettings(run_on="desktop"))


def test_only_code_tracked_files_and_named_files_are_sent(project):
    write("config.yaml")
    track_all()
    write("lib/new.py", "diary.txt", "named.txt", "images/a.png", "more/a.csv", "more/b.txt")
    always = {"train.py", "config.yaml", "lib/new.py"}
    assert sent() == always
    assert sent("named.txt", "--in", "images") == always | {"named.txt", "images/a.png"}
    assert sent(send=["**/*.csv", "images/"]) == always | {"more/a.csv", "images/a.png"}
    with pytest.raises(UserError, match=r"--send=typo.csv matches no file"):
        sent(send=["typo.csv"])


def test_with_no_terminal_the_printed_flags_send_the_rest(project):
    rest = {"my notes [1].txt", "data/a/b.csv", "data/c.csv", *(f"{i}.png" for i in range(9))}
    write(*rest)
    with pytest.raises(UserError, match="no terminal") as error:
        settled()
    lines = [line for line in str(error.value).splitlines() if line.startswith("  --send=")]
    patterns = [shlex.split(line)[0].removeprefix("--send=") for line in lines]
    assert patterns == ["*.png", "data/", "my notes [1].txt"]
    assert settled(send=patterns) == {"train.py", *rest}
    assert settled(send=[""]) == {"train.py"}


def test_the_rest_is_asked_about_once_for_each_host(project, monkeypatch):
    write("data/a.csv", "diary.txt")
    typed = ["c", "y", "n"]
    monkeypatch.setattr(consent, "has_terminal", lambda: True)
    monkeypatch.setattr(sys.stdin, "readline", lambda: typed.pop(0), raising=False)
    assert settled() == {"train.py", "data/a.csv"}
    write("data/b.csv", "data/.env")
    assert settled() == {"train.py", "data/a.csv", "data/b.csv"}
    typed.append("\n")
    assert settled("another") == {"train.py"} and not typed


SECRET_NAMES = [
    ".env", ".env.local", ".env_prod", "prod.env", "id_ed25519", "a.pem", "kaggle.json", ".netrc",
    "secrets.yaml", "api_key.txt", "openai_key.txt", "OpenAIKey.txt", "passwords.csv",
    "passwords_2024_old.csv", "kubeconfig", "hf_token", "client_secret_1.json",
    "credentials.json.bak", ".git-credentials", "me_accessKeys.csv", "secrets.py", "token.json",
    ".aws/config", "secrets/db.json",
]  # fmt: skip
ORDINARY_NAMES = [
    ".env.example", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "tokens.txt", "id_to_token.json", "keys.py", "token.py", "environment.yml",
    "secret_garden.txt", "model.keras", "password_reset_faq.csv", "answer_key.txt",
    "keywords.txt", "monkey.txt", "key.png",
]  # fmt: skip


def test_secret_names_are_held_back_even_if_tracked_or_named(project):
    write(*SECRET_NAMES, *ORDINARY_NAMES)
    track_all()
    for options in ({}, {"send": ["*", ".*", "."]}):
        assert sent(*SECRET_NAMES, **options) == {"train.py", *ORDINARY_NAMES}
    assert sent(send=SECRET_NAMES) == {"train.py", *ORDINARY_NAMES, *SECRET_NAMES}


SECRET_CONTENTS = {
    "deploy": PRIVATE_KEY,
    "photo.jpg": PRIVATE_KEY,
    "windows.txt": PRIVATE_KEY.encode("utf-16"),
    "binary.dat": bytes.fromhex("308204a40201000282010100"),
    "long.md": "text\n" * 20_000 + f"sk-proj-{RANDOM}",
    "client.py": f'client = OpenAI(api_key="{RANDOM}")',
    "hub.py": f'login("hf_{RANDOM}")',
    "environ.py": f'os.environ["WANDB_API_KEY"] = "{RANDOM.lower()}"',
    "db.py": f"DB_{PASSWORD.upper()} = 'swordfish'",
    "url.py": 'connect("postgresql://me' + ':swordfish@db/rows")',
    "cell.ipynb": json.dumps({"source": [f'token = "{RANDOM}"']}),
    "setup.sh": f"export AWS_SECRET_ACCESS_KEY={RANDOM}\n",
    "db.yaml": f"user: me\r\n{PASSWORD}: swordfish\r\n",
    "db.json": json.dumps({"user": "me", f"db{PASSWORD.title()}": "swordfish"}),
    "logins": f"machine db login me {PASSWORD} swordfish\n",
    "cluster": "users:\n- user:\n    client-key" + "-data: LS0tLS1CRUdJTg==",
    "export.csv": f"name,url,username,{PASSWORD}\nbank,bank.example,me,swordfish",
}
ORDINARY_CONTENTS = {
    "vocab.json": json.dumps({PASSWORD: 10234, "secret": 5, "key": 7, "token": 12345}, indent=1),
    "tokenizer_config.json": json.dumps({"eos_token": "<|im_end|>", "unk_token": "UNKNOWN"}),
    "faq.csv": f"question,answer\nHow do I reset my {PASSWORD}?,{PASSWORD}: click Reset.",
    "chat.yml": f"- - I forgot my {PASSWORD}\n  - New {PASSWORD}: choose a long one\n",
    "chat.jsonl": json.dumps({"messages": [{"tool": {PASSWORD: "abc123"}}]}),
    "strength.csv": f"{PASSWORD},strength\nabc123,0",
    "chamber_of_secrets.txt": "A risk-averse-and-very-long-winded-2nd-task-list. " * 999,
    "peptides.txt": "AKIA" + "LMNPQRSTVWYACDEF\n",
    "client.py": f'key = os.environ["API_KEY"]\nlogin({PASSWORD}={PASSWORD}, api_key="YOUR_KEY")',
    "layers.py": 'key = "layer_1_kernel_weights"\nbypass_word = "none"',
    "board.py": "# TensorBoard is at http://localhost:6006\n",
    "run.sh": f"{PASSWORD}=$1\n",
}


@pytest.mark.parametrize("name", SECRET_CONTENTS)
def test_a_secret_is_found_by_its_content(project, name):
    write(f"folder/{name}", text=SECRET_CONTENTS[name])
    assert sent("--data=folder") == {"train.py"}
    assert sent(send=[f"folder/{name}"]) == {"train.py", f"folder/{name}"}


@pytest.mark.parametrize("name", ORDINARY_CONTENTS)
def test_ordinary_data_and_code_are_not_taken_for_secrets(project, name):
    write(name, text=ORDINARY_CONTENTS[name])
    assert name in sent(f"--data={name}")


def test_none_of_our_own_code_or_sample_data_is_taken_for_a_secret():
    paths = [
        path
        for folder in (ROOT / "common", ROOT / "recipes", SAMPLES)
        for path in folder.rglob("*")
    ]
    assert not [
        path for path in paths if path.suffix != ".pyc" and sensitive.looks_secret(str(path))
    ]


def test_a_flag_can_say_that_its_file_is_a_secret(project):
    write("db.txt", "images/a.png")
    track_all()
    words = [f"--database_credentials={project}/db.txt", "--key=images"]
    assert sent(*words) == {"train.py", "images/a.png"} and plan(*words).words == words
    assert plan(*words, send=["db.txt"]).words[0] == f"--database_credentials=/M{project}/db.txt"


def test_a_job_does_not_start_without_its_script_or_its_data(project):
    write("passwords.csv")
    write("keyed.py", text=SECRET_CONTENTS["client.py"])
    with pytest.raises(UserError, match=r"--send=passwords.csv"):
        plan("--data=passwords.csv")
    with pytest.raises(UserError, match=r"--send=keyed.py"):
        plan(script="keyed.py")


def test_the_project_library_brings_its_own_data_without_git(project):
    write("../library/common/data/chats.tsv")
    assert sent() == {"train.py", "../library/common/data/chats.tsv"}


def test_the_project_library_follows_the_same_rules(project):
    write("../library/common/__init__.pyi", "../library/recipes/notes.txt")
    write("../library/recipes/mine.py", text=SECRET_CONTENTS["client.py"])
    assert settled() == {"train.py", "../library/common/__init__.pyi"}
    assert plan().python_path == [f"/M{project.parent}/library"]


@pytest.mark.parametrize("repository", [None, ".", "..", "ignoring all"])
def test_what_git_ignores_stays_unless_a_flag_names_it(project, repository):
    if repository:
        git("init", repository.replace("ignoring all", ".."))
    if repository == "ignoring all":
        write("../.gitignore", text="*")
    write(".gitignore", text="a*.py\n!ask.py\n/data/\n")
    write("a.py", "ask.py", "sub/ab.py", "sub/data/c.py", "data/d", "data/.env", "e/pyvenv.cfg")
    write("inner/.gitignore", text="own")
    write("inner/own", "inner/f.py")
    git("init", "inner")
    always = {"train.py", ".gitignore", "ask.py", "sub/data/c.py", "inner/.gitignore", "inner/f.py"}
    assert settled() == sent("--out=.") == always
    assert sent("--images", "data", "a*.py") == always | {"data/d", "a.py"}


def test_a_link_out_of_the_project_is_followed_only_if_it_is_named(project):
    write("../big/set.txt", "../big/code.py", "../diary.txt", "../.ssh/config", "lib/a.py", ".env")
    links = {"data": "../big", "up": "..", "out.py": "../big/code.py", "lib/loop": ".."}
    links |= {"same.py": "lib/a.py", "env.py": ".env", "hosts": "../.ssh/config", "broken": "no"}
    for name, target in {**links, "../big/diary.txt": "../diary.txt"}.items():
        os.symlink(target, name)
    os.mkfifo("pipe")
    track_all()
    always, selection = {"train.py", "lib/a.py"}, plan().selection
    assert sent() == always and sent("hosts", "*/set.txt", send=["*"]) == {*always, "same.py"}
    selection.keep_inner_links()
    assert selection.links == {f"{project}/same.py": "lib/a.py", f"{project}/lib/loop": ".."}
    named = always | {"data/set.txt", "data/code.py"}
    assert sent("--data=data") == sent(send=["data"]) == sent("--in=data/*") == named


def test_only_paths_are_moved_into_the_mirror(project):
    up = project.parent
    write("../set/a.enc", "../set/a.dec", "../set/b.enc", "../one.csv")
    texts = ["/", "..", "/dev/null", "/usr/bin/env", f"--prompt={up}/one.csv", "/no/such", "a=b"]
    texts += [f"--data={up}/theirs", "what?", "*", "x" * 5000]
    result = plan(*texts, there=[f"{up}/theirs"])
    assert result.words == texts and sent(*texts) == {"train.py"}

    paths = [f"--data={up}/set/a.enc", f"{up}/one.csv", f"out={up}/new/deep/", f"--log={up}"]
    result = plan(*paths)
    assert result.words == [path.replace(str(up), f"/M{up}") for path in paths]
    assert sent(*paths) == {"train.py", "../set/a.enc", "../set/a.dec", "../one.csv"}
    assert f"{up}/new/deep" in result.roots


def test_a_script_outside_the_working_folder_brings_its_modules(project):
    write("../tools/run.py", "../tools/util.py", "../helper.py", "../unrelated.py")
    write("../loose.py", text="import helper")
    assert sent(script="../tools/run.py") == {"train.py", "../tools/run.py", "../tools/util.py"}
    assert sent(script="../loose.py") == {"train.py", "../loose.py", "../helper.py"}


def test_the_environment_has_the_versions_here_of_what_the_script_imports(project, monkeypatch):
    monkeypatch.setattr(packages, "SOURCE", ROOT)
    write("train.py", text="import os, keras\nfrom lib import io\nfrom common import devices")
    write("lib/io.py", text="def f():\n  import sklearn.metrics, only_there\nfrom . import more")
    write("lib/more.py", text="import pytest")
    write("requirements.txt", text="Only_There>=2  # why\n-e .\nnumpy==1.0\n")
    wanted = packages.requirements(plan().modules)
    versions = {"tensorflow": "tensorflow", "numpy": "numpy", "pytest": "pytest"}
    versions["lazy-loader"] = "lazy_loader"
    for package, module in versions.items():
        assert wanted[package] == f"{package}=={sys.modules[module].__version__}"
    assert wanted["only-there"] == "Only_There>=2"
    assert "scikit-learn" in wanted and not {"lib", "os", "ruff", "tf-recipes"} & wanted.keys()


def test_only_a_recipe_gets_the_packages_of_the_recipes(project, monkeypatch):
    monkeypatch.setattr(packages, "SOURCE", ROOT)
    write("train.py", text="import keras\nfrom common import devices")
    assert packages.requirements(plan().modules).keys() == set(packages.CORE.values())
    write("train.py", text="import keras\nkeras.callbacks.TensorBoard('logs')")
    assert packages.requirements(plan().modules).keys() == {*packages.CORE.values(), "tensorboard"}
    write("train.py", text="from common import Recipe")
    assert {"pyarrow", "tokenizers"} < packages.requirements(plan().modules).keys()


def test_a_script_that_asks_for_keras_2_gets_tf_keras(project, monkeypatch):
    assert "tf-keras" not in packages.requirements(plan().modules)
    write("old.py", text='import os\nos.environ["TF_USE_LEGACY_KERAS"] = "1"')
    assert "tf-keras" in packages.requirements(plan(script="old.py").modules)
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert {"tf-keras", "jax"} <= packages.requirements(plan().modules).keys()


def test_tf_version_gives_the_environment_of_the_estimator():
    wanted = packages.requirements({"pytest"}, tf_version="2.15")
    assert wanted["tensorflow"].startswith("tensorflow==2.15.")
    assert wanted["numpy"].startswith("numpy==1.") and wanted["pytest"] == "pytest"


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
    (tmp_path / "pip").mkdir()
    (tmp_path / "pip/pip").symlink_to(pytest.importorskip("pip").__path__[0])

    def prepare(**wanted):
        python = environment.prepare(tmp_path, wanted)
        subprocess.run([python, "-c", f"import {', '.join(wanted)}"], check=True)
        return capfd.readouterr().err

    assert "Building" in prepare(alpha="alpha==1")
    assert prepare(alpha="alpha==1") == ""
    said = prepare(alpha="alpha==1", beta="beta==2")
    assert "Adding beta" in said and "Trying again" in said and "Building" not in said
    with pytest.raises(SystemExit, match=r"(?s)pip could not.*--remote_python"):
        prepare(gamma="gamma")
