"""What ranks on NVIDIA GPUs depend on: the compute mode, peer access and the CUDA toolkit."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from afdserve.doctor.findings import Finding, Needs
from afdserve.launch.model_config import Json

DEFAULT_TOOLKIT = "/usr/local/cuda"


def _check_mode(card: int, mode: str | None, ranks: int) -> Finding:
    fix = "Set it to DEFAULT with `nvidia-smi -c`"
    if mode == "prohibited":
        text = f"The compute mode of GPU {card} is {mode}. {fix}."
        return Finding("gpu-mode", "problem", text)
    if mode == "exclusive-process" and ranks > 1:
        text = f"{ranks} ranks would share GPU {card}, which is in {mode} mode. {fix}."
        return Finding("gpu-mode", "problem", text)
    note = ", so lanes to other hosts stay in host memory" * (mode == "exclusive-process")
    return Finding("gpu-mode", "ok", f"{card}: {mode or 'unknown'} compute mode{note}")


def _check_cards(needs: Needs, visible: int) -> Iterator[Finding]:
    from afdserve.backends import nvml

    cards = sorted(card for card in needs.gpus if card < visible)
    for card in cards:
        yield _check_mode(card, nvml.compute_mode(card), [*needs.attention, *needs.ffn].count(card))
    pairs = [(f, a) for f in cards if f in needs.ffn for a in cards if a in needs.attention]
    pairs = [(writer, owner) for writer, owner in pairs if writer != owner]
    if apart := [pair for pair in pairs if not nvml.may_write_to_peer(*pair)]:
        text = (
            f"GPU {apart[0][0]} has no peer access to GPU {apart[0][1]} ({len(apart)} of "
            f"{len(pairs)} pairs), so their lanes go through host memory, which is slower. Choose "
            "cards for which `nvidia-smi topo -p2p w` says OK."
        )
        yield Finding("peers", "warning", text)
    elif pairs:
        yield Finding("peers", "ok", "every FFN GPU reports peer access to every attention GPU")


def _check_toolkit(config: Json) -> Finding:
    """Looked for as DeepGEMM and FlashInfer do."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = shutil.which("nvcc")
    nvcc = Path(on_path) if on_path and not home else Path(home or DEFAULT_TOOLKIT, "bin/nvcc")
    fix = "Install the CUDA toolkit, set CUDA_HOME, and put its bin on PATH"
    if not nvcc.exists() and "index_topk" in config:
        text = f"There is no {nvcc}, without which vLLM cannot build sparse attention. {fix}."
        return Finding("compiler", "problem", text)
    if not (nvcc.exists() and on_path):
        text = (
            f"There is no {'nvcc on PATH' if nvcc.exists() else nvcc}, so FlashInfer cannot "
            f"compile. {fix}; or set VLLM_USE_FLASHINFER_SAMPLER=0, and do without its kernels."
        )
        return Finding("compiler", "warning", text)
    return Finding("compiler", "ok", f"CUDA: {nvcc}")


def check_gpus(needs: Needs, visible: int, config: Json) -> list[Finding]:
    """`config` is the model's."""
    return [*_check_cards(needs, visible), _check_toolkit(config)] if needs.gpus else []
