#!/usr/bin/env python3
"""Draws the plots and prints the tables of docs/performance.md from `manyworld_bench --json`.

    pip install matplotlib
    build/bin/manyworld_bench --json > results.jsonl
    benchmarks/plot.py results.jsonl --plots docs/plots > tables.md

A case that is not in the file is left out. Of two lines for the same measurement the later one
counts, so a case can be run again and appended. The same file always gives the same bytes.
"""

import argparse
import io
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from results import Result, format_number, format_size, grouped, read
from tables import every_table, manual_tables

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
except ModuleNotFoundError as missing:
    sys.exit(f"plot.py: {missing}; run: pip install matplotlib")

# The background is transparent, so every colour is a middle tone that shows on white and on black.
INK = "#78808a"
WIDTH_INCHES = 8.4


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str
    line: str = "-"


LOOKS = {
    ("manyworld", "shm"): Look("#2f81f7", "o"),
    ("manyworld", "tcp"): Look("#2f81f7", "o"),
    ("manyworld", "tls"): Look("#2f81f7", "o"),
    ("manyworld", "gloo"): Look("#a371f7", "v", "--"),
    ("recv_any", "shm"): Look("#2f81f7", "x"),
    ("recv_any", "tcp"): Look("#2f81f7", "x"),
    ("mpi", "shm"): Look("#e0701a", "s"),
    ("mpi", "tcp"): Look("#e0701a", "s"),
    ("bare", "shm"): Look("#2a9d78", "D", ":"),
    ("bare", "tcp"): Look("#2a9d78", "D", ":"),
    ("bare", "tls"): Look("#2a9d78", "D", ":"),
    ("gloo", "gloo"): Look(INK, "^", "--"),
    ("nccl", "nccl"): Look(INK, "^", "--"),
}
ROUTES = {"shm": "Shared memory", "tcp": "TCP", "tls": "Encrypted TCP"}
GROWTH = {
    "threads": "Threads",
    "form_each": "Time to form",
    "idle_cpu": "CPU while idle",
    "memory": "Resident memory",
    "loss_threads": "Threads when all are lost",
    "latency_ratio": "Latency over a lone world's",
}


def look_of(result: Result) -> Look:
    return LOOKS.get(result.contender) or Look(INK, "o")


def format_short(value: float) -> str:
    suffix, unit = (" M", 1e6) if value >= 1e6 else (" k", 1e3) if value >= 1e3 else ("", 1)
    return f"{float(f'{value / unit:.3g}'):g}{suffix}"


def set_style() -> None:
    matplotlib.rcdefaults()
    matplotlib.rcParams.update(
        {
            "axes.edgecolor": INK,
            "axes.grid": True,
            "axes.labelcolor": INK,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 10,
            "axes.titleweight": "bold",
            "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
            "font.size": 9,
            "grid.alpha": 0.2,
            "grid.color": INK,
            "legend.frameon": False,
            "lines.markersize": 4.5,
            "svg.fonttype": "none",
            "svg.hashsalt": "manyworld",
            "text.color": INK,
            "xtick.color": INK,
            "ytick.color": INK,
        }
    )


def new_figure(height_inches: float) -> Figure:
    return Figure(figsize=(WIDTH_INCHES, height_inches), layout="constrained")


def label_logarithmic(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 200 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_short(value)))
    axis.set_minor_locator(NullLocator())


def set_scale_ticks(axes: Axes, ticks: dict[int, str]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_locator(NullLocator())


def draw_line(axes: Axes, points: Iterable[tuple[int, float]], look: Look, label: str) -> None:
    xs, ys = zip(*sorted(points), strict=True)
    axes.plot(xs, ys, color=look.colour, marker=look.marker, linestyle=look.line, label=label)


def plot_latency(results: list[Result]) -> Figure:
    """A column per route. The lower row shows the differences that five decades would hide."""
    routes = [route for route in ROUTES if any(r.route == route for r in results)] or ["tcp"]
    relative = any(result.system == "mpi" for result in results)
    figure = new_figure(6 if relative else 3.4)
    grid = figure.subplots(1 + relative, len(routes), squeeze=False)
    for column, route in zip(grid.T, routes, strict=True):
        shown = [
            result
            for result in results
            if result.route == route
            or result.system == "gloo"
            or (result.route == "gloo" and route == "tcp")
        ]
        for line in grouped(shown, lambda r: r.contender).values():
            first = line[0]
            label = (first.label if first.route == route else first.name).replace("`", "")
            draw_line(column[0], [(r.size, r.value) for r in line], look_of(first), label)
            ratios = [(r.size, ratio.value) for r in line if (ratio := r.ratio_to("mpi"))]
            if first.system == "mpi":
                ratios = [(r.size, 1) for r in line]
            if ratios:
                draw_line(column[1], ratios, look_of(first), label)
        column[0].set_title(ROUTES[route])
        column[0].legend(loc="upper left")
        names = ("Half a round trip, µs", "Time over Open MPI's")
        for axes, name in zip(column, names, strict=False):
            set_scale_ticks(axes, {result.size: format_size(result.size) for result in shown})
            axes.set_ylabel(name)
            axes.set_yscale("log")
            label_logarithmic(axes.yaxis)
    return figure


def plot_medians(results: list[Result]) -> Figure:
    """A panel per scale, and in it a row per contender: its median and its range."""
    sizes = grouped(results, lambda r: r.scale)
    order = [*ROUTES, "gloo"]
    columns = min(2, len(sizes))
    heights = [0.9 + 0.27 * len(rows) for rows in sizes.values()][::columns]
    figure = new_figure(sum(heights))
    panels = figure.subplots(len(heights), columns, squeeze=False, height_ratios=heights).flat
    for axes, rows in zip(panels, sizes.values(), strict=False):
        rows.sort(key=lambda r: order.index(r.route) if r.route in order else len(order))
        for y, result in enumerate(rows):
            colour = look_of(result).colour
            axes.plot([result.low, result.high], [y, y], color=colour, alpha=0.45, linewidth=3)
            axes.plot(result.value, y, color=colour, marker=look_of(result).marker, markersize=6)
            short = result.higher_is_better
            text = format_short(result.value) if short else format_number(result.value)
            axes.annotate(text, (result.high, y), (7, 0), textcoords="offset points", va="center")
        first = rows[0]
        axes.set_title(f"{first.case}, {first.scale}")
        axes.set_xlabel(
            f"{first.unit} ({'higher' if first.higher_is_better else 'lower'} is better)"
        )
        axes.set_yticks(range(len(rows)), [result.name.replace("`", "") for result in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.grid(visible=False, axis="y")
        axes.set_xscale("log")
        low, high = min(result.low for result in rows), max(result.high for result in rows)
        spread = max(high / low, 2)
        axes.set_xlim(low / spread**0.08, high * spread ** (0.14 * columns))
        label_logarithmic(axes.xaxis)
    return figure


def plot_growth(results: list[Result]) -> Figure:
    """A panel per figure, from zero, so that no growth looks flat."""
    looks = {
        "shm": Look("#2f81f7", "o"),
        "tcp": Look("#e0701a", "x", "--"),
        "tls": Look("#a371f7", "v", "--"),
    }
    figures = grouped(results, lambda r: r.figure)
    names = [name for name in GROWTH if name in figures]
    figure = new_figure(4.8)
    legend = {}
    for place, name in enumerate(names, start=1):
        axes, same = figure.add_subplot(2, 3, place), figures[name]
        for route, line in grouped(same, lambda r: r.route).items():
            look = looks.get(route) or look_of(line[0])
            draw_line(axes, [(r.worlds, r.value) for r in line], look, route)
        plain = [r for r in same if r.route != "tls"]  # It has longer to form.
        limits = [(r.worlds, t.limit) for r in plain for t in r.targets if t.limit is not None]
        if limits:
            draw_line(axes, set(limits), Look(INK, "_", ":"), "target")
        set_scale_ticks(axes, {result.worlds: f"{result.worlds:,}" for result in same})
        axes.set(title=GROWTH[name], xlabel="worlds", ylabel=same[0].unit)
        axes.set_ylim(min(0, axes.dataLim.y0), 1.15 * axes.dataLim.y1 or 1)
        legend.update({str(drawn.get_label()): drawn for drawn in axes.lines})
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    return figure


PLOTS = {
    "latency": plot_latency,
    "rate": plot_medians,
    "all_reduce": plot_medians,
    "worlds": plot_growth,
}


def as_svg(figure: Figure) -> str:
    """With no date, no indentation, and coordinates to a hundredth of a point."""
    text = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    rounded = re.sub(r"(\.\d\d)\d+(?=[^<>]*>)", r"\1", text.getvalue())
    return re.sub(r" *\n *", " ", rounded).replace("> <", ">\n<").strip() + "\n"


def save_plots(results: list[Result], folder: Path) -> None:
    set_style()
    folder.mkdir(parents=True, exist_ok=True)
    on_cpu = [result for result in results if result.route in (*ROUTES, "gloo")]
    for case, same in grouped(on_cpu, lambda r: r.case).items():
        if case in PLOTS:
            path = folder / f"{case}.svg"
            path.write_text(as_svg(PLOTS[case](same)), encoding="utf-8")
            print(f"Wrote {path}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="the output of manyworld_bench --json")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="write CASE.svg there")
    parser.add_argument("--all", action="store_true", help="print every figure, of any case")
    arguments = parser.parse_args()
    try:
        results = read(arguments.results)
        if arguments.plots:
            save_plots(results, arguments.plots)
    except OSError as error:
        sys.exit(f"plot.py: {error}")
    print((every_table if arguments.all else manual_tables)(results), end="")


if __name__ == "__main__":
    main()
