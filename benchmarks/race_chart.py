"""Draws the README's chart of the race on one GPU.

python -m benchmarks.race_chart benchmarks/race.json > docs/race.svg
"""

import argparse
import json
from pathlib import Path

from afdserve.plan.svg import BLUE, document, text

MEASURES = ("Step at batch 1", "Step at batch 8", "First token after 512", "After 4096")
LEFT, PANEL, LONGEST, ROW = 150, 170, 115, 22


def chart(race):
    """Each run gives an engine's ms for the `MEASURES`, in that order."""
    parts, y = [text(10, 20, race["title"], "start")], 30
    for title, engines in race["runs"].items():
        y += ROW + 6
        parts.append(text(10, y, title, "start"))
        y += ROW
        for at, measure in enumerate(MEASURES):
            parts.append(text(LEFT + at * PANEL, y, measure, "start", "#666"))
        for engine, times in engines.items():
            y += ROW
            colour = BLUE if engine == "afdserve" else "#999"
            parts.append(text(LEFT - 10, y, engine, "end"))
            for at, ms in enumerate(times):
                x, width = LEFT + at * PANEL, LONGEST * ms / max(t[at] for t in engines.values())
                size = f'width="{width:.1f}" height="16"'
                parts.append(f'<rect x="{x}" y="{y - 13}" {size} fill="{colour}"/>')
                parts.append(text(x + width + 5, y, ms, "start"))
    return document(LEFT + len(MEASURES) * PANEL, y + 15, parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", type=Path)
    print(chart(json.loads(parser.parse_args().race.read_text())), end="")
