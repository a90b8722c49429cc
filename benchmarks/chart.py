"""Draws the scores of the workloads that ran."""

from __future__ import annotations

from collections.abc import Mapping

from matplotlib import pyplot
from workloads import GROUPS, SECOND, SMALL


def draw(scores: Mapping[str, float], file: str) -> None:
    with pyplot.rc_context({"svg.fonttype": "none", "font.size": 10}):
        figure, axes = pyplot.subplots(figsize=(7, 0.8 + 0.21 * len(scores)), layout="constrained")
        for group, members in (GROUPS | {"second": SECOND, "small": SMALL}).items():
            if not (names := [name for name in members if name in scores]):
                continue
            bars = axes.barh(names, [scores[name] - 1 for name in names], left=1, label=group)
            axes.bar_label(bars, [f"{scores[name]:.1f}" for name in names], padding=3)
        axes.axvline(1, color="black", linewidth=1)
        # The margins leave room for the labels at the ends of the bars.
        low, high = min(*scores.values(), 1) / 1.4, max(scores.values()) * 1.4
        axes.set(xscale="log", xlim=(low, high), ylim=(len(scores) - 0.4, -0.6))
        axes.set_xlabel("Times as fast as the fastest of PyTorch, torch.compile and jax.jit")
        ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50) if low < tick < high]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
        figure.savefig(file, metadata={"Date": None})
