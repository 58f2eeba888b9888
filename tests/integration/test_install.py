"""afdserve as a user installs it: outside the checkout, from what is committed."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from afdserve import __version__
from tests.integration.servers import SMALL, Servers
from tests.integration.test_serve import GRANITE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """uv builds the sdist, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", folder, clone)
    assert (folder / f"afdserve-{__version__}.tar.gz").exists()
    return folder / f"afdserve-{__version__}-py3-none-any.whl"


def test_the_wheel_holds_every_source_file_and_nothing_else(clone, wheel):
    sources = run("git", "-C", clone / "src", "ls-files").split()
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(sources)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.engine
def test_an_unpinned_install_serves(origin, clone, wheel, tmp_path, monkeypatch):
    model, venv = GRANITE, tmp_path / "venv"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(UV, "venv", "--quiet", "--python", sys.executable, venv)
    package = wheel if origin == "wheel" else f"git+{clone.as_uri()}"
    run(UV, "pip", "install", "--quiet", "--python", venv, package)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # The C kernel is built anew.
    afd = venv / "bin" / "afd"
    assert run(afd, "--version") == f"afdserve {__version__}\n"
    for flag in ("--help", "--version"):
        command = [venv / "bin" / "python", "-X", "importtime", afd, flag]
        imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        assert "afdserve.cli" in imports and not re.search(r"\| +(torch|vllm)\b", imports)
    with Servers() as servers:
        ports = ["--port", servers.port, "--afd-port", servers.afd_port]
        servers.start("afd serve", [afd, "serve", model, *ports, *SMALL])
        servers.wait(lambda: servers.logged("afd: serving"))
        servers.assert_matches_transformers(model, ["The capital of France is"], new_tokens=4)
        servers.assert_every_rank_worked(1, 1, "local")
    assert list(tmp_path.glob("cache/afdserve/*.so"))
    shutil.rmtree(venv)
