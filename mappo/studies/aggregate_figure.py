"""An aggregate as a picture: each number is a mark on the bar of its interval."""

from collections.abc import Mapping
from functools import partial
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mappo.studies.aggregate import STATISTICS, Aggregate, Number
from mappo.studies.figures import COLOURS, file_of
from mappo.studies.plot_style import PlotStyle
from mappo.studies.text import visible


def draw(found: Aggregate, plot: PlotStyle) -> bytes:
    return file_of(partial(figure, found, plot), plot)


def figure(found: Aggregate, plot: PlotStyle) -> Figure:
    methods = list(found.statistics)
    pairs = {f"{a} over {b}": x for (a, b), x in found.pairs().items()}
    names = [
        [fill(visible(x), plot.characters(share), max_lines=3) for x in each]
        for each, share in ((map(found.named, methods), 0.25), (pairs, 0.45))
    ]
    rows = [len(each) * (0.4 + max(x.count("\n") + 1 for x in each)) for each in names]
    heights = [plot.text_height * (rows[0] + 5), plot.text_height * (rows[1] + 3.5)]
    whole = Figure((plot.width, sum(heights)), layout="constrained")
    above, below = whole.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]

    colours = [COLOURS[found.every_method.index(x) % len(COLOURS)] for x in methods]
    columns = above.subplots(1, len(STATISTICS), sharey=True, squeeze=False)[0]
    for axes, (key, title) in zip(columns, STATISTICS.items(), strict=True):
        _draw_bars(axes, {x: row[key] for x, row in found.statistics.items()}, names[0], colours)
        axes.set_title(
            fill(title[0].upper() + title[1:], plot.characters(0.25)), fontsize=plot.font
        )
        axes.xaxis.set_major_locator(MaxNLocator(4 if plot.width > 5 else 2))
    about = f"Normalised {found.measure} {found.title}, across {len(found.tasks)} tasks"
    above.supxlabel(fill(visible(about), plot.characters(0.9)), fontsize=plot.font)

    axes = below.subplots()
    _draw_bars(axes, pairs, names[1], ["#555555"] * len(pairs))
    axes.axvline(0.5, color="#555555", linewidth=0.8, linestyle="--")
    axes.set(xlim=(-0.02, 1.02), xticks=[0, 0.5, 1], xlabel="Probability of improvement")
    return whole


def _draw_bars(
    axes: Any, numbers: Mapping[str, Number], names: list[str], colours: list[str]
) -> None:
    for row, (number, colour) in enumerate(zip(numbers.values(), colours, strict=True)):
        if number.interval:
            low, high = number.interval
            axes.barh(row, high - low, 0.55, low, color=colour, alpha=0.45)
        axes.vlines(number.value, row - 0.275, row + 0.275, color=colour, linewidth=1.6)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0, labelcolor="black")
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
