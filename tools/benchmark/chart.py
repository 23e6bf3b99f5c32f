"""Bar charts side by side, as SVG."""

from workers import Spread

LABELS, PANEL, VALUE, ROW, TOP = 170, 220, 50, 28, 62


def draw(panels, highlight, title):
    names = list(next(iter(panels.values())))
    width, height = LABELS + PANEL * len(panels), TOP + ROW * len(names) + 10
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(10, 22, f"{title}: ratios to eager, lower is better", 'font-weight="bold"'),
        *(_text(LABELS - 10, TOP + ROW * row + 15, name, 'text-anchor="end"') for row, name in enumerate(names)),
    ]
    for column, (heading, bars) in enumerate(panels.items()):
        shapes += _panel(LABELS + PANEL * column, heading, bars, highlight)
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">'  # noqa: E501
    return "\n".join([opening, *shapes, "</svg>", ""])


def _panel(left, heading, bars, highlight):
    spreads = {name: bar if isinstance(bar, Spread) else Spread(bar, bar, bar) for name, bar in bars.items()}
    scale = (PANEL - VALUE) / max(spread.high for spread in spreads.values())
    yield _text(left, TOP - 10, heading)
    for row, (name, spread) in enumerate(spreads.items()):
        top, colour = TOP + ROW * row, "#2a78d6" if name == highlight else "#b9bec6"
        low, high = left + spread.low * scale, left + spread.high * scale
        yield f'<rect x="{left}" y="{top}" width="{spread.median * scale:.1f}" height="20" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {top + 10}H{high:.1f}" stroke="black"/>'
        yield _text(high + 5, top + 15, f"{spread.median:.2f}")


def _text(x, y, content, style=""):
    return f'<text x="{x:.1f}" y="{y}" {style}>{content}</text>'
