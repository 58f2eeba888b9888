"""The sweep over A:F ratios as an SVG chart."""

from afdserve.plan.layouts import Layout
from afdserve.plan.svg import BLUE, ORANGE, document, rule, text

LEFT, TOP, WIDTH, HEIGHT = 70, 60, 560, 260
SERIES = (("AFD", False, BLUE), ("AFD with overlap", True, ORANGE))


def sweep_svg(title: str, gpus: int, split: list[Layout], plain: list[Layout]) -> str:
    highest = 1.1 * max((layout.tokens_per_gpu_s for layout in split + plain), default=1)

    def at(ffn: float, rate: float) -> tuple[float, float]:
        return LEFT + WIDTH * ffn / gpus, TOP + HEIGHT * (1 - rate / highest)

    parts = [
        text(LEFT, 20, f"{title}: projected tokens/s/GPU", "start"),
        text(LEFT + WIDTH / 2, TOP + HEIGHT + 38, f"FFN ranks, of {gpus} GPUs"),
    ]
    for rate in (highest * fifth / 5 for fifth in range(6)):
        y = at(0, rate)[1]
        parts += [
            rule(LEFT, LEFT + WIDTH, y, 'stroke="#ddd"'),
            text(LEFT - 8, y + 4, f"{rate:.0f}", "end"),
        ]
    for ffn in range(0, gpus + 1, -(-gpus // 8)):
        parts.append(text(at(ffn, 0)[0], TOP + HEIGHT + 18, ffn))
    if plain:
        style = 'stroke="#222" stroke-dasharray="6"'
        parts.append(rule(LEFT, LEFT + WIDTH, at(0, plain[0].tokens_per_gpu_s)[1], style))
        parts.append(text(LEFT + WIDTH, 44, f"dashed: {plain[0].name}", "end"))
    for index, (label, dbo, colour) in enumerate(SERIES):
        best = {x.ffn: x.tokens_per_gpu_s for x in reversed(split) if x.dbo == dbo}
        points = sorted(at(*point) for point in best.items())
        path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="{colour}"/>' for x, y in points]
        parts.append(text(LEFT + 60 * index, 44, label, "start", colour))
    return document(LEFT + WIDTH + 30, TOP + HEIGHT + 50, parts)
