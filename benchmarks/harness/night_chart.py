"""The chart of sharing/night, from the figures that it saves."""

from pathlib import Path
from typing import Any

_COLOURS, _INK = ("#8C959F", "#0072B2"), "#24292F"


def draw(figures: dict[str, Any], path: Path) -> None:
    """The background is white and opaque, so that the text can be read on a dark page too."""
    from matplotlib.figure import Figure

    batches, alone = (figures["safe"], figures["auto"]), figures["alone"]["slowest"]
    figure = Figure(figsize=(8, 2.7), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
    pages, latency = figure.subplots(1, 2, sharey=True)
    names = (f"One safe cap of {figures['safe_cap']} GiB,\ntime slices", "auto, --mps and\na priority")
    for axes, title, values, form in (
        (
            pages,
            "The batch: pages an hour\n(more is better)",
            [b["pages_an_hour"] for b in batches],
            "{:,.0f}",
        ),
        (
            latency,
            "The urgent worker: time to answer\n(99th percentile; less is better)",
            [b["worker"]["slowest"] for b in batches],
            "{:.1f} ms",
        ),
    ):
        bars = axes.barh(names, values, height=0.6, color=_COLOURS)
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, list(map(form.format, values)), padding=5, color=_INK, bbox=box)
        axes.set_title(title, loc="left", fontsize="medium", color=_INK)
        axes.set(xticks=[], ylim=(1.85, -0.5))
        axes.margins(x=0.3)
        axes.tick_params(left=False, labelcolor=_INK)
        axes.spines[:].set_visible(False)
    latency.vlines(alone, -0.45, 1.5, color=_INK, linestyle="--", linewidth=1)
    latency.text(alone, 1.55, f"alone: {alone:.1f} ms", ha="center", va="top", fontsize="small", color=_INK)
    figure.supxlabel(
        f"{figures['card']}; {figures['documents']} documents with {figures['pages']:,} pages, "
        f"in {figures['room']} GiB, at most {figures['width']} at once",
        fontsize="small",
        color=_INK,
    )
    figure.savefig(path, dpi=110)
