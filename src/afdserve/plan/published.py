"""`afd plan --check`: the planner's steps beside those that others have published."""

import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from afdserve.errors import ConfigError
from afdserve.plan.costs import Costs, Work
from afdserve.plan.fit import Measurement, fit
from afdserve.plan.gpus import GPUS, key_of
from afdserve.plan.load import BOTH, CHUNK, DECODE, PREFILL, Load
from afdserve.plan.plain import BY_HOST, BY_PICK, Plain, all_to_all_s
from afdserve.plan.quantisation import FLOATS, FP8
from afdserve.plan.server import overlapped
from afdserve.plan.shape import Shape, read_config, shape_of
from afdserve.plan.tuning import DEFAULT_TUNING

POINTS_VERSION = 1
FITTED = "reduce_s", "narrow_matmul", "not_overlapped", "skew"
"""The constants that are fitted to published points."""
BEFORE_FITTING = DEFAULT_TUNING._replace(
    reduce_s=10e-6, narrow_matmul=0.9, not_overlapped=0.3, skew=0.5
)
FITTED_ON = {
    "fastafd-qwen3-235b-8k-1to1", "fastafd-qwen3-235b-8k-7to1",
    "fastafd-qwen3-235b-16k-7to1-eagle3-draft3", "fastafd-minimax-m2.5-8k-7to1-deepep",
    "fastafd-baseline-vllm-qwen3-235b-8k", "fastafd-baseline-vllm-minimax-m2.5-8k",
    "deepseek-profile-prefill-ep32", "sglang-h100-prefill-ep32", "vllm-h200-decode-ep32",
    "trtllm-h100-qwen3-235b-tp8-1024x512", "vllm-h200-minimax-m2.5-tp8-8192x1024",
    "sglang-h200-deepseek-r1-tp8-1024x1024",
}  # fmt: skip
"""Every other one of the points that state enough. Only the report tells them from the rest."""
Point = dict[str, Any]
Model = Callable[[Costs], float]


class Skipped(Exception):
    pass


def _stated(point: Point, *keys: str) -> Any:
    """The first of these that the source gives, or that follows from it. Of a range, the middle."""
    for key in keys:
        for fields in (point, point["layout"], point.get("inferred") or {}):
            if value := fields.get(key):
                return statistics.mean(value) if isinstance(value, list) else value
    raise Skipped(f"The source does not state {keys[0]}.")


def _shape(point: Point, models: Path) -> Shape:
    if not (folder := models / _stated(point, "config")).is_dir():
        raise Skipped(f"{folder} does not exist.")
    config, weights = read_config(str(folder)), _stated(point, "weights_dtype").split()[0]
    if weights in ("bf16", "fp16"):
        return shape_of(config | {"quantization_config": None})
    if weights not in FLOATS:
        raise Skipped(f"The planner has no model of {weights} weights.")
    if weights == FP8.name and not config.get("quantization_config"):
        config["quantization_config"] = {"quant_method": weights}
    size = FLOATS[weights].bytes
    return dataclasses.replace(shape_of(config), weight_bytes=size, expert_format=weights)


def _costs(point: Point, models: Path) -> Costs:
    if (gpu := GPUS.get(key_of(_stated(point, "gpu")))) is None:
        raise Skipped(f"The planner has no data sheet for {point['gpu']!r}.")
    context = _stated(point, "context_tokens", "input_tokens")
    context += (point.get("output_tokens") or 0) / 2 * (not point.get("context_tokens"))
    return Costs(
        _shape(point, models), gpu, context, point.get("gpus_per_host") or gpu.per_host,
        gpu.network_gbps, is_fp8_cache=point.get("kv_dtype") == FP8.name,
    )  # fmt: skip


def _others_split_s(costs: Costs, work: Work, layout: Point) -> float:
    """Another engine's AFD: no Python loop or relay, and kernels as good as vLLM's best."""
    attention, ffn, parts = layout["attention_gpus"], layout["ffn_gpus"], layout["micro_batches"]
    shape, tokens = costs.shape, work.tokens / parts * attention
    at_one = tokens / ffn * costs.busiest(ffn)
    kernel = costs.vllm_experts_s(costs.touched(tokens, shape.experts / ffn), at_one * shape.top_k)
    on_attention = costs.attention_rank_s(work.part(parts), 1)
    on_ffn = shape.expert_layers * kernel
    links = shape.expert_layers * all_to_all_s(costs, at_one, attention + ffn, BY_PICK)
    if "DeepEP" in layout.get("moe_kernels", ""):
        each = overlapped(on_attention, on_ffn + links, costs.tuning.not_overlapped)
    else:  # A fused kernel moves the rows while it computes.
        each = max(on_attention, on_ffn, links)
    return float(max(parts * each, on_attention + on_ffn))


def _plain(point: Point) -> Callable[[Costs], Plain]:
    layout, routing = point["layout"], point.get("routing") or ""
    tp, dbo = layout.get("tp") or 1, (layout.get("micro_batches") or 1) > 1
    backend = BY_HOST if point["phase"] == PREFILL else BY_PICK
    is_even = "EPLB" in routing or "balance" in routing
    redundant = layout.get("redundant_experts", 0) if is_even else None
    return lambda costs: Plain(costs, tp, point["gpus"] // tp, dbo, backend, redundant)


def _step(point: Point, context: float) -> tuple[Model, float]:
    """The planner's step, and the tokens of a step for each GPU."""
    layout, plain = point["layout"], _plain(point)
    tp, is_split = layout.get("tp") or 1, bool(layout.get("ffn_gpus"))
    speculation = point.get("speculation") if isinstance(point.get("speculation"), dict) else {}
    if is_split and (point["phase"] != DECODE or tp > 1):
        raise Skipped("Of another engine's AFD, the planner models only decoding without TP.")
    if point["phase"] == PREFILL:
        tokens = _stated(point, "prefill_tokens_per_gpu")
        work = Work(0, 0, tokens * tp, context / 2)
    elif point["phase"] == BOTH:
        batch = _stated(point, "requests_total") * tp // point["gpus"]
        load = Load(context, 0, BOTH, _stated(point, "output_tokens"))
        chunk = min(round(load.prompt), CHUNK)
        return lambda costs: load.mixed(plain(costs), batch, chunk).seconds, batch / tp
    else:
        batch = _stated(point, "requests_per_gpu")
        work = Work(batch * tp, context, queries=1 + (speculation or {}).get("draft_tokens", 0))
        tokens = batch * (speculation or {}).get("tokens_per_step", 1)
    if is_split:
        share = layout["attention_gpus"] / point["gpus"]
        return lambda costs: _others_split_s(costs, work, layout), tokens * share
    return lambda costs: plain(costs).step(work, work.tokens).seconds, tokens


def _compare(point: Point, models: Path) -> tuple[Point, Measurement]:
    costs = _costs(point, models)
    model, tokens = _step(point, costs.context)
    measured = point.get("step_ms") or point.get("tpot_ms")
    measured = measured or 1e3 * tokens / _stated(point, "tokens_per_s_per_gpu")
    predicted = 1e3 * model(costs)
    found = {"predicted": predicted, "measured": measured, "error": predicted / measured - 1}
    if split := (point.get("also_measured") or {}).get("afd"):
        batch, attention = split["requests_per_attention_gpu"], split["attention_gpus"]
        rate = batch / _others_split_s(costs, Work(batch, costs.context), split)
        rate *= attention / (attention + split["ffn_gpus"])
        found |= {"predicted_gain": rate * model(costs) / tokens, "measured_gain": split["gain"]}
    found["fitted"] = point["id"] in FITTED_ON
    return found, Measurement(point["id"], measured / 1e3, costs, model)


def _read_points(path: Path) -> list[Point]:
    try:
        stored = json.loads(path.read_bytes())
        version, points = stored["version"], [x | {"id": str(x["id"])} for x in stored["points"]]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is not a file of points ({error!r}). docs/planning.md has the format."
        ) from None
    if version != POINTS_VERSION:
        raise ConfigError(f"{path} has version {version}, and the planner reads {POINTS_VERSION}.")
    return points


def _summary(points: list[Point]) -> Point | None:
    if not (errors := [abs(point["error"]) for point in points]):
        return None
    within = sum(error <= 0.3 for error in errors)
    return {"points": len(errors), "median_error": statistics.median(errors), "within_30": within}


def check(path: Path, models: Path) -> dict[str, Any]:
    """Each point's result, summaries, and what a new fit would make of the constants."""
    if not models.is_dir():
        raise ConfigError(f"{models} is no folder. --models has a folder for each point's config.")
    results, to_fit = [], []
    for point in _read_points(path):
        try:
            found, measurement = _compare(point, models)
            to_fit += [measurement] * found["fitted"]
        except (Skipped, ConfigError) as reason:
            found = {"skipped": str(reason)}
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            found = {"skipped": f"A field is missing or damaged ({error!r})."}
        results.append({"id": point["id"]} | found)
    compared, refitted = [x for x in results if "error" in x], fit(to_fit, FITTED, BEFORE_FITTING)
    return {
        "version": POINTS_VERSION,
        "points": results,
        "fitted": _summary([x for x in compared if x["fitted"]]),
        "held_out": _summary([x for x in compared if not x["fitted"]]),
        "all": _summary(compared),
        "refitted": {name: getattr(refitted, name) for name in FITTED} if to_fit else None,
    }
