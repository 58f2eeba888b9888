"""`afd status` for people."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NoReturn

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from afdserve.exchange.control.fields import printable
from afdserve.monitor.status import Entry, Status

COLUMNS = {
    "attention": (
        "rank", "tenant", "host", "pid", "state", "transports", "steps", "graph_steps",
        "split_steps",
    ),
    "ffn": ("rank", "endpoint", "pid", "state", "shard", "mode", "requests", "batches", "tokens"),
    "tenant": ("tenant", "lanes", "requests", "tokens", "compute_seconds", "answer_seconds"),
}  # fmt: skip
TITLES = {"attention": "Attention ranks", "ffn": "FFN ranks", "tenant": "Tenants"}
WINDOW_S = 1.0
"""The time over which the slow side is judged."""


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    text = "-" if value is None else ", ".join(value) if isinstance(value, list) else str(value)
    return printable(text)


def _tenants(status: Status) -> list[Entry]:
    """Each one's figures, summed over the FFN ranks."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for entry in status.of("ffn"):
        for name, usage in entry.get("tenants", {}).items():
            totals[name].update(usage)
    return [{"tenant": name, **totals[name]} for name in sorted(totals)]


def slow_side(status: Status, earlier: Status) -> str:
    """Compares the two halves of a layer's round trip, since `earlier`."""
    before = {(entry["endpoint"], entry["pid"]): entry for entry in earlier.of("ffn")}

    def gained(entry: Entry, field: str) -> float:
        was = before.get((entry["endpoint"], entry["pid"]), {})
        return float(entry.get(field, 0) - was.get(field, 0))

    busy = [entry for entry in status.of("ffn") if gained(entry, "requests") > 0]
    if not busy:
        return "No traffic."
    slowest = max(busy, key=lambda e: gained(e, "answer_seconds") / gained(e, "requests"))
    experts, attention = (
        1e3 * gained(slowest, field) / gained(slowest, "requests")
        for field in ("answer_seconds", "attention_seconds")
    )
    side = f"FFN rank {slowest['rank']}" if experts > attention else "attention"
    return (
        f"Slow side: {side}. A layer spends {experts:.2f} ms with the experts and "
        f"{attention:.2f} ms in attention and transit."
    )


def _picks(entry: Entry) -> str:
    counts = {kind: entry[f"{kind}_picks"] for kind in ("resident", "fetched", "sent")}
    shares = ", ".join(f"{n / sum(counts.values()):.0%} {kind}" for kind, n in counts.items())
    return f"Picks of attention rank {entry['rank']}: {shares}."


def render(status: Status, earlier: Status) -> Group:
    parts: list[Table | Text] = []
    for role, columns in COLUMNS.items():
        headers = (column.replace("_", " ") for column in columns)
        table = Table(*headers, title=TITLES[role], title_justify="left", box=box.SIMPLE_HEAD)
        for column in table.columns:
            column.overflow = "fold"
        table.collapse_padding, table.show_edge = True, False
        for entry in _tenants(status) if role == "tenant" else status.of(role):
            table.add_row(*(Text(_cell(entry[column])) for column in columns))
        if table.rows:
            parts += [table, Text()]
    lines = [_picks(entry) for entry in status.of("attention") if entry["resident_picks"]]
    lines += [
        f"FFN rank {entry['rank']} at {entry['endpoint']}: {entry['problem']}."
        for entry in status.of("ffn")
        if entry["state"] == "down"
    ]
    lines += status.explain() or ["Every shard is served."]
    lines.append(slow_side(status, earlier))
    return Group(*parts, *(Text(printable(line)) for line in lines))


def print_status(status: Status, earlier: Status | None = None) -> None:
    Console().print(render(status, earlier or status))


def watch_status(read: Callable[[], Status]) -> NoReturn:
    status = read()
    with Live(auto_refresh=False) as live:
        while True:
            time.sleep(WINDOW_S)
            earlier, status = status, read()
            live.update(render(status, earlier), refresh=True)
