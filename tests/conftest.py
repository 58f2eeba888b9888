import contextlib
import os
import subprocess
from importlib.metadata import version

import pytest
from hypothesis import settings

from afdserve.backends.devices import START_METHOD
from afdserve.vllm_plugin.compat import TESTED_VERSIONS
from tests.warm.client import WarmingPopen, shared_folder
from tests.worker_ports import keep_to_own_ports

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.pop("AFD_TOKEN", None)
# Neither idle threads that spin nor builds of GPU kernels on import may take the tests' cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


OLDER_VLLM = version("vllm").startswith(TESTED_VERSIONS[0])
# vllm-ascend exists only for that one.
collect_ignore = [] if OLDER_VLLM else ["backends/ascend/test_plugin_on_stand_in.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--warm",
        action="store_true",
        help="fork the CPU servers of slow tests and of the gate from a warm process too",
    )


def pytest_configure(config):
    keep_to_own_ports()
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(shared_folder())
    config.addinivalue_line("markers", f"older_vllm(reason): needs vLLM {TESTED_VERSIONS[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook and not a fixture, so that it covers fixtures of every scope."""
    cold = ["cold", "gpu"] if item.config.getoption("--warm") else ["cold", "gpu", "e2e", "slow"]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(START_METHOD, raising=False)  # vLLM sets it in tests that build a config.
        if not any(map(item.get_closest_marker, cold)):
            patch.setattr(subprocess, "Popen", WarmingPopen)
        return (yield)


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("older_vllm")) and not OLDER_VLLM:
        pytest.skip(f"needs vLLM {TESTED_VERSIONS[0]}: {marker.args[0]}")


def pytest_collection_modifyitems(config, items):
    """Tests marked `gpu` or `slow` run only when `-m` asks for them."""
    unasked = [name for name in ("gpu", "slow") if name not in config.getoption("-m")]
    dropped = [item for item in items if any(map(item.get_closest_marker, unasked))]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(name)` is the folder of that architecture's mini checkpoint."""
    from tests.e2e.checkpoints import make_checkpoint

    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name, **options):
        path = root / "-".join([name, *options])
        return path if path.exists() else make_checkpoint(name, path, **options)

    return folder
