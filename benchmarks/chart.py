"""The README's chart: for each workload, latentwatch's rate against the peer's."""

from html import escape

WIDTH, BARS_AT, ROW = 760, 330, 46


def draw(rows, path):
    parts = [f'<rect width="{WIDTH}" height="{ROW * len(rows) + 36}" rx="8" fill="#fff"/>']
    heading = "Records a second on one core, 52 sensors (each pair on its own scale)"
    parts.append(f'<text x="14" y="22" font-weight="600">{heading}</text>')
    for place, (title, ours, peer_name, peer) in enumerate(rows):
        top, longest = 36 + ROW * place, max(ours, peer)
        parts.append(f'<text x="14" y="{top + 22}">{escape(title)}</text>')
        for down, name, rate, colour in (
            (0, "latentwatch", ours, "#1f6fb2"),
            (18, peer_name, peer, "#aab2bc"),
        ):
            length = 220 * rate / longest
            bar = f'x="{BARS_AT}" y="{top + down}" width="{length:.0f}" height="16"'
            label = f'x="{BARS_AT + length + 6:.0f}" y="{top + down + 13}"'
            parts.append(f'<rect {bar} fill="{colour}"/>')
            parts.append(f"<text {label}>{rate / 1000:,.0f}k {escape(name)}</text>")
    size = f'viewBox="0 0 {WIDTH} {ROW * len(rows) + 36}" width="{WIDTH}"'
    style = 'font-family="sans-serif" font-size="13" fill="#1c2430"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    path.write_text("\n".join([head, *parts, "</svg>", ""]))
