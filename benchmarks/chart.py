"""Plot docs/speed.png from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def ratio(cell):
    found = re.search(r"([\d.]+)×", cell)
    return found and float(found[1])


def main():
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for index, model in enumerate(header[2:]):
        bars = [(place + (index - 1) * 0.27, ratio(row[2 + index])) for place, row in enumerate(rows)]
        drawn = axes.barh(*zip(*(bar for bar in bars if bar[1]), strict=True), height=0.25, label=model)
        axes.bar_label(drawn, fmt="%.2f×", label_type="center", color="white", fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row[0]}\nagainst {row[1]}".replace("`", "") for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast")
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
