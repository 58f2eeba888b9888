"""What is refused, and that it is refused before any weight is read."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from afdserve.backends.devices import cpu_environment
from afdserve.backends.limits import host_memory_limit
from afdserve.exchange.control.messages import MAX_LAYERS
from afdserve.vllm_plugin.command_lines import plugin_environment
from tests.conftest import OLDER_VLLM
from tests.e2e.checkpoints import COMMON, SMALL
from tests.integration.servers import Servers

CONFIGURE = """
import json, sys
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from afdserve.errors import ConfigError

for name, arguments in json.loads(sys.argv[1]).items():
    if transfer := arguments.get("kv_transfer_config"):
        arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
    try:
        config = EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
        if name.endswith("on a GPU"):
            from afdserve.vllm_plugin import configure, devices

            configure._check_micro_batches(config, devices.support_for("cuda"))
        outcome = f"{config.parallel_config.worker_cls} {config.model_config.is_moe}"
    except ConfigError as error:
        outcome = str(error)
    print("outcome", json.dumps([name, outcome]))

import torch
from afdserve.vllm_plugin.compat.opaque_moe import make_opaque
from vllm.model_executor.models.transformers.moe import TransformersMoERunner

runner = object.__new__(TransformersMoERunner)
torch.nn.Module.__init__(runner)
try:
    make_opaque(runner, captured=True)
except ConfigError as error:
    print("outcome", json.dumps(["nested op", str(error)]))
"""
AFD = {"additional_config": {"afd": {}}}
NO_WINDOW = {"sliding_window": None}
BY_LAYER = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
CASES = {
    "plain": ({"data_parallel_size": 2}, "cpu.worker.PortableCpuWorker True"),
    "independent ranks": ({**AFD, "data_parallel_size": 2}, ":PortableCpuWorker False"),
    "unknown key": ({"additional_config": {"afd": {"prot": 1}}}, "Did you mean 'port'"),
    "dense": ({**AFD, "model": "dense"}, "is a dense model"),
    "eplb": ({**AFD, "enable_eplb": True}, "--enable-eplb cannot work with AFD"),
    "lora": ({**AFD, "enable_lora": True, "enable_dbo": True}, "does not work with --enable-lora"),
    "pipeline": ({**AFD, "pipeline_parallel_size": 2}, "--pipeline-parallel-size above 1"),
    "vllm's error": ({**AFD, "tensor_parallel_size": 3}, "must be divisible by tensor parallel"),
    "vllm's assertion": ({**AFD, "data_parallel_hybrid_lb": True}, "vLLM cannot set up"),
    "groups across hosts": (
        {**AFD, "data_parallel_size": 2, "tensor_parallel_size": 2, "nnodes": 4},
        "Start a server for each group",
    ),
    "shards": ({"additional_config": {"afd": {"num_ffn_ranks": 9}}}, "more than the model's 8"),
    "ranks": (
        {"additional_config": {"afd": {"num_attention_ranks": 1}}, "data_parallel_size": 2},
        "this server has 2",
    ),
    "device": ({"additional_config": {"afd": {"attention_devices": 99}}}, "99 does not exist"),
    "gpu flag": ({**AFD, "kv_offloading_size": 1}, "--kv-offloading-size needs a GPU"),
    "cpu lacks": ({"kv_cache_dtype": "fp8"}, "portable CPU platform has no fp8 KV cache"),
    "sequence parallelism": (
        {**AFD, "compilation_config": {"pass_config": {"enable_sp": True}}}
        if OLDER_VLLM
        else {**AFD, "enable_hc_sp": True},
        "sequence parallelism is not implemented",
    ),
    "routed experts, all layers with a window": (
        {**AFD, "enable_return_routed_experts": True},
        "needs a layer with full attention" if OLDER_VLLM else "does not yet support",
    ),
    "routed experts, the window disabled": (
        {**AFD, "enable_return_routed_experts": True, "disable_sliding_window": True},
        ":PortableCpuWorker True" if OLDER_VLLM else "does not yet support",
    ),
    "speculation": (
        {**AFD, "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        ":PortableCpuWorker True" if OLDER_VLLM else "no speculative decoding with this version",
    ),
    "micro-batches on a GPU": ({**AFD, "enable_dbo": True}, ":PortableCpuWorker True"),
    "micro-batches and a KV connector": (
        {**AFD, "enable_dbo": True, "kv_transfer_config": BY_LAYER, "hf_overrides": NO_WINDOW},
        "any KV connector but NixlConnector",
    ),
}


@pytest.fixture(scope="module")
def outcomes(checkpoint, tmp_path_factory):
    """Every case's outcome, from one process and folders that hold no weights."""
    root = tmp_path_factory.mktemp("configs")
    AutoConfig.from_pretrained(checkpoint("mixtral")).save_pretrained(root / "moe")
    dense = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **COMMON, **SMALL)
    dense.save_pretrained(root / "dense")
    arguments = {
        name: {**given, "model": str(root / given.get("model", "moe"))}
        for name, (given, _) in CASES.items()
    }
    result = subprocess.run(
        [sys.executable, "-c", CONFIGURE, json.dumps(arguments)],
        env={**plugin_environment(), **cpu_environment(beside_accelerators=False)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stdout.splitlines() if line.startswith("outcome ")]
    return dict(json.loads(line.removeprefix("outcome ")) for line in lines)


@pytest.mark.parametrize("name", CASES)
def test_configuration(outcomes, name):
    assert CASES[name][1] in outcomes[name]


def test_graphs_that_cannot_be_split_at_the_experts(outcomes):
    assert "Add --enforce-eager" in outcomes["nested op"]


def refusal(model, *flags):
    """The error with which `afd serve` ends when its FFN rank cannot start."""
    with Servers() as servers:
        command = [sys.executable, "-m", "afdserve", "serve", model, "--attention", 0, *flags]
        child = servers.start("afd serve", [*command, "--afd-port", servers.afd_port])
        assert child.process.wait(400) in (1, 2)
        return child.describe_exit(), servers.logged("Loading safetensors")


@pytest.mark.engine
def test_a_model_whose_experts_escape_the_seam(tmp_path):
    if OLDER_VLLM:
        flags, how = [], "its own DbrxExperts"
        config = AutoConfig.for_model(
            "dbrx", architectures=["DbrxForCausalLM"], d_model=128, n_heads=4, n_layers=1,
            max_seq_len=128, vocab_size=64, num_local_experts=4,
            attn_config={"kv_n_heads": 2, "rope_theta": 10000, "clip_qkv": 8},
            ffn_config={"moe_num_experts": 4, "moe_top_k": 2, "ffn_hidden_size": 32},
        )  # fmt: skip
    else:  # It has no DBRX. Its Transformers back end leaves gpt-oss's experts as they are.
        flags, how = ["--model-impl", "transformers"], "code of its own"
        config = AutoConfig.for_model(
            "gpt_oss", architectures=["GptOssForCausalLM"], num_local_experts=4, **COMMON, **SMALL
        )
    config.save_pretrained(tmp_path)
    save_file({"unused": torch.zeros(1)}, tmp_path / "model.safetensors")
    error, loaded = refusal(tmp_path, *flags)
    assert how in error and "cannot be split off" in error and not loaded


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--dtpye", "half"], "did you mean --dtype?"),
        (["--seed", "x"], "invalid int value: 'x'"),
        (["--hf-overrides.max_position_embeddings", "8", "--max-model-len", "9"], "derived max"),
    ],
)
@pytest.mark.engine
def test_what_vllm_refuses_ends_in_one_line(checkpoint, flags, says):
    error, loaded = refusal(checkpoint("mixtral"), *flags)
    assert says in error and "Traceback" not in error and not loaded


@pytest.mark.engine
def test_experts_beyond_the_hosts_memory_are_refused_by_size(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "model")
    layer_bytes = 8 * 3 * 4096 * 8192 * 2
    layers = host_memory_limit() // layer_bytes + 1
    if layers > MAX_LAYERS:
        pytest.skip("this host is too large")
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": layers}
    AutoConfig.from_pretrained(folder, **sizes).save_pretrained(folder)
    error, loaded = refusal(folder)
    assert f"take {layers * layer_bytes / 2**30:.1f} GiB" in error and not loaded


@pytest.mark.engine
def test_a_checkpoint_that_lacks_one_expert(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mixtral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.block_sparse_moe.experts.5.w3.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "lacks w13_weight of expert 5 in model.layers.1" in refusal(folder)[0]
