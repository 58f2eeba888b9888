"""Adapters on one server, against their merged weights."""

import json
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import parity
from tests.integration import adapters, variants
from tests.integration.oracle import transformers_traces
from tests.integration.servers import SMALL, Servers
from tests.integration.test_gpu_graphs import FLAGS

pytestmark = pytest.mark.engine
TARGETS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
LORA = ["--enable-lora", "--max-loras", 2]


def served_at_once(servers, names):
    def ask(name):
        return parity.collect(servers.url, parity.token_prompts()[:3], new_tokens=6, model=name)

    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(ask, names), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["-tp", 2, "--resident-experts", "20%"], id="tensor_parallel"),
        pytest.param(["-tp", 2, "--fully-sharded-loras"], id="fully_sharded"),
        pytest.param(["--compilation-config", '{"mode": 3}'], id="compiled"),
        pytest.param(
            ["--max-lora-rank", 32, "--max-cpu-loras", 3, "--lora-dtype", "auto"], id="sizes"
        ),
        pytest.param(["--lora-target-modules", *TARGETS], id="targets"),
        pytest.param(None, id="unsplit"),
    ],
)
def test_adapters_match_their_merged_weights(checkpoint, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    base, merged = checkpoint("glm4_moe"), {}
    with Servers() as servers:
        if flags is None:
            servers.vllm_serve(base, *LORA, *SMALL)
            servers.wait(servers.healthy)
        else:
            servers.afd_serve(base, *LORA, *flags, *SMALL)
        with pytest.raises(urllib.error.HTTPError):
            adapters.load(servers, "absent", tmp_path / "absent")
        with pytest.raises(urllib.error.HTTPError) as refusal:
            adapters.load(
                servers, "wide", adapters.write_adapter(base, tmp_path / "wide", r"\.experts\.")[0]
            )
        assert b"'wide' changes routed experts" in refusal.value.read()
        for name, modules in {
            "attention": adapters.ATTENTION,
            "shared": r"shared_experts\.|layers\.0\.mlp\.\w+_proj$",
        }.items():
            folder, merged[name] = adapters.write_adapter(base, tmp_path / name, modules)
            adapters.load(servers, name, folder)
        answers = served_at_once(servers, ["", *merged])
    for name, served in answers.items():
        wanted = transformers_traces(merged.get(name, base), served)
        result = parity.compare(wanted, served, "float32")
        assert not result.problems and not result.diverged, name


@pytest.mark.gpu
def test_adapters_match_plain_vllm_on_their_merged_weights_under_graphs(tmp_path):
    base = variants.attentive(tmp_path / "base")
    written = {
        name: adapters.write_adapter(base, tmp_path / name, adapters.ATTENTION, seed)
        for seed, name in enumerate(["one", "other"])
    }
    modules = [f"{name}={folder}" for name, (folder, _) in written.items()]
    graphs = json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"})
    with Servers(0) as split, Servers(0) as one, Servers(0) as other:
        plain = {"one": one, "other": other}
        for name, servers in plain.items():
            servers.vllm_serve(written[name][1], "--enforce-eager", *FLAGS)
        split.afd_serve(
            base, *LORA, "--lora-modules", *modules, "--compilation-config", graphs, *FLAGS
        )
        answers = served_at_once(split, ["", *written])
        for name, servers in plain.items():
            servers.wait(servers.healthy)
            (wanted,) = served_at_once(servers, [""]).values()
            assert not parity.compare(wanted, answers[name], "bfloat16").problems
            assert parity.compare(wanted, answers[""], "bfloat16").problems
        assert split.status().of("attention")[0]["graph_steps"]
