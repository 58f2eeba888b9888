"""`afd status` for people."""

from rich import box
from rich.console import Console
from rich.table import Table

from afdserve.status import Status

COLUMNS = {
    "attention": (
        "rank", "host", "pid", "state", "transports", "steps", "graph_steps", "split_steps",
    ),
    "ffn": ("rank", "endpoint", "pid", "state", "shard", "mode", "requests", "batches", "tokens"),
}  # fmt: skip
TITLES = {"attention": "Attention ranks", "ffn": "FFN ranks"}


def _cell(value: object) -> str:
    return "-" if value is None else ", ".join(value) if isinstance(value, list) else str(value)


def print_status(status: Status) -> None:
    console = Console(markup=False, highlight=False)
    for role, columns in COLUMNS.items():
        headers = (column.replace("_", " ") for column in columns)
        table = Table(*headers, title=TITLES[role], title_justify="left", box=box.SIMPLE_HEAD)
        table.collapse_padding, table.show_edge = True, False
        for entry in status.of(role):
            table.add_row(*(_cell(entry[column]) for column in columns))
        if table.rows:
            console.print(table, "")
    for entry in status.of("ffn"):
        if entry["state"] == "down":
            console.print(f"FFN rank {entry['rank']} at {entry['endpoint']}: {entry['problem']}.")
    unserved = ", ".join(map(str, status.unserved_shards))
    console.print(f"Shards not served: {unserved}." if unserved else "Every shard is served.")
