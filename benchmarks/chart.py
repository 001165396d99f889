"""Draw the README's chart from what `step.py --json` wrote: python benchmarks/chart.py FILE OUT.svg"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "shm": ("fsdp_flat, shm", "#0b6e4f"),
    "p2p": ("fsdp_flat, p2p", "#58a98c"),
    "fsdp1": ("FSDP1", "#8d99ae"),
    "fsdp2": ("FSDP2", "#8d99ae"),
    "floor": ("no communication", "#d5dae3"),
}


def main() -> None:
    source, target = sys.argv[1:]
    models = json.loads(Path(source).read_text())["models"]
    figure, panels = plt.subplots(
        1, len(models), figsize=(10, 2.4), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (model, results) in zip(panels[0], models.items(), strict=True):
        medians = {name: statistics.median(result["ms"]) for name, result in results.items()}
        medians["fsdp1"] = min(medians["fsdp1"], medians["fsdp1-orig"])
        labels, colours = zip(*BARS.values(), strict=True)
        bars = panel.barh(labels, [medians[name] for name in BARS], color=colours)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=model, xlabel="ms a step", xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main()
