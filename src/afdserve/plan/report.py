"""A plan's verdict, and what `afd plan` prints for people."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from afdserve.plan.commands import HostCommands
from afdserve.plan.layouts import Layout

CLEAR_WIN = 1.15
"""A smaller lead is within what the projection can be wrong by."""


def worth(layout: Layout) -> float:
    return 1 / layout.cost_per_million if layout.cost_per_million else layout.tokens_per_gpu_s


def verdict(split: Sequence[Layout], plain: Sequence[Layout]) -> tuple[str, Layout | None]:
    """A sentence, and the layout to use. Each list has its best first."""
    if not split and not plain:
        return "Nothing fits. Add GPUs, shorten --context, or raise --tpot-ms.", None
    if not split:
        return "Use plain vLLM: no split layout fits.", plain[0]
    if not plain:
        return "Use AFD: no plain vLLM layout fits.", split[0]
    ratio, unit = worth(split[0]) / worth(plain[0]), "per GPU"
    unit = "for the cost" if plain[0].cost_per_million else unit
    gain = f"{split[0].name} gives {ratio:.2f} times its tokens {unit}"
    if ratio >= CLEAR_WIN:
        return f"AFD beats plain vLLM: {gain}.", split[0]
    return (
        f"{'Plain vLLM wins' if ratio <= 1 else 'Too close to call; use plain vLLM'}: {gain}.",
        plain[0],
    )


def _table(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    """The first column is set to the left. One without any figure is left out."""
    names = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    cells = [names, *([row[name] for name in names] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for line in cells:
        yield "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)])


def _figure(value: float | None, form: str) -> str:
    return format(value, form) if value else "-"


def layout_lines(layouts: Sequence[Layout], step: str) -> Iterator[str]:
    return _table([
        {
            "layout": x.name,
            "tok/s/GPU": f"{x.tokens_per_gpu_s:.0f}",
            "cost/Mtok": _figure(x.cost_per_million, ".3g"),
            step: f"{x.tpot_ms:.1f}",
            "batch": str(x.batch),
            "attn GiB": f"{x.attention_gib:.0f}",
            "FFN GiB": _figure(x.ffn_gib, ".0f"),
            "host GiB": _figure(x.host_gib, ".0f"),
            "bottleneck": x.bottleneck,
            "batch limit": x.batch_limit,
        }
        for x in sorted(layouts, key=worth, reverse=True)
    ])  # fmt: skip


def command_lines(hosts: Sequence[HostCommands]) -> Iterator[str]:
    """Hosts in a row that run the same commands share a heading."""
    for (gpu, commands), alike in itertools.groupby(hosts, key=lambda x: (x.gpu, x.commands)):
        first, *others = (x.host for x in alike)
        if len(hosts) > 1:
            yield f"  # {first}{f' to {others[-1]}, each' if others else ''}: {gpu}"
        yield from (f"  {command}" for command in commands)


def check_lines(result: dict[str, Any]) -> Iterator[str]:
    compared = [point for point in result["points"] if "error" in point]
    if compared:
        yield from _table([
            {
                "point": x["id"],
                "predicted ms": f"{x['predicted']:.1f}",
                "measured ms": f"{x['measured']:.1f}",
                "error": f"{x['error']:+.0%}",
                "set": "fitted" if x["fitted"] else "held out",
                "AFD's gain, predicted": _figure(x.get("predicted_gain"), ".2f"),
                "measured": _figure(x.get("measured_gain"), ".2f"),
            }
            for x in compared
        ])  # fmt: skip
        yield ""
    for name in ("fitted", "held_out", "all"):
        if result[name]:
            yield (
                "{0}: {points} points, median error {median_error:.0%}, {within_30} within 30%"
            ).format(name.replace("_", " ").capitalize(), **result[name])
    yield from (f"Skipped {x['id']}: {x['skipped']}" for x in result["points"] if "skipped" in x)
