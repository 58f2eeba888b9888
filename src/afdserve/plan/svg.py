"""The few SVG elements that charts need."""

from xml.sax.saxutils import escape

BLUE, ORANGE = "#0072b2", "#d55e00"


def text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "#222") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(str(words))}</text>'


def rule(left: float, right: float, y: float, style: str) -> str:
    return f'<line x1="{left:.0f}" x2="{right:.0f}" y1="{y:.0f}" y2="{y:.0f}" {style}/>'


def document(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )
