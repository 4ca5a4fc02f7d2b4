"""The README's chart: how many times faster than each peer."""

from html import escape
from pathlib import Path


def draw(path, title, bars):
    """`bars` holds (label, peer, ratio)."""
    left, unit, height = 270, 380 / max(ratio for *_, ratio in bars), 70 + 26 * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (label, peer, ratio) in enumerate(bars):
        y, colour = 38 + 26 * row, "#2f6f9f" if peer == "llama.cpp" else "#b5651d"
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{left + ratio * unit + 6:.0f}" y="{y + 14}">{ratio:.1f}× {peer}</text>',
        ]
    x = f"{left + unit:.0f}"
    parts += [
        f'<line x1="{x}" x2="{x}" y1="32" y2="{height - 30}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{x}" y="{height - 14}" text-anchor="middle">the peer</text></svg>\n',
    ]
    Path(path).write_text("\n".join(parts))
