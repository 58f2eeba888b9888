"""Runs the recipes of docs/pool.md."""

import contextlib
import re
import shlex
import string
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from afdserve.vllm_plugin.command_lines import AFD
from tests.e2e import parity
from tests.integration import adapters
from tests.integration.oracle import transformers_traces
from tests.integration.servers import SMALL, Servers
from tests.integration.test_gpu_features import complete, continuation, metric

pytestmark = pytest.mark.engine
PAGE = (Path(__file__).parents[2] / "docs/pool.md").read_text()
POOL, FINE_TUNES, PREFILL_AND_DECODE = re.findall(r"```sh\n(.*?)```", PAGE, re.S)


@contextlib.contextmanager
def running(recipe, **variables):
    """The pool and the recipe's two tenants, on ports of their own."""
    with Servers() as pool, Servers() as first, Servers() as second:
        ports = {"8000": first.port, "8001": second.port}
        ports |= {"5600": first.spare_port, "5601": second.spare_port}
        owners = [pool, first, second]
        for line in (POOL + recipe).splitlines():
            words = [string.Template(word).substitute(variables) for word in shlex.split(line)]
            words = [
                re.sub(r"^(\w+=)?(\d+)$", lambda x: f"{x[1] or ''}{ports.get(x[2], x[2])}", word)
                for word in words
            ]
            at = words.index("afd") if "afd" in words else len(words)
            assigned = dict(word.split("=", 1) for word in words[:at])
            if command := words[at + 1 :]:
                flags = ["--afd-port", pool.afd_port, *SMALL]
                owners.pop(0).start("afd serve", [*AFD, *command, *flags], **assigned)
            else:
                variables |= assigned
        for tenant in (first, second):
            tenant.wait(tenant.healthy)
        yield pool, first, second


def test_a_base_model_a_fine_tune_and_adapters_share_a_pool(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    base = checkpoint("qwen3_moe")
    changes = {
        "sql": adapters.ATTENTION,
        "chat": r"\.[qv]_proj$|mlp\.gate$",
        "later": r"\.o_proj$",
        "tuned": rf"{adapters.ATTENTION}|mlp\.gate$|embed_tokens",
        "experts": r"\.q_proj$|layers\.1\.mlp\.experts",
    }
    folders, merged = {}, {"": base}
    for seed, (name, modules) in enumerate(changes.items()):
        folders[name], merged[name] = adapters.write_adapter(base, tmp_path / name, modules, seed)
    paths = {"BASE": base, "TUNED": merged["tuned"], "SQL": folders["sql"], "CHAT": folders["chat"]}
    with (
        running(FINE_TUNES, **paths) as (pool, with_adapters, tuned),
        ThreadPoolExecutor(8) as all_,
    ):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            adapters.load(with_adapters, "wide", folders["experts"])
        assert b"'wide' changes routed experts, such as model.layers.1.mlp" in refusal.value.read()
        adapters.load(with_adapters, "later", folders["later"])

        def ask(name):
            url, model = (tuned.url, "") if name == "tuned" else (with_adapters.url, name)
            return parity.collect(url, parity.token_prompts()[:3], new_tokens=6, model=model)

        names = ["", "sql", "chat", "later", "tuned"]
        answers = dict(zip(names, all_.map(ask, names), strict=True))
        assert {entry["tenant"] for entry in pool.status().of("attention")} == {"base", "tuned"}
    for name, served in answers.items():
        result = parity.compare(transformers_traces(merged[name], served), served, "float32")
        assert not result.problems and not result.diverged, name
        assert not name or parity.compare(answers[""], served, "float32").problems


@pytest.mark.slow
def test_a_prefill_and_a_decode_server_share_a_pool(checkpoint, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    base = checkpoint("qwen3_moe")
    prompt = max(parity.token_prompts(), key=len)
    with running(PREFILL_AND_DECODE, BASE=base) as (pool, prefill, decode):
        reply = complete(prefill, prompt, 1, kv_transfer_params={"do_remote_decode": True})
        served = continuation(decode, prompt, kv_transfer_params=reply.kv_transfer_params)
        assert metric(decode, "external_prefix_cache_hits_total") > 0.9 * len(prompt)
        picks = {entry["tenant"]: entry["sent_picks"] for entry in pool.status().of("attention")}
    assert 0 < picks["decode"] < picks["prefill"]
    whole = {"tokens": prompt + served["tokens"][1:], "prompt_length": len(prompt)}
    (wanted,) = transformers_traces(base, [whole])
    skipped = len(prompt) - 1
    wanted = {key: wanted[key][skipped:] for key in ("tokens", "logprobs")} | {"prompt_length": 1}
    result = parity.compare([wanted], [served], "float32")
    assert not result.problems and not result.diverged
