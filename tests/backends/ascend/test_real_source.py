"""Checks each torch_npu and vllm-ascend name and signature that we use against their source.

AFD_ASCEND_SOURCE is a folder in which both wheels are unpacked. Nothing in it is imported.
"""

import ast
import functools
import os
import re
from pathlib import Path

import pytest
import torch

import afdserve
from afdserve.vllm_plugin.choices.ascend import UNSUPPORTED_SETTINGS

pytestmark = pytest.mark.slow

OURS = Path(afdserve.__file__).parent
HCCL, SEAM = "backends/npu/hccl.py", "vllm_plugin/devices/npu.py"
PACKAGES = ("torch_npu", "vllm_ascend")
MOE = "vllm_ascend.ops.fused_moe.fused_moe"
WORKER, RUNNER = "vllm_ascend.worker.worker", "vllm_ascend.worker.model_runner_v1"


def real(path):
    folder = os.environ.get("AFD_ASCEND_SOURCE")
    if not folder:
        pytest.skip("AFD_ASCEND_SOURCE is not set; docs/ascend.md says how to fill that folder")
    return Path(folder, path)


@functools.cache
def parse(path):
    return ast.parse(path.read_text())


def module(name):
    path = real(name.replace(".", "/"))
    return parse(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def definitions(tree):
    return {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}


def find(tree, *names):
    return functools.reduce(lambda scope, name: definitions(scope)[name], names, tree)


def calls(tree, ending):
    found = [call for call in nodes(tree, ast.Call) if ast.unparse(call.func).endswith(ending)]
    assert found, f"nothing calls {ending}"
    return found


def constant(path, name):
    (value,) = [
        node.value for node in nodes(parse(OURS / path), ast.Assign)
        if ast.unparse(node.targets[0]) == name
    ]  # fmt: skip
    return ast.literal_eval(value)


def assert_binds(call, definition, *, method=False):
    """Makes a function with the definition's parameters, and calls it as `call` does."""
    if isinstance(definition, ast.ClassDef):  # A dataclass.
        fields = nodes(definition, ast.AnnAssign)
        parameters = ", ".join(f.target.id + ("=0" if f.value else "") for f in fields)
    else:
        arguments = ast.parse(ast.unparse(definition)).body[0].args
        for argument in nodes(arguments, ast.arg):
            argument.annotation = None
        zero = ast.Constant(0)
        arguments.defaults = [zero for _ in arguments.defaults]
        arguments.kw_defaults = [default and zero for default in arguments.kw_defaults]
        parameters = ast.unparse(arguments)
    function = eval(f"lambda {parameters}: True")
    assert function(*[0] * (method + len(call.args)), **{k.arg: 0 for k in call.keywords})


def our_uses():
    """Our imports from the two packages, and our calls that begin with `torch_npu.`."""
    imports, direct = [], []
    for path in sorted(OURS.rglob("*.py")):
        tree = parse(path)
        for node in nodes(tree, ast.ImportFrom):
            if node.module.startswith(PACKAGES):
                imports += [pytest.param(tree, node.module, x.name, id=x.name) for x in node.names]
        for call in nodes(tree, ast.Call):
            if (name := ast.unparse(call.func)).startswith("torch_npu."):
                direct.append(pytest.param(call, name, id=name))
    return imports, direct


IMPORTS, DIRECT_CALLS = our_uses()


@functools.cache
def library():
    return real("torch_npu/lib/libtorch_npu.so").read_bytes()


def in_library(name):
    """The linker may store a string as the end of a longer one."""
    return name.encode() + b"\0" in library()


def test_the_sources_are_the_versions_that_we_name():
    wanted = constant(SEAM, "CHECKED_VERSION")
    metadata = real(f"vllm_ascend-{wanted}.dist-info/METADATA").read_text()
    required = re.search(r"torch-npu==(\S+)", metadata)[1]
    assert real(f"torch_npu-{required}.dist-info").is_dir()


@pytest.mark.parametrize(("tree", "source", "name"), IMPORTS)
def test_an_imported_name_exists_and_takes_our_arguments(tree, source, name):
    if source.startswith("torch_npu._C"):
        assert in_library(name)
        theirs = nodes(module("torch_npu.distributed.distributed_c10d"), ast.ImportFrom)
        assert any(n.module == source and name in [x.name for x in n.names] for n in theirs)
    elif not real(f"{source}.{name}".replace(".", "/") + ".py").exists():
        definition = find(module(source), name)
        for call in nodes(tree, ast.Call):
            if ast.unparse(call.func) == name:
                assert_binds(call, definition)


@pytest.mark.parametrize(("call", "name"), DIRECT_CALLS)
def test_a_torch_npu_call_fits_its_schema(call, name):
    name = name.removeprefix("torch_npu.")
    if name.startswith("npu."):
        name = name.removeprefix("npu.")
        assert f'"{name}"' in real("torch_npu/npu/__init__.py").read_text()
        parts = [definitions(module(f"torch_npu.npu.{part}")) for part in ("utils", "memory")]
        assert_binds(call, (parts[0] | parts[1])[name])
        return
    table = real("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    schema = torch._C.parse_schema(re.search(rf"func: ({name}\(.*)", table)[1])
    parameters = [x.name + "=0" * x.has_default_value() for x in schema.arguments]
    if any(x.kwarg_only for x in schema.arguments):
        parameters.insert(sum(not x.kwarg_only for x in schema.arguments), "*")
    assert_binds(call, ast.parse(f"def f({', '.join(parameters)}): ...").body[0])
    assert len(schema.returns) == (4 if name == "npu_moe_init_routing_v2" else 1)


def test_the_hccl_group_is_made_as_torch_npu_makes_it():
    ours = parse(OURS / HCCL)
    theirs = find(module("torch_npu._init.registry.distributed"), "_new_process_group_hccl_helper")

    def options(tree):
        return {n.attr for n in nodes(tree, ast.Attribute) if isinstance(n.ctx, ast.Store)}

    assert options(find(ours, "hccl_group")) <= options(theirs)
    for name in ("ProcessGroupHCCL", "ProcessGroupHCCL.Options"):
        assert len(calls(ours, name)[0].args) == len(calls(theirs, name)[0].args)
    assert in_library("RANK_TABLE_FILE")


def test_the_hccl_methods_are_declared_and_bound():
    header = real("torch_npu/include/torch_npu/csrc/distributed/ProcessGroupHCCL.hpp").read_text()
    declared = {
        "send": "send", "recv": "recv", "clear_workmeta_list": "clearWorkMetaList",
        "abort_hccl_comm": "abortAndClearHcclComm",
    }  # fmt: skip
    for call in nodes(parse(OURS / HCCL), ast.Call):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        if owner == "self._backend":
            parameters = re.search(rf" {declared.pop(name)}\(([^)]*)\)", header)[1]
            assert len(call.args) == len([x for x in parameters.split(",") if x])
            assert in_library(name)
    assert not declared
    assert "bool isCompleted() override;" in header


def test_the_moe_runner_calls_our_method_as_it_is_written():
    runner = find(module(MOE), "AscendMoERunner")
    (call,) = calls(runner, "_quant_method.apply")
    assert_binds(call, find(parse(OURS / SEAM), "AscendRemoteMethod", "apply"), method=True)
    assigned = {ast.unparse(n.targets[0]) for n in nodes(find(runner, "__init__"), ast.Assign)}
    assert {"self.tid2eid", "routed_experts.quant_method"} <= assigned
    (call,) = calls(parse(OURS / "vllm_plugin/compat/opaque_moe.py"), "._forward_impl")
    assert_binds(call, find(runner, "_forward_impl"), method=True)


def test_we_route_with_every_setting_that_its_own_method_does():
    def given(tree):
        (call,) = calls(tree, "select_experts")
        selector = find(module("vllm_ascend.ops.fused_moe.experts_selector"), "select_experts")
        positional = [argument.arg for argument in selector.args.args[: len(call.args)]]
        return {*positional, *(keyword.arg for keyword in call.keywords)}

    # Where routing needs the input ids, it takes them from the forward context.
    assert given(module(MOE)) - given(parse(OURS / SEAM)) == {"input_ids"}


def test_the_default_runner_is_looked_up_for_each_layer():
    factory = find(module("vllm_ascend.patch.platform.patch_fused_moe"), "_ascend_FusedMoE")
    assert "runner_cls = _DefaultAscendMoERunner" in ast.unparse(factory)
    extras = set(re.findall(r"runner_args\['(\w+)'\] =", ast.unparse(factory)))
    ours = find(parse(OURS / "vllm_plugin/compat/ascend_runner.py"), "_runner")
    assert extras == {argument.arg for argument in ours.args.kwonlyargs}


def test_the_settings_and_layers_that_we_name_exist():
    def strings(name):
        return {node.value for node in nodes(module(name), ast.Constant)}

    keys = {key for path in UNSUPPORTED_SETTINGS for key in path.split(".")}
    assert keys <= strings("vllm_ascend.ascend_config")
    assert "VLLM_ASCEND_ENABLE_FLASHCOMM1" in strings("vllm_ascend.envs")
    assert constant(SEAM, "META_UNSAFE_OP") in strings("vllm_ascend.utils")
    assert f"{WORKER}.{constant(SEAM, 'WORKER')}" in strings("vllm_ascend.platform")


def test_the_worker_has_every_method_that_we_extend():
    ours = find(parse(OURS / "vllm_plugin/attention/worker.py"), "AttentionWorker")
    theirs = find(module(WORKER), "NPUWorker")
    extended = {name for name in definitions(ours) if not name.startswith("_afd")}
    assert extended <= set(definitions(theirs))
    assert find(theirs, "__init__").args.args[1].arg == "vllm_config"
    for name in ("init_device", "determine_available_memory", "compile_or_warm_up_model"):
        assert_binds(calls(ours, f"super().{name}")[0], find(theirs, name), method=True)


def test_the_model_runner_calls_what_we_extend_as_we_expect():
    theirs = find(module(RUNNER), "NPUModelRunner")
    assert [ast.unparse(base) for base in theirs.bases] == ["GPUModelRunner"]
    # It only inherits this one and never calls it.
    inherited = {"initialize_metadata_builders"}
    overridden = constant("vllm_plugin/compat/runner_v1.py", "OVERRIDDEN")
    assert set(overridden) - set(definitions(theirs)) == inherited
    for step in (find(theirs, "execute_model"), find(theirs, "_dummy_run")):
        (decision,) = calls(step, "self._determine_batch_execution_and_padding")
        assert "num_scheduled_tokens_np" in [keyword.arg for keyword in decision.keywords]
        for later in ("self._build_attention_metadata", "self._model_forward"):
            assert all(call.lineno > decision.lineno for call in calls(step, later))
    returned = find(theirs, "_determine_batch_execution_and_padding").returns
    assert ast.unparse(returned).startswith("tuple[CUDAGraphMode, BatchDescriptor,")
