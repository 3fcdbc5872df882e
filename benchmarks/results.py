"""Reads the output of `manyworld_bench --json`, and formats its numbers."""

import json
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

NAMES = {
    ("bare", "shm"): "Bare ring",
    ("bare", "tcp"): "Bare socket",
    ("bare", "tls"): "Bare OpenSSL socket",
    ("bare", "network"): "Plain socket",
    ("gloo", "gloo"): "Raw Gloo",
    ("nccl", "nccl"): "Raw NCCL",
}
SYSTEMS = {"manyworld": "Manyworld", "recv_any": "Manyworld by `recv_any`", "mpi": "Open MPI"}


@dataclass(frozen=True)
class Target:
    met: bool
    limit: float | None = None
    peer: str = ""
    times_better: float = 1


@dataclass(frozen=True)
class Ratio:
    """A result over a peer's in the same round: the median of the rounds, and their range."""

    peer: str
    value: float
    min: float
    max: float


@dataclass(frozen=True)
class Result:
    """One line of the input. `value` is a median."""

    case: str
    system: str
    route: str
    size: int
    figure: str
    worlds: int
    ranks: int
    round_trip_ms: int
    unit: str
    value: float
    low: float
    high: float
    higher_is_better: bool
    ratios: tuple[Ratio, ...]
    targets: tuple[Target, ...]
    congestion_control: str

    @property
    def comparison(self) -> tuple[str, str, str, int]:
        return self.case, self.figure, self.scale, self.size

    @property
    def contender(self) -> tuple[str, str]:
        return self.system, self.route

    @property
    def label(self) -> str:
        return NAMES.get(self.contender) or SYSTEMS.get(self.system, self.system)

    @property
    def name(self) -> str:
        """In Markdown, with the route unless the label tells it."""
        return self.label if self.contender in NAMES else f"{self.label}, `{self.route}`"

    @property
    def scale(self) -> str:
        if self.worlds:
            return f"{self.worlds:,} worlds"
        ranks = f", {self.ranks} ranks" if self.ranks != 2 else ""
        round_trip = f", {self.round_trip_ms} ms" if self.round_trip_ms else ""
        return format_size(self.size) + ranks + round_trip

    def ratio_to(self, peer: str) -> Ratio | None:
        return next((ratio for ratio in self.ratios if ratio.peer == peer), None)


def parse(line: str) -> Result:
    fields = json.loads(line)
    return Result(
        case=fields["case"],
        system=fields["system"],
        route=fields["route"],
        size=fields["bytes"],
        figure=fields.get("figure", ""),
        worlds=fields.get("worlds", 0),
        ranks=fields.get("ranks", 2),
        round_trip_ms=fields.get("round_trip_ms", 0),
        unit=re.sub(r"\bus\b", "µs", fields["unit"]),
        value=fields["value"],
        low=fields["min"],
        high=fields["max"],
        higher_is_better=fields["higher_is_better"],
        ratios=tuple(Ratio(**ratio) for ratio in fields.get("ratios", ())),
        targets=tuple(Target(**target) for target in fields["targets"]),
        congestion_control=fields.get("congestion_control", "unknown"),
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
