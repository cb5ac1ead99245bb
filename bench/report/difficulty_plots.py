"""`bench difficulty` as pictures."""

import re
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bench.errors import InputError
from bench.hashing import digest
from bench.workflows.difficulty.correlation import Correlation
from bench.workflows.difficulty.study import Difficulty, Measured


def plot_difficulty(found: Difficulty, folder: str | Path) -> list[Path]:
    """Write PNG files whose names start with the model's, and return their paths."""
    figures = {"dd": _by_layers(found), "amplification": _amplification(found)}
    for each in found.correlations:
        if each.points:
            figures[f"adr-{each.attack.partition(':')[0]}-{digest(each.group, each.attack)[:6]}"] = _scatter(each)
    folder, stem = Path(folder).expanduser(), re.sub(r"[^\w.]+", "-", found.model)
    paths = [folder / f"{stem}-{name}.png" for name in figures]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, figure in zip(paths, figures.values(), strict=True):
            figure.suptitle(found.model, parse_math=False)
            figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"Can't write to {folder} ({error.strerror}). Give --plots another folder.") from error
    return paths


def _by_layers(found: Difficulty) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    prefixes, placements = figure.subplots(1, 2, sharey=True)

    def draw(axes: Axes, x: list[int], rows: list[Measured], label: str) -> None:
        low, high = [min(row.by_seed) for row in rows], [max(row.by_seed) for row in rows]
        axes.plot(x, [row.dd for row in rows], marker="o", label="mean over seeds")
        axes.fill_between(x, low, high, alpha=0.2, label="range over seeds")
        axes.axhline(found.dd_all, color="black", linestyle="--", label="everything redrawn")
        axes.axhline(found.dd_none, color="grey", linestyle=":", label="nothing redrawn")
        axes.set_xlabel(label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    draw(prefixes, [len(row.layers) for row in found.prefixes], found.prefixes, "bottom layers redrawn")
    label = "layer redrawn" if found.study.width == 1 else f"first of the {found.study.width} layers redrawn"
    draw(placements, [row.layers[0] for row in found.placements], found.placements, label)
    prefixes.set_ylabel("DD (nats a token)")
    figure.legend(*prefixes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _amplification(found: Difficulty) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels, count = figure.subplots(1, 2), len(found.amplification)
    for number, each in enumerate(found.amplification):
        layers, colour = range(each.layer, each.layer + len(each.change)), colormaps["viridis"](number / count)
        for axes, values in zip(panels, (each.change, each.relative), strict=True):
            axes.semilogy(layers, values, marker=".", color=colour, label=str(each.layer))
    for axes, label in zip(panels, ("Frobenius norm of the change", "change over the output's norm"), strict=True):
        axes.set(xlabel="output of layer", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, title="noise in layer", loc="outside right center", ncols=-(-count // 12), frameon=False)
    return figure


def _scatter(found: Correlation) -> Figure:
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter([point.dd for point in found.points], [point.adr for point in found.points])
    for point in found.points:
        text = point.defenses[0] + (f" (+{len(point.defenses) - 1})" if point.defenses[1:] else "")
        axes.annotate(text, (point.dd, point.adr), (4, 4), textcoords="offset points", size=7, parse_math=False)
    figures = found.reason or f"Pearson {found.pearson:.2f}, Spearman {found.spearman:.2f}"
    axes.set_title(f"{found.attack}, profile {found.profile}: {figures}", size=10, parse_math=False)
    axes.set(xlabel="DD (nats a token)", ylabel="ADR")
    axes.margins(0.15)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
