"""Draw the chart of docs/schemes.md from the figures of the `schemes` suite. Needs matplotlib.

bitlathe bench schemes --json | python scripts/draw_size_against_kl.py docs/size-against-kl.svg
"""

import json
import sys

from matplotlib.figure import Figure

(result,) = json.load(sys.stdin)["results"]
families = {}
for entry in result["entries"][1:]:  # the first is the float model
    family, _, label = entry["name"].partition(": ")
    families.setdefault(family, {})[label] = entry["value"], entry["figures"]["kl"]

figure = Figure(figsize=(8, 5), layout="constrained")
axes = figure.add_subplot(xlabel="size, MB", ylabel="KL from the float model", yscale="log")
for family, points in families.items():
    (line,) = axes.plot(*zip(*sorted(points.values()), strict=True), "o-", label=family)
    for label, point in points.items():
        axes.annotate(label, point, (5, 4), textcoords="offset points", size=8, c=line.get_color())
axes.grid(alpha=0.3, which="both")
axes.margins(x=0.08)  # room for the last label
axes.legend()
figure.savefig(sys.argv[1])
