"""Draws speed against error from the `compiled` suite.

bitlathe bench compiled --json | python scripts/draw_chart.py docs/speed-and-error.svg
"""

import json
import sys
from statistics import median

import matplotlib.pyplot as plt

OURS, THEIRS = "#c2410c", "#475569"


def error_of(entry):
    figures = entry["figures"]
    return figures["error"] if "error" in figures else figures["kl"]


def draw(axes, result):
    _, *entries = (entry for entry in result["entries"] if "not compiled" not in entry["name"])
    middle = median(entry["ratio"] for entry in entries)
    for entry in entries:
        colour = OURS if entry["name"].startswith("bitlathe") else THEIRS
        point = error_of(entry), entry["ratio"]
        axes.plot(*point, "o", color=colour)
        lift = 7 if entry["ratio"] >= middle else -13  # neighbours' labels would meet
        place = {"xytext": (0, lift), "textcoords": "offset points", "ha": "center"}
        axes.annotate(entry["name"], point, color=colour, fontsize=8, **place)
    errors = [error_of(entry) for entry in entries]
    axes.set(
        xscale="log",
        xlim=(min(errors) / 8, max(errors) * 8),
        ylim=(0, 1.2 * max(entry["ratio"] for entry in entries)),
        xlabel="error from f32" if "error" in entries[0]["figures"] else "KL from f32",
        ylabel="speed over PyTorch f32",
    )
    axes.set_title(result["work"].split("/")[-1], fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def main(path):
    measured = json.load(sys.stdin)
    results = [
        result for result in measured["results"] if any(e["figures"] for e in result["entries"])
    ]
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "bitlathe"})
    figure, grid = plt.subplots(-(-len(results) // 3), 3, figsize=(13, 6), layout="constrained")
    for axes, result in zip(grid.flat, results, strict=False):
        draw(axes, result)
    for axes in grid.flat[len(results) :]:
        axes.axis("off")
    machine = "{threads} threads of {processor}, {target}".format_map(measured["machine"])
    figure.suptitle(f"Up is faster, left is more accurate ({machine})")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
