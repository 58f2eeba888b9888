"""Quantised checkpoints, each with its twin: the same values, unquantised and in float32."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from tests.e2e.checkpoints import model_config, write_checkpoint
from tests.integration import variants
from tests.quantised import writers
from tests.quantised.writers import LAYOUTS

MIXED = [name for name in LAYOUTS if name.startswith("compressed")]
"""One layer each of the checkpoint `compressed_mixed`, whose last layer is left unquantised."""


class Twins(NamedTuple):
    model: Path
    twin: Path


def quantised(original, settings, writer_for):
    """`original` becomes the twin. `writer_for(name)` is None for a tensor that stays as it is."""
    model = Path(shutil.copytree(original, original.with_name("quantised")))
    torch.manual_seed(0)
    with variants.edited(model) as (tensors, config), variants.edited(original) as (twin, _):
        config["quantization_config"] = settings
        for name in sorted(tensors):
            if writer := writer_for(name):
                stored, values = writer(tensors.pop(name).float())
                stem = name.removesuffix("weight")
                tensors |= {stem + suffix: x.contiguous() for suffix, x in stored.items()}
                twin[name] = values.contiguous()
    return Twins(model, original)


def _is_projection(name):
    return name.endswith("_proj.weight")


def _mixed(folder):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": len(MIXED) + 1}
    config = model_config("qwen3_moe", **sizes, num_experts=8, num_experts_per_tok=4, head_dim=32)
    groups = {
        name: {**LAYOUTS[name][1]["config_groups"]["all"], "targets": [rf"re:.*layers\.{at}\."]}
        for at, name in enumerate(MIXED)
    }
    by_layer = {f".layers.{at}.": LAYOUTS[name][0] for at, name in enumerate(MIXED)}
    return quantised(
        write_checkpoint(config, folder),
        writers.compressed("mixed-precision") | {"config_groups": groups},
        lambda name: _is_projection(name) and by_layer.get(re.search(r"\.layers.\d+\.", name)[0]),
    )


def make(layout, folder):
    """`layout` is one of `LAYOUTS`, for every projection; `compressed_mixed`; or `mxfp4`."""
    folder /= "twin"
    if layout == "compressed_mixed":
        return _mixed(folder)
    if layout == "mxfp4":
        return quantised(
            variants.gpt_oss(folder),
            {"quant_method": "mxfp4"},
            lambda name: re.search(r"experts\.\w+_proj$", name) and writers.mxfp4_blocks,
        )
    writer, settings = LAYOUTS[layout]
    if settings["quant_method"] == "fp8":  # Or vLLM on a GPU would take the routers for FP8.
        layers = range(model_config("qwen3_moe").num_hidden_layers)
        settings = {**settings, "ignored_layers": [f"model.layers.{n}.mlp.gate" for n in layers]}
    return quantised(variants.attentive(folder), settings, lambda x: _is_projection(x) and writer)


def with_a_wrong_scale(twin, layer, folder):
    """The twin of a checkpoint in which one matrix of one expert has scales 6% too large, which
    is the smallest step of NVFP4's scales."""
    with variants.edited(Path(shutil.copytree(twin, folder))) as (tensors, _):
        stem = f"model.layers.{layer}.mlp.experts."
        stacked = tensors.get(f"{stem}down_proj")
        (tensors[f"{stem}3.down_proj.weight"] if stacked is None else stacked[3]).mul_(17 / 16)
    return folder
