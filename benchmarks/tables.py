"""Lays the results of `manyworld_bench` out as Markdown tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from results import Result, Target, format_number, format_size, grouped

PEERS = {"mpi": "Open MPI", "gloo": "raw Gloo", "nccl": "raw NCCL", "bare": "bare"}

Show = Callable[[Result], str]


def markdown(title: str, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def bound(target: Target, result: Result) -> str:
    """On the result, or on its ratio to the peer's."""
    ratio = target.times_better if result.higher_is_better else 1 / target.times_better
    number = f"{ratio:.3g}" if target.limit is None else f"{target.limit:,g}"
    return f"{'≥' if result.higher_is_better else '≤'} {number}"


def judged(value: float, result: Result, peer: str, *notes: str) -> str:
    """With its target, if it has one, and in bold if it misses that."""
    targets = [target for target in result.targets if target.peer == peer]
    text = format_number(value)
    if not all(target.met for target in targets):
        text = f"**{text}**"
    remarks = "; ".join([*notes, *(bound(target, result) for target in targets)])
    return f"{text} ({remarks})" if remarks else text


def span(low: float, high: float) -> str:
    return f"{format_number(low)} to {format_number(high)}"


def median(result: Result) -> str:
    """A figure that is a ratio itself gets its range."""
    notes = [span(result.low, result.high)] if result.unit == "x" else []
    return judged(result.value, result, "", *notes)


def over(peer: str) -> Show:
    def show(result: Result) -> str:
        ratio = result.ratio_to(peer)
        return judged(ratio.value, result, peer, span(ratio.min, ratio.max)) if ratio else ""

    return show


@dataclass
class Part:
    """A row or a column: the fields that its results have, and how a cell shows one."""

    label: str
    fields: Mapping[str, object]
    show: Show | None = None


def part(label: str, show: Show | None = None, **fields: object) -> Part:
    return Part(label, fields, show)


def cell(results: list[Result], row: Part, column: Part) -> str:
    wanted = {"system": "manyworld", "ranks": 2, **row.fields, **column.fields}
    for result in results:
        if all(getattr(result, field) == value for field, value in wanted.items()):
            return (row.show or column.show or median)(result)
    return ""


def table(results: list[Result], title: str, rows: list[Part], columns: list[Part]) -> str:
    """Without the rows that were not measured. Empty if none was."""
    lines = [[row.label, *(cell(results, row, column) for column in columns)] for row in rows]
    lines = [line for line in lines if any(line[1:])]
    return markdown(title, ["", *(column.label for column in columns)], lines) if lines else ""


def of_case(results: list[Result], case: str) -> list[Result]:
    return [result for result in results if result.case == case]


def sizes_of(results: list[Result], case: str) -> list[int]:
    return sorted({result.size for result in of_case(results, case)})


def routes(*names: str, show: Show | None = None) -> list[Part]:
    return [part(f"`{name}`", show, route=name) for name in names]


def peer_tables(results: list[Result]) -> list[str]:
    def scales(case: str, label: str) -> list[Part]:
        by_scale = grouped(of_case(results, case), lambda r: r.scale)
        return [
            part(label.format(scale), case=case, size=first.size, ranks=first.ranks)
            for scale, (first, *_) in by_scale.items()
        ]

    order = ["shm", "tcp", "gloo"]
    measured = [r for r in results if r.case in ("latency", "all_reduce") and r.route in order]
    contenders = [
        part(name, system=first.system, route=first.route)
        for name, (first, *_) in grouped(
            sorted(measured, key=lambda r: order.index(r.route)), lambda r: r.name
        ).items()
    ]
    compared = [
        *scales("latency", "Latency, {}"),
        part("Latency by `recv_any`, 4 B", case="latency", size=4, system="recv_any"),
        *scales("rate", "Rate, {}"),
        *scales("all_reduce", "`all_reduce`, {}"),
    ]
    times = [*scales("latency", "{}, µs"), *scales("rate", "{} messages/s")]
    return [
        table(results, "Over Open MPI", compared, routes("shm", "tcp", show=over("mpi"))),
        table(results, "Over raw Gloo", compared, routes(*order, show=over("gloo"))),
        table(results, "Latency and rate", contenders, times),
        table(results, "`all_reduce`", contenders, scales("all_reduce", "{}, µs")),
    ]


def network_tables(results: list[Result]) -> list[str]:
    def round_trips(case: str) -> list[int]:
        return sorted({result.round_trip_ms for result in of_case(results, case)})

    rows = [
        part(f"{ms} ms, {format_size(size)}", case="network", round_trip_ms=ms, size=size)
        for ms in round_trips("network")
        for size in sizes_of(results, "network")
    ]
    columns = [
        part("Socket's ping-pong, ms", figure="ping_pong", system="bare"),
        part("Manyworld over that", over("bare"), figure="ping_pong"),
        part("Socket's stream, Mbit/s", figure="stream", system="bare"),
        part("Manyworld over that", over("bare"), figure="stream"),
    ]
    behind = [
        part("128 KiB alone, ms", case="behind_bulk", figure="alone"),
        part("128 KiB behind 256 MiB, ms", case="behind_bulk", figure="behind"),
    ]
    delays = [part(f"Round trip of {ms} ms", round_trip_ms=ms) for ms in round_trips("behind_bulk")]
    return [
        table(results, "Over a link of 1 Gbit/s", rows, columns),
        table(results, "Over a link of 100 Mbit/s", behind, delays),
    ]


def receive_table(results: list[Result]) -> str:
    rows = [
        part(f"`{route}`, {format_size(size)}", case="receive", route=route, size=size)
        for route in ("shm", "tcp")
        for size in sizes_of(results, "receive")
    ]
    columns = [
        *(part(f"`{call}`, µs", figure=call) for call in ("recv_into", "recv", "recv_any")),
        *(
            part(f"`{call}` over `recv_into`", figure=f"{call}_ratio")
            for call in ("recv", "recv_any")
        ),
    ]
    return table(results, "Receives that allocate", rows, columns)


def worlds_table(results: list[Result]) -> str:
    labels = {
        "threads": "Threads",
        "extra_threads": "Threads beyond those for 10 worlds",
        "form": "Forming, ms",
        "form_each": "Forming, µs per world",
        "false_losses": "Healthy members lost meanwhile",
        "memory": "Resident KiB per world, after traffic",
        "idle_cpu": "Idle CPU, % of a core per 1,000 worlds",
        "latency_ratio": "A busy world's latency, over the same alone",
        "loss_threads": "Most threads when all are lost at once",
        "loss": "Until `on_event` has handled every loss, ms",
    }
    rows = [part(label, case="worlds", figure=figure) for figure, label in labels.items()]
    measured = sorted({(r.route, r.worlds) for r in of_case(results, "worlds")})
    columns = [
        part(f"`{route}`, {count:,}", route=route, worlds=count) for route, count in measured
    ]
    return table(results, "Many worlds", rows, columns)


def other_tables(results: list[Result]) -> list[str]:
    troubled = [
        *(
            part(
                f"Throughput kept at {format_size(size)} under kills, victims {way}",
                case="churn",
                figure=figure,
                size=size,
            )
            for figure, way in (("fork_ratio", "forked"), ("exec_ratio", "executed"))
            for size in sizes_of(results, "churn")
        ),
        part("99th percentile beside an unrelated stream, µs", figure="p99_apart"),
        part(
            "The same when another of the leader's threads takes the stream, as a ratio",
            figure="thread_ratio",
        ),
        part("The same when one `recv_any` loop takes both, as a ratio", figure="inbox_ratio"),
    ]
    spinning = [
        part("A receiver's CPU at one message every 5 ms, % of a core", case="sparse"),
        *(
            part(
                f"Latency with four ranks per core, {format_size(size)}, µs",
                case="oversubscribed",
                size=size,
            )
            for size in sizes_of(results, "oversubscribed")
        ),
    ]
    serving = [
        part("Added to a bare round trip, µs", unit="µs added"),
        part("Added by the copies of a 4 B request, over borrowing, µs", unit="µs more"),
        part("The same at 4 MiB, in copies of 4 MiB", unit="copies more"),
        part("Delay from a killed replica, ms", unit="ms delay"),
        part("Throughput of 16 replicas over one", unit="x of one"),
    ]
    encrypted = [
        part(format_size(size), case="latency", route="tls", size=size)
        for size in sizes_of(results, "latency")
    ]
    beside_openssl = [
        part("Manyworld, µs"),
        part("A bare OpenSSL socket, µs", system="bare"),
        part("Ratio", over("bare")),
    ]
    faults = [
        part("A crash is reported, ms", case="crash"),
        *(
            part(f"The same with {format_size(size)} resident, ms", case="large_crash")
            for size in sizes_of(results, "large_crash")
        ),
        part("A freeze is reported, with a timeout of 2 s, ms", case="freeze"),
        part("A restarted sender's first message arrives, from its `join`, ms", case="rejoin"),
        part("Seven survivors of eight finish their next `all_reduce`, ms", case="shrink", ranks=8),
    ]
    both = routes("shm", "tcp")
    gloo = [
        part("Raw Gloo", system="gloo"),
        *(part(f"`{route}` over raw Gloo", over("gloo"), route=route) for route in ("shm", "tcp")),
    ]
    return [
        table(results, "Beside a troubled or a heavy world", troubled, both),
        table(results, "Spinning", spinning, [*both, *gloo]),
        table(results, "Serving", serving, both),
        table(results, "The encrypted link", encrypted, beside_openssl),
        table(results, "Faults", faults, both),
    ]


def congestion_note(results: list[Result]) -> str:
    def used(on_link: bool) -> str:
        names = {r.congestion_control for r in results if bool(r.round_trip_ms) == on_link}
        return " or ".join(sorted(names)) or "not measured"

    return f"Congestion control within the machine: {used(False)}. Over the link: {used(True)}.\n"


def manual_tables(results: list[Result]) -> str:
    tables = [
        *peer_tables(results),
        *network_tables(results),
        receive_table(results),
        worlds_table(results),
        *other_tables(results),
        congestion_note(results),
    ]
    return "\n".join(filter(None, tables))


def every_table(results: list[Result]) -> str:
    """A table for each case, with a row for each result."""
    tables = []
    for case, same in grouped(results, lambda r: r.case).items():
        peers = [peer for peer in PEERS if any(result.ratio_to(peer) for result in same)]
        heading = ["Scale", "Figure", "System", "Median", *(f"Over {PEERS[p]}" for p in peers)]
        rows = [
            [
                result.scale,
                f"`{result.figure}`, {result.unit}" if result.figure else result.unit,
                result.name,
                judged(result.value, result, "", span(result.low, result.high)),
                *(over(peer)(result) for peer in peers),
            ]
            for result in same
        ]
        tables.append(markdown(f"`{case}`", heading, rows))
    return "\n".join(tables)
