"""Every command and snippet of the READMEs, and every Python snippet of the manual, is run here."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import paddle_memsafe
from paddle_memsafe.settings import Settings
from paddle_memsafe.terms import Code
from tests.support.det_project import TOOL, write_config
from tests.support.logs import BY_CAUSE
from tests.support.process import ENVIRONMENT, ROOT, python

DOCUMENTS = [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/*.md"))]


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.S)


def commands(path=ROOT / "README.md"):
    return [line.partition("#")[0].strip() for block in blocks(path, "bash") for line in block.splitlines()]


@pytest.fixture
def checkout(project, tmp_path):
    """A folder laid out as the README expects."""
    write_config(project, tmp_path, TrainDataset={"sample_num": 4}, epoch=1, save_dir="output")
    (tmp_path / "job.yml").rename(tmp_path / "model.yml")
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/train.py").write_text(
        f"import sys, {TOOL.stem}\nsys.argv.insert(1, 'train')\n{TOOL.stem}.main()"
    )
    (tmp_path / "train.log").write_text(BY_CAUSE["mask-paste"], encoding="utf-8")
    return tmp_path


def shell(command, cwd, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, **ENVIRONMENT, "PATH": path, **env}
    return subprocess.run(command, shell=True, cwd=cwd, env=environment, capture_output=True, text=True)


def test_no_command_is_left_out():
    assert commands(ROOT / "README.zh.md") == commands()
    others = [command for command in commands() if not command.startswith("paddle-memsafe")]
    # The last of these is what runs this test.
    assert others == ["pip install .", "python scripts/bootstrap.py demo", "python scripts/bootstrap.py test"]


@pytest.mark.slow
def test_the_commands(checkout):
    runs = [shell(command, checkout) for command in commands() if command.startswith("paddle-memsafe")]
    assert [run.returncode for run in runs] == [0, 0, 0, 0, 1]
    for run, text in zip(runs, ["No problem found", "It fits", "mask_ap", "The run finished", "Cause: mask-paste"]):
        assert text in run.stdout
    assert (checkout / "report.html").exists()


@pytest.mark.parametrize("path", [path for path in DOCUMENTS if blocks(path, "python")], ids=lambda path: path.name)
def test_the_snippets(checkout, path):
    for snippet in blocks(path, "python"):
        run = python("-c", snippet, cwd=checkout)
        assert run.status == 0, run.err


def test_the_install_command_gives_a_whole_package(checkout, tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT, source, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": str(target)}
    run = shell("pip install .", source, **offline)
    assert run.returncode == 0, run.stderr
    script = target / "bin/paddle-memsafe"
    for words in (["configs", "examples"], ["scan", "-c", "model.yml", "--html", "scan.html"]):
        assert python(script, *words, cwd=checkout, env={"PYTHONPATH": str(target)}).status == 0
    assert (checkout / "examples/memsafe.yml").read_text() == (ROOT / "configs/memsafe.yml").read_text()
    assert (target / "paddle_memsafe/cli/boot/sitecustomize.py").exists()


@pytest.mark.demo
@pytest.mark.card
def test_the_demo():
    """Started as `bootstrap.py demo` starts it, in the environment that is already here."""
    run = python("-m", "scripts.demo", cwd=ROOT)
    assert run.status == 0, run.err
    assert (run.out.count("MemoryError"), run.out.count("│ finished")) == (3, 7)
    assert run.out.count("the same as stock's") == 2
    assert "It does not fit" in run.out


def test_links_lead_somewhere():
    for path in DOCUMENTS:
        for target, anchor in re.findall(r"\]\((?!https://)([^)#]+)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text(encoding="utf-8"), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_setting_and_code_is_documented():
    assert all(f"| `{field.name}` |" in (ROOT / "docs/settings.md").read_text() for field in fields(Settings))
    assert set(Code) == set(re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/findings.md").read_text(), re.M))


def test_every_public_name_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in paddle_memsafe.__all__ if f"`{name}" not in page] == []


@pytest.mark.demo
@pytest.mark.card
def test_the_gpu_check_in_rehearsal():
    run = python("-m", "scripts.gpu_check", "--simulated", cwd=ROOT)
    assert (run.status, run.out.count("| ok |")) == (0, 8), run.out + run.err
