import sys
import types

import pytest

from tests.backends.ascend import stand_in_torch_npu

IMPORTERS = ("afdserve.backends.npu.hccl", "afdserve.experts.npu")


@pytest.fixture
def install_stand_in(monkeypatch):
    """`install_stand_in(MODULES)` makes a stand-in importable until the test ends."""

    def install(modules):
        made = {}
        for name, members in modules.items():
            parts = name.split(".")
            for package in (".".join(parts[: count + 1]) for count in range(len(parts))):
                if package not in made:
                    made[package] = types.ModuleType(package)
                    monkeypatch.setitem(sys.modules, package, made[package])
            vars(made[name]).update(members)

    yield install
    for name in IMPORTERS:
        sys.modules.pop(name, None)


@pytest.fixture
def torch_npu_stand_in(install_stand_in):
    install_stand_in(stand_in_torch_npu.MODULES)
