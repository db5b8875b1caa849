import subprocess
import sys
import textwrap

import pytest

import kernelyard as ky


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keeps the default profile, and Ray's files, out of the user's folders."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def rt(request):
    with ky.Runtime(devices=[request.param], profile=None) as runtime:
        yield runtime


@pytest.fixture
def cpu():
    with ky.Runtime(devices=["cpu"], profile=None) as runtime:
        yield runtime


@pytest.fixture
def python(tmp_path):
    """Runs pieces of code in an interpreter of their own. One that hangs fails its test."""

    def run(*pieces):
        code = "\n".join(map(textwrap.dedent, pieces))
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run
