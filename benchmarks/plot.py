#!/usr/bin/env python3
"""Draws SVG plots and prints Markdown tables from the output of `manyworld_bench --json`.

    pip install matplotlib
    build/bin/manyworld_bench --json > results.jsonl
    benchmarks/plot.py results.jsonl --plots docs/plots > tables.md

A case that is not in the file is left out. Of two lines for the same measurement the later one
counts, so a case can be run again and appended. The same file always gives the same bytes.
"""

import argparse
import io
import json
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
except ModuleNotFoundError as missing:
    sys.exit(f"plot.py: {missing}; run: pip install matplotlib")

Key = TypeVar("Key", bound=Hashable)

# The background is transparent, so every colour is a middle tone that shows on white and on black.
INK = "#78808a"
WIDTH_INCHES = 8.4


@dataclass(frozen=True)
class Look:
    name: str
    colour: str
    marker: str
    line: str = "-"


LOOKS = {
    ("manyworld", "shm"): Look("Manyworld", "#2f81f7", "o"),
    ("manyworld", "tcp"): Look("Manyworld", "#2f81f7", "o"),
    ("manyworld", "tls"): Look("Manyworld", "#2f81f7", "o"),
    ("manyworld", "gloo"): Look("Manyworld", "#a371f7", "v", "--"),
    ("mpi", "shm"): Look("Open MPI", "#e0701a", "s"),
    ("mpi", "tcp"): Look("Open MPI", "#e0701a", "s"),
    ("bare", "shm"): Look("Bare ring", "#2a9d78", "D", ":"),
    ("bare", "tcp"): Look("Bare socket", "#2a9d78", "D", ":"),
    ("bare", "tls"): Look("Bare OpenSSL socket", "#2a9d78", "D", ":"),
    ("gloo", "gloo"): Look("Raw Gloo", INK, "^", "--"),
    ("nccl", "nccl"): Look("Raw NCCL", INK, "^", "--"),
}
PEERS = {"mpi": "Open MPI", "gloo": "raw Gloo", "nccl": "raw NCCL", "bare": "bare"}
BASELINES = ("gloo", "nccl")
ROUTES = {"shm": "Shared memory", "tcp": "TCP", "tls": "Encrypted TCP"}
GROWTH = {
    "threads": "Threads",
    "form": "Time to form",
    "idle_cpu": "CPU while idle",
    "memory": "Resident memory",
    "latency": "One busy world's latency",
    "latency_ratio": "Latency over a lone world's",
}


@dataclass(frozen=True)
class Target:
    met: bool
    limit: float | None = None
    peer: str = ""
    times_better: float = 1


@dataclass(frozen=True)
class Result:
    """One line of the input. `value` is a median."""

    case: str
    system: str
    route: str
    size: int
    figure: str
    worlds: int
    unit: str
    value: float
    low: float
    high: float
    higher_is_better: bool
    targets: tuple[Target, ...]

    @property
    def comparison(self) -> tuple[str, int, str, int]:
        return self.case, self.size, self.figure, self.worlds

    @property
    def contender(self) -> tuple[str, str]:
        return self.system, self.route

    @property
    def look(self) -> Look:
        return LOOKS.get(self.contender) or Look(self.system.capitalize(), INK, "o")

    @property
    def name(self) -> str:
        """In Markdown, with the route unless the system has only one."""
        has_routes = self.system not in (*BASELINES, "bare")
        return f"{self.look.name}, `{self.route}`" if has_routes else self.look.name

    @property
    def scale(self) -> str:
        return f"{self.worlds:,} worlds" if self.worlds else format_size(self.size)


def parse(line: str) -> Result:
    fields = json.loads(line)
    return Result(
        case=fields["case"],
        system=fields["system"],
        route=fields["route"],
        size=fields["bytes"],
        figure=fields.get("figure", ""),
        worlds=fields.get("worlds", 0),
        unit=" ".join("µs" if word == "us" else word for word in fields["unit"].split()),
        value=fields["value"],
        low=fields["min"],
        high=fields["max"],
        higher_is_better=fields["higher_is_better"],
        targets=tuple(Target(**target) for target in fields["targets"]),
    )


def read(path: Path) -> list[Result]:
    latest = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        if not line.strip():
            continue
        try:
            result = parse(line)
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path}:{number}: not a line of manyworld_bench --json: {error!r}")
        # Several cases share the name `serving`, and differ in their unit.
        latest[result.comparison, result.contender, result.unit] = result
    if not latest:
        sys.exit(f"{path} is empty; fill it with manyworld_bench --json")
    return list(latest.values())


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def ratio_to(system: str, result: Result, results: Iterable[Result]) -> float | None:
    """The result over that of `system`: on the same route, unless that is a baseline."""
    for peer in results:
        comparable = system in BASELINES or peer.route == result.route
        if (
            peer.system == system
            and peer.comparison == result.comparison
            and comparable
            and peer.value
        ):
            return result.value / peer.value
    return None


def format_size(size: int) -> str:
    for name, unit in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def format_number(value: float) -> str:
    """Three significant digits, or four from 1,000 up. A whole number gets no decimals."""
    rounded = float(f"{value:.{3 if abs(value) < 1000 else 4}g}")
    whole = value == round(value)
    decimals = 0 if whole else max(0, 2 - math.floor(math.log10(abs(rounded))))
    return f"{rounded:,.{decimals}f}"


def format_short(value: float) -> str:
    suffix, unit = (" M", 1e6) if value >= 1e6 else (" k", 1e3) if value >= 1e3 else ("", 1)
    return f"{float(f'{value / unit:.3g}'):g}{suffix}"


# Tables


def markdown(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def describe_target(target: Target, result: Result) -> str:
    """As a bound on the result, or on its ratio to the peer's."""
    if target.limit is not None:
        bound = f"{target.limit:,g} {result.unit}"
    else:
        ratio = target.times_better if result.higher_is_better else 1 / target.times_better
        bound = f"{ratio:.3g} of {PEERS.get(target.peer, target.peer)}"
    side = "at least" if result.higher_is_better else "at most"
    return f"{side} {bound}: {'met' if target.met else '**missed**'}"


def describe_targets(result: Result) -> str:
    return "; ".join(describe_target(target, result) for target in result.targets)


def figures_table(case: str, results: list[Result]) -> str:
    scales = list(grouped(sorted(results, key=lambda r: (r.worlds, r.size)), lambda r: r.scale))
    one_unit = len({(result.figure, result.unit) for result in results}) == 1
    rows = []
    for (figure, unit), same in grouped(results, lambda r: (r.figure, r.unit)).items():
        quantity = [] if one_unit else [f"`{figure}`, {unit}" if figure else unit]
        for name, row in grouped(same, lambda r: r.name).items():
            cells = {result.scale: format_number(result.value) for result in row}
            rows.append([*quantity, name, *(cells.get(scale, "") for scale in scales)])
    if one_unit:
        return markdown(f"`{case}`, {results[0].unit}", ["System", *scales], rows)
    return markdown(f"`{case}`", ["Figure", "System", *scales], rows)


def ratios_table(results: list[Result]) -> str | None:
    peers = [system for system in PEERS if any(result.system == system for result in results)]
    rows = []
    for result in results:
        ratios = [ratio_to(system, result, results) for system in peers]
        if result.system == "manyworld" and any(ratios):
            cells = [format_number(ratio) if ratio else "" for ratio in ratios]
            where = [f"`{result.case}`", result.scale, f"`{result.route}`"]
            rows.append([*where, *cells, describe_targets(result)])
    heading = ["Case", "Size", "Route", *(f"Over {PEERS[system]}" for system in peers), "Target"]
    title = "Manyworld's median over each peer's: lower is better, except for a rate"
    return markdown(title, heading, rows) if rows else None


def limits_table(results: list[Result]) -> str | None:
    rows = [
        [
            f"`{result.case}`" + (f", `{result.figure}`" if result.figure else ""),
            result.scale,
            f"`{result.route}`",
            format_number(result.value),
            describe_targets(result),
        ]
        for result in results
        if any(target.limit is not None for target in result.targets)
    ]
    heading = ["Case", "Size", "Route", "Median", "Target"]
    return markdown("Targets without a peer", heading, rows) if rows else None


def tables(results: list[Result]) -> str:
    by_case = [figures_table(*case) for case in grouped(results, lambda r: r.case).items()]
    return "\n".join(filter(None, [*by_case, ratios_table(results), limits_table(results)]))


# Plots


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
            label = first.look.name if first.route == route else first.name.replace("`", "")
            draw_line(column[0], [(r.size, r.value) for r in line], first.look, label)
            ratios = [(r.size, ratio) for r in line if (ratio := ratio_to("mpi", r, results))]
            if ratios:
                draw_line(column[1], ratios, first.look, label)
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
    """A panel per size, and in it a row per contender: its median, and the range of its samples."""
    sizes = grouped(results, lambda r: r.size)
    order = [*ROUTES, "gloo"]
    figure = new_figure(0.9 + 0.27 * max(map(len, sizes.values())))
    panels = figure.subplots(1, len(sizes), squeeze=False)[0]
    for axes, rows in zip(panels, sizes.values(), strict=True):
        rows.sort(key=lambda r: order.index(r.route) if r.route in order else len(order))
        for y, result in enumerate(rows):
            colour = result.look.colour
            axes.plot([result.low, result.high], [y, y], color=colour, alpha=0.45, linewidth=3)
            axes.plot(result.value, y, color=colour, marker=result.look.marker, markersize=6)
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
        axes.set_xlim(low / spread**0.08, high * spread ** (0.14 * len(sizes)))
        label_logarithmic(axes.xaxis)
    return figure


def plot_growth(results: list[Result]) -> Figure:
    """A panel per figure, from zero, so that no growth looks flat."""
    looks = {
        "shm": Look("shm", "#2f81f7", "o"),
        "tcp": Look("tcp", "#e0701a", "x", "--"),
        "tls": Look("tls", "#a371f7", "v", "--"),
    }
    figures = grouped(results, lambda r: r.figure)
    names = [name for name in GROWTH if name in figures]
    figure = new_figure(4.8)
    legend = {}
    for place, name in enumerate(names, start=1):
        axes, same = figure.add_subplot(2, 3, place), figures[name]
        for route, line in grouped(same, lambda r: r.route).items():
            look = looks.get(route) or line[0].look
            draw_line(axes, [(r.worlds, r.value) for r in line], look, route)
        plain = [r for r in same if r.route != "tls"]  # It has longer to form.
        limits = [(r.worlds, t.limit) for r in plain for t in r.targets if t.limit is not None]
        if limits:
            draw_line(axes, set(limits), Look("target", INK, "_", ":"), "target")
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
    arguments = parser.parse_args()
    try:
        results = read(arguments.results)
        if arguments.plots:
            save_plots(results, arguments.plots)
    except OSError as error:
        sys.exit(f"plot.py: {error}")
    print(tables(results), end="")


if __name__ == "__main__":
    main()
