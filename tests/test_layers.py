"""The shape of the source tree: what may import what, and where each decision is made."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import afdserve

ROOT = Path(afdserve.__file__).parent
ORDER = [
    {"", "_moved", "config", "errors", "logs", "ports"},
    {"placement"},
    {"backends"},
    {"experts"},
    {"exchange"},
    {"attention"},
    {"ffn"},
    {"monitor"},
    {"vllm_plugin"},
    {"launch", "doctor", "plan", "bench"},
    {"cli"},
    {"__main__"},
]
FILES = {
    ".".join(("afdserve", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}
DEVICE_TYPES = {"cpu", "cuda", "gpu", "npu", "CPU"}
DEVICE_FLAGS = {"is_cpu", "is_cuda", "is_npu", "is_cuda_alike"}
TRANSPORTS = {"local", "network", "collective", "LOCAL", "NETWORK", "COLLECTIVE"}


def imported(module):
    """Every module that it names in an import, even inside a function or only for types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in FILES else node.module


IMPORTS = {m: {x for x in imported(m) if x.split(".")[0] == "afdserve"} for m in FILES}


def part(module):
    return [*module.split("."), ""][1]


def height(module):
    return next(at for at, parts in enumerate(ORDER) if part(module) in parts)


def test_each_part_imports_only_those_above_it_and_by_todays_names():
    assert not {x for imports in IMPORTS.values() for x in imports} - set(FILES)
    assert not [(m, x) for m, imports in IMPORTS.items() for x in imports if height(x) > height(m)]


def test_neither_modules_nor_parts_import_in_a_cycle():
    parts = {name: set() for names in ORDER for name in names}
    for module, imports in IMPORTS.items():
        parts[part(module)] |= {part(x) for x in imports} - {part(module)}
    for graph in (IMPORTS, parts):
        assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_plugin_imports_vllm():
    users = {part(m) for m in FILES if any(re.match(r"vllm(_ascend)?\b", x) for x in imported(m))}
    assert users == {"vllm_plugin"}


def lines_that_test(tree, names, flags=()):
    """Lines that compare with one of `names`, as a string or a constant, or read one of `flags`."""
    lines = {x.lineno for x in ast.walk(tree) if isinstance(x, ast.Attribute) and x.attr in flags}
    for test in ast.walk(tree):
        if isinstance(test, ast.Compare | ast.MatchValue):
            for node in ast.walk(test):
                word = getattr(node, "id", None) or getattr(node, "value", None)
                if isinstance(word, str) and word in names:
                    lines.add(node.lineno)
    return lines


def found_outside(homes, *words):
    others = [module for module in FILES if not module.startswith(homes)]
    return [f"{m}:{line}" for m in others for line in lines_that_test(TREES[m], *words)]


@pytest.mark.parametrize(
    "line", ['x.type == "cuda"', "CPU in x", 'x not in ("npu", y)', "x.is_cuda", "p.is_cpu()"]
)
def test_a_test_of_a_devices_type_is_recognised(line):
    assert lines_that_test(ast.parse(line), DEVICE_TYPES, DEVICE_FLAGS) == {1}


def test_few_lines_outside_the_back_ends_test_a_devices_type():
    found = found_outside(("afdserve.backends",), DEVICE_TYPES, DEVICE_FLAGS)
    assert len(found) <= 15, found


def test_only_transports_and_settings_test_a_transports_name():
    assert found_outside(("afdserve.exchange.transports", "afdserve.config"), TRANSPORTS) == []


def test_only_an_ffn_ranks_loading_works_out_a_shards_experts():
    users = {m for m in FILES if "shard_experts(" in FILES[m].read_text()} - {"afdserve.placement"}
    assert users == {"afdserve.vllm_plugin.ffn.shard", "afdserve.vllm_plugin.configure"}


def test_the_root_has_at_most_ten_files():
    assert len([path for path in ROOT.iterdir() if path.is_file()]) <= 10
