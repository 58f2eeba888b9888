"""Fits the planner's constants to profiles that `afd bench` wrote."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from afdserve.errors import ConfigError
from afdserve.plan.costs import Costs, Gpu, Work
from afdserve.plan.plain import Plain
from afdserve.plan.profile import Profile
from afdserve.plan.quantisation import FP8, UNQUANTISED
from afdserve.plan.split import Pool
from afdserve.plan.tuning import DEFAULT_TUNING, Tuning

PULL = 0.02
"""Toward the built-in constants, so that those which the profiles say little about stay put."""


class Measurement(NamedTuple):
    name: str
    seconds: float
    costs: Costs
    model: Callable[[Costs], float]

    def error(self, tuning: Tuning) -> float:
        """Of the prediction, as a share of the measurement."""
        return self.model(dataclasses.replace(self.costs, tuning=tuning)) / self.seconds - 1


Models = dict[str, Callable[[Costs], float]]
"""A profile's column -> the planner's prediction of it, in seconds."""


def _shard(costs: Costs, tokens: int, shards: int = 1) -> tuple[float, float]:
    """The experts that a layer touches, and its picks, on one of so many GPUs."""
    return costs.touched(tokens, costs.shape.experts // shards), tokens * costs.shape.top_k / shards


def _attention(row: dict[str, Any]) -> Models:
    batch = int(row["batch"])
    work = Work(batch, int(row["context"]))
    on_gpu: Models = {
        "skipped_ms": lambda costs: costs.attention_s(work, 1),
        "exchange_ms": lambda costs: costs.attention_rank_s(work, 1),
        "dbo_ms": lambda costs: costs.halves_s(work, 1),
        "plain_ms": lambda costs: Plain(costs, 1, 1).on_gpus(work, batch).seconds,
    }

    def step(model: Callable[[Costs], float]) -> Callable[[Costs], float]:
        return lambda costs: max(model(costs), costs.host_s(batch))

    return {column: step(model) for column, model in on_gpu.items()}


def _experts(row: dict[str, Any]) -> Models:
    size = int(row["tokens"]), int(row.get("shards", 1))
    if row["routing"] != "uniform":
        return {}
    models: Models = {"ours_us": lambda c: c.afd_experts_s(*_shard(c, *size))}
    if row["dtype"] != "fp8":  # vLLM has faster FP8 kernels than the one that the benchmark calls.
        models["vllm_us"] = lambda c: c.vllm_experts_s(*_shard(c, *size))
    return models


def _ffn(row: dict[str, Any]) -> Models:
    senders, shards = int(row["senders"]), int(row.get("shards", 1))
    tokens = senders * int(row["tokens"])

    def served(costs: Costs) -> float:
        """The benchmark's rows are on the rank's own card, and routed evenly."""
        gpu, tuning = costs.gpu._replace(nvlink_rate=math.inf), costs.tuning._replace(skew=0)
        pool = Pool(dataclasses.replace(costs, gpu=gpu, tuning=tuning), shards, senders, False)
        layer = pool.layer(tokens, senders, 0)
        return layer.gpu + layer.host if row["lanes"] == 1 else layer.busy

    models: Models = {"kernel_us": lambda c: c.afd_experts_s(*_shard(c, tokens, shards))}
    is_flooded = "senders_a_batch" not in row
    return models if is_flooded or "lanes_in" in row else models | {"served_us": served}


KINDS = {"attention": _attention, "experts": _experts, "ffn": _ffn}


def gpu_of(profile: Profile, like: Gpu) -> Gpu:
    """No profile measures the links, so those stay `like`'s."""
    own = profile.hardware
    return like._replace(memory=own.memory, read_rate=own.read_rate, flops=own.flops, name=own.name)


def _measurements(profile: Profile, like: Gpu) -> Iterator[Measurement]:
    rows: list[dict[str, Any]] = profile.rows
    for row in rows:
        shape = profile.shape
        if "dtype" in row:
            name, size = FP8 if row["dtype"] == FP8.name else UNQUANTISED
            shape = dataclasses.replace(shape, weight_bytes=size, expert_format=name)
        elif shape.weight_bytes == FP8.bytes and not shape.expert_format:  # An older profile.
            formats: dict[str, Any] = dict.fromkeys(("expert_format", "dense_format"), FP8.name)
            shape = dataclasses.replace(shape, dense_quantised=1, **formats)
        costs = Costs(shape, gpu_of(profile, like), int(row.get("context", 0)), 1, 0)
        sizes = (key for key in ("dtype", "batch", "context", "lanes", "tokens") if key in row)
        where = ", ".join(f"{key} {row[key]}" for key in sizes)
        for column, model in KINDS[profile.kind](row).items():
            if row.get(column):
                seconds = row[column] / (1e3 if column.endswith("_ms") else 1e6)
                yield Measurement(f"{column} at {where}", seconds, costs, model)


def measurements(profile: Profile, name: str, like: Gpu) -> list[Measurement]:
    """`name` is the profile's file."""
    if profile.kind not in KINDS or profile.hardware.backend != "gpu":
        raise ConfigError(
            f"{name} is a profile of `afd bench {profile.kind}` on a {profile.hardware.backend}. "
            f"The planner takes one of {', '.join(KINDS)}, measured on a GPU."
        )
    try:
        found = list(_measurements(profile, like))
        sound = all(x.seconds > 0 and -1 < x.error(Tuning()) < math.inf for x in found)
    except (ArithmeticError, KeyError, TypeError, ValueError):
        sound = False
    if not sound or not profile.rows:
        raise ConfigError(f"{name} has rows that are missing or damaged. Run the benchmark again.")
    if not found:
        raise ConfigError(f"{name} has no row to fit. The planner needs --routing uniform.")
    return found


def fit(
    found: Sequence[Measurement],
    names: Sequence[str] = Tuning._fields,
    start: Tuning = DEFAULT_TUNING,
) -> Tuning:
    """The constants with the least squared error in ratio, by a search along each in turn."""

    def loss(tuning: Tuning) -> float:
        moved = sum(math.log(now / was) ** 2 for now, was in zip(tuning, start, strict=True))
        return sum(math.log1p(x.error(tuning)) ** 2 for x in found) + PULL * moved

    best, least = start, loss(start)
    for factor in (1.5, 1.2, 1.1, 1.05, 1.02, 1.01) * 3:
        for name in names:
            for change in (factor, 1 / factor):
                while (
                    new := loss(x := best._replace(**{name: getattr(best, name) * change}))
                ) < least:
                    best, least = x, new
    return best
