"""Modules of the Python API that have moved. Each old name imports the module itself."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "afdserve.bench.profile": "afdserve.plan.profile",
    "afdserve.exchange.client": "afdserve.attention.exchange",
    "afdserve.exchange.messages": "afdserve.exchange.control.messages",
    "afdserve.status": "afdserve.monitor.status",
}


class Forwarder:
    """A finder and loader for `sys.meta_path`, so that nothing is imported before it is wanted."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
