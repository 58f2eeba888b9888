"""Draws the manual's chart from a profile of `afd bench experts`.

python -m benchmarks.chart benchmarks/profiles/h200/experts.json > docs/experts.svg
"""

import argparse
from pathlib import Path

from afdserve.plan.profile import read_profile
from afdserve.plan.svg import BLUE, document, rule, text

BARS = (("vllm_us", "vLLM", "#999"), ("ours_us", "afdserve", BLUE), ("floor_us", "floor", "#222"))
TOP, HEIGHT, PANEL, BAR = 70, 190, 370, 13


def chart(profile):
    rows = [row for row in profile.rows if row["routing"] == "uniform"]
    highest = max(row["vllm_us"] for row in rows)
    title = f"µs for a layer of experts: {profile.model}, one {profile.hardware.name}"
    parts = [text(50, 20, title, "start")]
    for at, (_, label, colour) in enumerate(BARS):
        parts.append(text(50 + 70 * at, 42, label, "start", colour))
    for micros in range(0, int(highest) + 1, 200):
        y = TOP + HEIGHT * (1 - micros / highest)
        parts += [rule(50, 50 + 2 * PANEL, y, 'stroke="#ddd"'), text(42, y + 4, micros, "end")]
    for panel, dtype in enumerate(("bf16", "fp8")):
        own, left = [row for row in rows if row["dtype"] == dtype], 55 + panel * PANEL
        parts.append(text(left + PANEL / 2, TOP + HEIGHT + 38, f"tokens, {dtype}"))
        for group, row in enumerate(own):
            x = left + group * (PANEL - 20) / len(own)
            parts.append(text(x + 1.5 * BAR, TOP + HEIGHT + 18, row["tokens"]))
            for at, (column, _, colour) in enumerate(BARS):
                height = HEIGHT * row[column] / highest
                place = f'x="{x + at * BAR:.0f}" y="{TOP + HEIGHT - height:.1f}"'
                parts.append(f'<rect {place} width="{BAR}" height="{height:.1f}" fill="{colour}"/>')
    return document(60 + 2 * PANEL, TOP + HEIGHT + 50, parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path)
    print(chart(read_profile(parser.parse_args().profile)), end="")
