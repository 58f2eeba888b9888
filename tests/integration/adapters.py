"""Seeded LoRA adapters as PEFT stores them, and the checkpoints that merging them gives."""

import json
import re
import shutil
import urllib.request

import torch
from safetensors.torch import save_file

from tests.integration.variants import edited

RANK, ALPHA = 8, 16
ATTENTION = r"\.[qkvo]_proj$"


def write_adapter(base, folder, modules, seed=0):
    """For the modules whose names match. Returns the adapter's folder and the merged model's."""
    draw, stored = torch.Generator().manual_seed(seed), {}
    merged = shutil.copytree(base, folder / "merged")
    with edited(merged) as (tensors, _):
        for name, weight in tensors.items():
            module = name.removesuffix(".weight")
            if not re.search(modules, module):
                continue
            is_embedding = "embed" in module
            rows, columns = weight.T.shape if is_embedding else weight.shape
            a = torch.randn(RANK, columns, generator=draw)
            b = torch.randn(rows, RANK, generator=draw) * weight.float().std() / (4 * RANK**0.5)
            form = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
            for part, values in (("A", a), ("B", b)):
                stored[f"base_model.model.{module}.{form.format(part)}"] = values
            change = ALPHA / RANK * b @ a
            tensors[name] = weight.float() + (change.T if is_embedding else change).contiguous()
    assert stored, f"nothing matches {modules}"
    save_file(stored, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".lora_")[0].rpartition(".")[2] for name in stored})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, merged


def load(servers, name, folder):
    body = json.dumps({"lora_name": name, "lora_path": str(folder)}).encode()
    request = urllib.request.Request(
        f"{servers.url}/v1/load_lora_adapter", body, {"Content-Type": "application/json"}
    )
    urllib.request.urlopen(request, timeout=120).close()
