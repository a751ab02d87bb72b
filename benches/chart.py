"""Draw the README's charts from the tables of docs/performance.md."""

from math import log
from pathlib import Path
from statistics import median

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {
    "Paged": "snugmem, paged pool",
    "Chunked": "snugmem, chunked pool",
    "Expandable segments": "PyTorch, expandable segments",
    "cudaMallocAsync": "cudaMallocAsync",
    "CubeCL 0.11.3": "CubeCL",
    "PyTorch": "PyTorch, default",
}
WIDTH, LEFT, ROW, TOP = 800, 215, 34, 62
PIXELS_PER_PERCENT, MOST_PERCENT = 6, 65
# The swap chart has time on a log scale, from 1 at its bottom.
SWAP_LEFT, SWAP_RIGHT, SWAP_BOTTOM, SWAP_HEIGHT, MOST_TIME = 60, 590, 330, 285, 5
LABEL_HEIGHT = 15
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title, .ours text { font-weight: 600 }
.note { fill: #59636e }
rect { fill: #afb8c1 } .ours rect { fill: #0969da } .back { fill: #ffffff }
circle { fill: #1f2328; fill-opacity: .55 } line { stroke: #d1d9e0 }
polyline { fill: none; stroke: #0969da; stroke-width: 2; stroke-opacity: .7 }
@media (prefers-color-scheme: dark) {
  text, circle { fill: #f0f6fc } .note { fill: #9198a1 } line { stroke: #3d444d }
  rect { fill: #59636e } .ours rect { fill: #4493f8 } .back { fill: #0d1117 }
  polyline { stroke: #4493f8 }
}"""


def read_table(section: str) -> list[dict[str, str]]:
    """The rows of the section's first table."""
    text = (DOCS / "performance.md").read_text().partition(f"## {section}\n")[2]
    table = next(part for part in text.split("\n\n") if part.startswith("|"))
    header, _, *rows = ([it.strip(" *`‡") for it in row.split("|")] for row in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def save(name: str, title: str, height: int, parts: list[str]) -> None:
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}">',
        f'<style>{STYLE}</style><rect class="back" width="100%" height="100%"/>',
        f'<text class="title" x="12" y="24">{title}</text>',
    ]
    (DOCS / name).write_text("\n".join([*head, *parts, "</svg>\n"]))


def x_of(percent: float) -> float:
    return round(LEFT + PIXELS_PER_PERCENT * percent, 1)


def draw_row(y: int, label: str, waste: list[float]) -> str:
    dots = (f'<circle cx="{x_of(it)}" cy="{y}" r="3"/>' for it in waste if it <= MOST_PERCENT)
    return (
        f'<g class="{"ours" if label.startswith("snugmem") else "peer"}">'
        f'<text x="{LEFT - 10}" y="{y + 4}" text-anchor="end">{label}</text>'
        f'<rect x="{LEFT}" y="{y - 9}" width="{x_of(median(waste)) - LEFT:.1f}" height="18"/>'
        f"{''.join(dots)}"
        f'<text x="{WIDTH - 100}" y="{y + 4}" text-anchor="end">{median(waste):.1f}%</text>'
        f'<text x="{WIDTH - 20}" y="{y + 4}" text-anchor="end">{max(waste):.1f}%</text></g>'
    )


def draw_held() -> None:
    rows = read_table("Held memory")
    waste = {label: [100 * (float(row[it]) - 1) for row in rows] for it, label in NAMES.items()}
    bottom = TOP + ROW * len(waste) - ROW // 2
    parts = [
        f'<text class="note" x="{WIDTH - 100}" y="40" text-anchor="end">Median</text>',
        f'<text class="note" x="{WIDTH - 20}" y="40" text-anchor="end">Worst</text>',
    ]
    for percent in range(0, MOST_PERCENT, 10):
        x = x_of(percent)
        parts.append(f'<line x1="{x}" x2="{x}" y1="{TOP - ROW // 2}" y2="{bottom}"/>')
        parts.append(
            f'<text class="note" x="{x}" y="{bottom + 16}" text-anchor="middle">{percent}%</text>'
        )
    parts += [draw_row(TOP + ROW * row, *item) for row, item in enumerate(waste.items())]
    parts.append(
        f'<text class="note" x="{LEFT}" y="{bottom + 42}">A bar is the median, and a dot is one '
        f"job. Jobs over {MOST_PERCENT}% have no dot.</text>"
    )
    save("held.svg", "Memory held beyond what is live, on eight jobs", bottom + 56, parts)


def point(share: float, time: float) -> tuple[int, int]:
    x = SWAP_LEFT + (SWAP_RIGHT - SWAP_LEFT) * (0.9 - share) / 0.4
    return round(x), round(SWAP_BOTTOM - SWAP_HEIGHT * log(time, MOST_TIME))


def draw_swap() -> None:
    *rows, _means = read_table("Swap")
    shares = {float(it.removeprefix("At ")): it for it in rows[0] if it.startswith("At ")}
    parts = []
    for time in (1, 1.5, 2, 3, 4):
        y = point(1, time)[1]
        parts.append(f'<line x1="{SWAP_LEFT}" x2="{SWAP_RIGHT}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text class="note" x="20" y="{y + 4}">{time}&#215;</text>')
    for share in shares:
        place = f'x="{point(share, 1)[0]}" y="{SWAP_BOTTOM + 20}" text-anchor="middle"'
        parts.append(f'<text class="note" {place}>{share:.0%}</text>')
    label_y, smallest = 0, shares[min(shares)]
    for row in sorted(rows, key=lambda row: -float(row[smallest])):
        points = [point(share, float(row[it])) for share, it in shares.items()]
        path = " ".join(f"{x},{y}" for x, y in points)
        label_y = max(points[-1][1] + 4, label_y + LABEL_HEIGHT)
        label = f"{row[smallest]}&#215; {row['Job']}"
        parts.append(f'<polyline points="{path}"/>')
        parts.append(f'<text x="{SWAP_RIGHT + 12}" y="{label_y}">{label}</text>')
    parts.append(
        f'<text class="note" x="{SWAP_LEFT}" y="{SWAP_BOTTOM + 44}">'
        "The card's size, as a share of the job's live peak</text>"
    )
    title = "Time with swap, on an NVIDIA H200"
    save("swap.svg", title, SWAP_BOTTOM + 58, parts)


if __name__ == "__main__":
    draw_held()
    draw_swap()
