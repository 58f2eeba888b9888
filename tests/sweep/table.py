"""The sweep's table in docs/models.md."""

import re
import textwrap
from collections import Counter
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
START, END = "<!-- Written by the sweep. -->", "<!-- End of the sweep's part. -->"
LONGEST_REASON = 160


def _difference(value):
    return "not run" if value is None else f"{value:.1g}" if value else "0"


def _reason(text):
    """Without paths, advice and long lists."""
    text = re.sub(r"(?<!\w)/\S+", "...", text)
    text = re.sub(r"( Use a GPU| Serve it with plain|: \[).*", "", text)
    return textwrap.shorten(text, LONGEST_REASON, placeholder=" ...").replace("|", "/")


def render(rows):
    """`rows` are the results of `run_case`, each with its architecture's fields and versions."""
    matching = [row for row in rows if row["result"] == "matches"]
    others = sorted((row for row in rows if row not in matching), key=lambda row: row["result"])
    counts = ", ".join(
        f"{n} {result}" for result, n in Counter(r["result"] for r in others).items()
    )
    lines = [
        f"With {' or '.join(sorted({row['versions'] for row in rows}))}, {len(matching)} of "
        f"{len(rows)} architectures match, from {len({row['vllm_file'] for row in matching})} of "
        f"vLLM's model files. The others: {counts or 'none'}.",
        "",
        "| Matches | vLLM's file | FFN tokens | From unsplit | From transformers |",
        "|---|---|---|---|---|",
        *(
            f"| `{row['name']}` | `{row['vllm_file']}` | {row['ffn_tokens']} | "
            f"{_difference(row['difference'])} | {_difference(row.get('from_transformers'))} |"
            for row in matching
        ),
        "",
        "| Architecture | Result | Why |",
        "|---|---|---|",
        *(f"| `{row['name']}` | {row['result']} | {_reason(row['why'])} |" for row in others),
    ]
    return "\n".join(lines)


def write(rows, page=PAGE):
    before, _, rest = page.read_text().partition(START)
    page.write_text(f"{before}{START}\n\n{render(rows)}\n\n{END}{rest.partition(END)[2]}")
