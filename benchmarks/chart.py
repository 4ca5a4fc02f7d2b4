"""Draws the README's chart from the first table of docs/performance.md, so that they agree."""

from html import escape
from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PEERS = ("ik_llama.cpp", "llama.cpp", "OpenVINO")
LABELS, PANEL, BAR, LINE = 280, 290, 150, 24
"""Widths and a height, in pixels."""


def first_table():
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("|"))
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines[start:])
    )
    return [dict(zip(heading, row, strict=True)) for row in rows]


def beside_the_fastest(row, phase):
    """Our ratio, and that peer's name. A cell holds `prefill / decode`."""
    rates = {
        name: float(row[name].split("/")[phase].replace(",", ""))
        for name in ("lastword", *PEERS)
        if row[name]
    }
    ours, fastest = rates.pop("lastword"), max(rates, key=rates.get)
    return ours / rates[fastest], fastest


def text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y}"{more}>{escape(words)}</text>'


def chart(rows):
    panels = [[beside_the_fastest(row, phase) for row in rows] for phase in (0, 1)]
    unit, bottom = BAR / max(ratio for bars in panels for ratio, _ in bars), 34 + LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + 2 * PANEL}"'
        f' height="{bottom + 28}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, row in enumerate(rows):
        label = f"{row['Model']} ({row['Processor']})"
        parts.append(text(LABELS - 8, 48 + LINE * index, label, ' text-anchor="end"'))
    for phase, (title, bars) in enumerate(zip(("Prefill", "Decode"), panels, strict=True)):
        left = LABELS + PANEL * phase
        parts.append(text(left, 22, title, ' font-weight="bold"'))
        for index, (ratio, peer) in enumerate(bars):
            y, colour = 34 + LINE * index, "#2f6f9f" if ratio >= 1 else "#b5651d"
            parts += [
                f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="18" fill="{colour}"/>',
                text(left + max(ratio, 1) * unit + 6, y + 14, f"{ratio:.2f}× {peer}"),
            ]
        parts += [
            f'<path d="M{left + unit:.0f} 28V{bottom}" stroke="#222" stroke-dasharray="3"/>',
            text(left + unit, bottom + 16, "the fastest peer", ' text-anchor="middle"'),
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(first_table()), encoding="utf-8")
