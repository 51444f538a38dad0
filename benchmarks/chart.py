"""Draw docs/images/benchmark.png from the dense tables in docs/results/cpu.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"

if __name__ == "__main__":
    text = (DOCS / "results" / "cpu.md").read_text("utf-8")
    figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for offset, library in [(-0.2, "NumPy"), (0.2, "JAX")]:
        table = text.split(f"### Dense batches, {library}\n")[1].split("| Geometric")[0]
        rows = [line.split(" | ") for line in re.findall(r"^\| (\d.*)", table, re.M)]
        ratios = [float(row[3].rstrip("x")) for row in rows]
        bars = ax.barh(np.arange(len(rows)) + offset, ratios, 0.4, label=f"manyfit on {library}")
        ax.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    ax.set_yticks(range(len(rows)), [row[0] for row in rows])
    ax.axvline(1, color="0.3", linewidth=1)
    ax.set(xlabel="Speed-up over the fastest other library", ylabel="fits x rows x predictors")
    ax.invert_yaxis()
    ax.margins(0.08, 0.02)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(DOCS / "images" / "benchmark.png", dpi=100)
