"""Everything that would stop a deployment or the end-to-end gate, found at once.

The gate runs the same checks before it starts a server. Nothing here imports torch or vLLM.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from afdserve.backends.devices import VISIBLE_DEVICES, check_devices, find_accelerators
from afdserve.backends.hardware import hardware, installed, versions
from afdserve.config import CPU, DEFAULT_HOST, GIB, Device, Endpoint
from afdserve.doctor.findings import Finding, Needs
from afdserve.doctor.gpus import check_gpus
from afdserve.doctor.host import check_host
from afdserve.doctor.layout import on_one_gpu
from afdserve.doctor.sources import GSM8K, Hub, local_model, read_gsm8k  # noqa: F401
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import Checkpoint, read_checkpoint
from afdserve.launch.checks import check_servable
from afdserve.ports import check_free
from afdserve.vllm_plugin.choices import refuse_flags
from afdserve.vllm_plugin.compat import TESTED_VERSIONS

GSM8K_SHOTS = 8
RANK_BYTES = GIB
"""The least that a rank needs beside its weights."""
EXPERT_SHARE = 0.9
"""Roughly how much of an MoE checkpoint is routed experts."""


def _check_versions(backend: str) -> Iterator[Finding]:
    found = versions(backend)
    yield Finding("versions", "ok", ", ".join(f"{name} {number}" for name, number in found.items()))
    wanted = {"vLLM": f"vllm=={TESTED_VERSIONS[0]}", "vllm-ascend": "vllm-ascend"}
    for name, requirement in wanted.items():
        if found.get(name) == "not installed":
            yield Finding("versions", "problem", f"{name} is missing. Install {requirement}.")
    if found["vLLM"].split("+")[0] not in (*TESTED_VERSIONS, "not installed"):
        text = f"afdserve is not tested with vLLM {found['vLLM']}. Install {wanted['vLLM']}."
        yield Finding("versions", "warning", text)
    if "afd" not in metadata.entry_points(group="vllm.general_plugins").names:
        text = (
            "vLLM cannot see the plugin afd. Install afdserve with pip; PYTHONPATH is not enough."
        )
        yield Finding("versions", "problem", text)


def _check_ports(ports: Sequence[tuple[int, str]]) -> Iterator[Finding]:
    wanted: dict[int, str] = {}
    for port, flag in ports:
        try:
            if (other := wanted.setdefault(port, flag)) != flag:
                raise ConfigError(f"{other} and {flag} both want port {port}. Change one.")
            check_free(Endpoint(DEFAULT_HOST, port), flag)
            yield Finding("ports", "ok", f"{port} is free")
        except ConfigError as error:
            yield Finding("ports", "problem", str(error))


def _check_model(needs: Needs, checkpoint: Checkpoint) -> Finding:
    """As `afd serve` does, short of downloading the weights."""
    model = checkpoint.model
    try:
        check_servable(checkpoint, len(needs.ffn), [*needs.attention, *needs.ffn, *needs.unsplit])
        if checkpoint.to_download:
            return Finding("model", "ok", f"{model} will be downloaded")
        if checkpoint.fetch() is None:
            text = f"Only vLLM can read {model}. To check it, give the path of a downloaded copy."
            return Finding("model", "warning", text)
    except ConfigError as error:
        return Finding("model", "problem", str(error))
    size = sum(checkpoint.weights.values())
    return Finding("model", "ok", f"{model} is on this host ({size / GIB:.1f} GiB)")


def _place_model(needs: Needs, model: str) -> tuple[Needs, Checkpoint, list[Finding]]:
    try:
        checkpoint = read_checkpoint(model)
    except ConfigError as error:
        return needs, Checkpoint(model), [Finding("model", "problem", str(error))]
    if not needs.is_open:
        return needs, checkpoint, [_check_model(needs, checkpoint)]
    needs, layout = on_one_gpu(needs, checkpoint)
    finding = _check_model(needs, checkpoint)
    return needs, checkpoint, [finding] if layout.text == finding.text else [finding, layout]


def _least_bytes(needs: Needs, weights: int) -> Counter[Device]:
    if needs.dtype == "float32":
        weights *= 2  # Checkpoints are published in 16 bits.
    split: Counter[Device] = Counter()
    whole: Counter[Device] = Counter()
    for device in needs.attention:
        split[device] += RANK_BYTES + int(weights * (1 - EXPERT_SHARE))
    for device in needs.ffn:
        split[device] += RANK_BYTES + int(weights * EXPERT_SHARE / len(needs.ffn))
    for device in needs.unsplit:
        whole[device] += RANK_BYTES + weights // len(needs.unsplit)
    return split | whole


def _check_devices(needs: Needs, checkpoint: Checkpoint) -> Iterator[Finding]:
    try:
        found = find_accelerators()
    except ConfigError as error:
        yield Finding("devices", "problem", str(error))
        return
    if needs.backend not in (CPU, found.backend):
        text = (
            f"No {needs.backend.upper()} is visible. Check the driver and "
            f"{VISIBLE_DEVICES[needs.backend]}, or run on the CPU."
        )
        yield Finding("devices", "problem", text)
        return
    weights = 0 if needs.is_sized else sum(checkpoint.weights.values())
    for device, least in _least_bytes(needs, weights).items():
        try:
            check_devices([device], found)
        except ConfigError as error:
            yield Finding("devices", "problem", str(error))
            continue
        name, free, _ = hardware(device, found)
        yield Finding("devices", "ok", f"{device}: {name}")
        if free is None:
            text = f"The free memory of device {device} cannot be read. Check its driver."
            yield Finding("memory", "warning", text)
            continue
        text = (
            f"Device {device} needs at least {least / GIB:.1f} GiB and has {free / GIB:.1f} free."
        )
        if free < least:
            fix = "Stop what else uses it, spread the ranks, or choose a smaller model."
            yield Finding("memory", "problem", f"{text} {fix}")
        else:
            yield Finding("memory", "ok", text)
    yield from check_gpus(needs, found.count, checkpoint.config)


def _check_variables() -> Iterator[Finding]:
    try:
        refuse_flags(())
    except ConfigError as error:
        yield Finding("variables", "problem", str(error))


def _check_gsm8k(samples: int, folder: Path | None, hub: Hub) -> Iterator[Finding]:
    missing = [name for name in ("lm-eval", "aiohttp", "tenacity") if not installed(name)]
    if missing:
        fix = "Run `pip install -c constraints.txt -e '.[e2e]'` in the checkout."
        text = f"GSM8K needs {', '.join(missing)}. {fix}"
        yield Finding("lm-eval", "problem", text)
    else:
        yield Finding("lm-eval", "ok", f"lm-eval {installed('lm-eval')}")
    if folder is None:
        status, _ = hub.get(f"api/datasets/{GSM8K}")
        if status == 200:
            yield Finding("data", "ok", f"{GSM8K} will be downloaded from {hub.url}")
        else:
            answer = f"answers {status} for" if status else "cannot be reached for"
            fix = "Set AFD_GSM8K_DIR to a folder with train.jsonl and test.jsonl."
            yield Finding("data", "problem", f"The hub {answer} {GSM8K}. {fix}")
        return
    for name, least in (("train.jsonl", GSM8K_SHOTS), ("test.jsonl", samples)):
        try:
            count = len(read_gsm8k(folder / name))
            if count < least:
                raise ConfigError(
                    f"{folder / name} has {count} samples, and {least} are needed. Use the whole "
                    "file, or a lower AFD_GSM8K_LIMIT."
                )
            yield Finding("data", "ok", f"{folder / name} has {count} samples")
        except ConfigError as error:
            yield Finding("data", "problem", str(error))


def examine(needs: Needs) -> list[Finding]:
    """The hub is asked only for what is named on it, or if `HF_ENDPOINT` names the hub."""
    hub, checkpoint = Hub(), Checkpoint()
    findings = [*_check_versions(needs.backend), *_check_variables(), *_check_ports(needs.ports)]
    if needs.model is not None:
        needs, checkpoint, about_model = _place_model(needs, needs.model)
        findings += about_model
    findings += [*_check_devices(needs, checkpoint), *check_host(needs)]
    if needs.gsm8k_samples is not None:
        findings += _check_gsm8k(needs.gsm8k_samples, needs.gsm8k_dir, hub)
    real = needs.model is not None or needs.gsm8k_samples is not None
    if real and os.environ.get("HF_ENDPOINT") and not (hub.asked or hub.offline):
        hub.get("")
    if hub.asked and hub.failure is not None:
        fix = "Unset that" if hub.offline else "Set HF_ENDPOINT to one that can"
        text = f"The hub at {hub.url} cannot be reached: {hub.failure}. {fix}, or use local copies."
        findings.append(Finding("HF_ENDPOINT", "problem", text))
    elif hub.asked:
        findings.append(Finding("HF_ENDPOINT", "ok", f"{hub.url} answers"))
    return findings
