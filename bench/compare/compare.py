"""Runs weir and its peers in turn, each in a fresh process, on the same Parquet files."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer import SQL, THREADS

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parents[1] / "target"))
# weir's options: by default it spills through the page cache if memory is spare, as the peers do.
WEIRS = {"weir": [], "weir-direct": ["--spill-io", "direct"]}
PEERS = ["duckdb", "datafusion", "polars"]
ENGINES = [*WEIRS, *PEERS]


@dataclass
class Measurement:
    seconds: float
    resident_bytes: int
    spilled_bytes: int
    answer: Any


# By query, limit in MiB (0 for none) and engine. A string says why the engine failed.
Results = dict[tuple[str, int, str], Measurement | str]


def generate(folder: Path, scale: str, shuffle: bool) -> Path:
    data = folder / f"scale-{scale}"
    if not (data / "orders.parquet").exists() or not (data / "lineitem.parquet").exists():
        tables = ["--tables", "lineitem,orders"]
        command = ["tpchgen-cli", "parquet", "-s", scale, *tables, "--output-dir", str(data)]
        subprocess.run(command, check=True)
    if not shuffle:
        return data
    shuffled = folder / f"scale-{scale}-shuffled"
    shuffled.mkdir(exist_ok=True)
    for table, key in [("lineitem", "l_orderkey"), ("orders", "o_orderkey")]:
        if not (path := shuffled / f"{table}.parquet").exists():
            # Multiplying by an odd number spreads the keys over 62 bits, and keeps them distinct.
            sparse = f"({key}::HUGEINT * 2654435761000000007 % {1 << 62})::BIGINT AS {key}"
            used = "l_orderkey l_linenumber l_quantity l_shipdate l_comment o_orderkey o_orderdate"
            kept = [name for name in f"{used} o_comment".split() if name[0] == key[0]]
            columns = ", ".join(sparse if name == key else name for name in kept)
            rows = f"SELECT {columns} FROM '{data / path.name}' ORDER BY hash({', '.join(kept)})"
            copy = f"COPY ({rows}) TO '{path}' (FORMAT parquet)"
            # In a separate process, or the engines' processes would inherit its peak size.
            script = "import sys, duckdb; duckdb.sql(sys.argv[1])"
            subprocess.run(
                [sys.executable, "-c", script, copy], check=True, stdout=subprocess.DEVNULL
            )
    return shuffled


def measure(
    engine: str, query: str, limit_mib: int, data: Path, timeout: int, copies: int = 1
) -> Measurement | str:
    with tempfile.TemporaryDirectory(dir=data.parent) as spill:
        output, errors, profile = (Path(spill, name) for name in ("out", "errors", "profile"))
        if engine in WEIRS:
            command = [str(TARGET / "release/weir"), "tpch", "--query", query, "--data", str(data)]
            command += ["--threads", str(THREADS), "--spill-dir", spill, "--profile", str(profile)]
            command += ["--memory-limit", f"{limit_mib}MiB"] if limit_mib else []
            command += ["--copies", str(copies), *WEIRS[engine]]
        else:
            command = [sys.executable, str(HERE / "peer.py"), engine, query, str(data)]
            command += [str(limit_mib), spill]
        # What an earlier engine left to write back must not slow this one down.
        os.sync()
        start = time.perf_counter()
        with output.open("w") as stdout, errors.open("w") as stderr:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        signal.signal(signal.SIGALRM, lambda *_: process.kill())
        signal.alarm(timeout)
        _, status, usage = os.wait4(process.pid, 0)
        signal.alarm(0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            lines = errors.read_text().strip().splitlines() or ["killed"]
            cause = next((line for line in lines if "emory" in line), lines[-1])
            return f"not done in {timeout} s" if seconds >= timeout else cause[:160]
        if engine in PEERS:
            peer = json.loads(output.read_text())
            return Measurement(
                peer["seconds"], usage.ru_maxrss << 10, peer["spilled"], peer["answer"]
            )
        *table, count = output.read_text().splitlines()
        cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table[2:]]
        spilled = json.loads(profile.read_text())["spill_written_bytes"]
        return Measurement(seconds, usage.ru_maxrss << 10, spilled, [int(count.split()[0]), cells])


def compare(arguments: argparse.Namespace, data: Path) -> Results:
    results: Results = {}
    for query in arguments.queries:
        answers = {}
        for limit in arguments.limits:
            runs: dict[str, list[Measurement]] = {engine: [] for engine in arguments.engines}
            for engine in arguments.engines * arguments.runs:
                times = [done[0].seconds for done in runs.values() if done]
                is_far_behind = runs[engine] and runs[engine][0].seconds > 2 * min(times)
                # A failure is not measured again, nor a slow peer that the ratios are not about.
                if (query, limit, engine) in results or is_far_behind and engine in PEERS[1:]:
                    continue
                run = measure(engine, query, limit, data, arguments.timeout)
                if isinstance(run, str):
                    results[query, limit, engine] = run
                else:
                    runs[engine].append(run)
                    answers[json.dumps(run.answer)] = f"{engine} at {limit_text(limit)}"
                shown = run if isinstance(run, str) else f"{run.seconds:.2f} s"
                print(f"{query}, {limit_text(limit)}, {engine}: {shown}", file=sys.stderr)
            for engine, done in runs.items():
                if (query, limit, engine) not in results:
                    results[query, limit, engine] = Measurement(
                        statistics.median(run.seconds for run in done),
                        max(run.resident_bytes for run in done),
                        statistics.median_low(run.spilled_bytes for run in done),
                        done[0].answer,
                    )
        if len(answers) > 1:
            sys.exit(f"the answers to {query} differ: {answers}")
    return results


def limit_text(limit_mib: int) -> str:
    return f"{limit_mib} MiB" if limit_mib else "no limit"


def print_table(results: Results, arguments: argparse.Namespace) -> None:
    print("Median seconds (peak resident MiB / MiB spilled). The answers agree.\n")
    print(f"| Query | Limit | {' | '.join(arguments.engines)} |")
    print("|---" * (2 + len(arguments.engines)) + "|")
    for query in arguments.queries:
        for limit in arguments.limits:
            cells = [
                "failed"
                if isinstance(run := results[query, limit, engine], str)
                else f"{run.seconds:.2f} ({run.resident_bytes >> 20} / {run.spilled_bytes >> 20})"
                for engine in arguments.engines
            ]
            print(f"| {query} | {limit_text(limit)} | {' | '.join(cells)} |")


def print_ratios(results: Results, queries: list[str]) -> None:
    def fastest(query: str, limit: int, engines: list[str]) -> float | None:
        runs = [results.get((query, limit, engine)) for engine in engines]
        return min((run.seconds for run in runs if isinstance(run, Measurement)), default=None)

    print(f"\n| Time of | Against | {' | '.join(queries)} | Geometric mean |")
    print("|---" * (3 + len(queries)) + "|")
    for ours, our_limit, peers, their_limit in [
        ("weir", 256, ["duckdb"], 256),
        ("weir-direct", 256, ["duckdb"], 256),
        ("weir", 64, ["duckdb"], 256),
        ("weir-direct", 64, ["duckdb"], 256),
        ("weir", 0, ["duckdb"], 0),
        ("weir", 256, PEERS, 256),
        ("weir", 0, PEERS, 0),
    ]:
        theirs = "the fastest peer" if peers == PEERS else "DuckDB"
        title = f"{ours}, {limit_text(our_limit)} | {theirs}, {limit_text(their_limit)}"
        times = [(fastest(q, our_limit, [ours]), fastest(q, their_limit, peers)) for q in queries]
        ratios = [one / other for one, other in times if one and other]
        if len(ratios) == len(queries):
            cells = [f"{ratio:.2f}x" for ratio in [*ratios, statistics.geometric_mean(ratios)]]
            print(f"| {title} | {' | '.join(cells)} |")


def print_copies(arguments: argparse.Namespace, data: Path) -> None:
    """Copies of each query at once under one limit, against the same in turn."""
    copies, limit = arguments.copies, arguments.limits[0]
    print(
        f"| Query | {copies} at once in {limit_text(limit)} | In turn | Ratio |\n|---|---|---|---|"
    )
    for query in arguments.queries:
        seconds = []
        for count in [copies] + [1] * copies:
            run = measure("weir", query, limit, data, arguments.timeout * count, count)
            seconds.append(sys.exit(run) if isinstance(run, str) else run.seconds)
        at_once, in_turn = seconds[0], sum(seconds[1:])
        print(f"| {query} | {at_once:.2f} | {in_turn:.2f} | {at_once / in_turn:.2f}x |")


def draw_chart(results: Results, arguments: argparse.Namespace) -> None:
    from matplotlib import pyplot

    count = len(arguments.queries)
    figure, panels = pyplot.subplots(1, count, figsize=(2.9 * count, 3.1), squeeze=False)
    for panel, query in zip(panels[0], arguments.queries, strict=True):
        for engine, marker in zip(arguments.engines, "oxs^D", strict=False):
            runs = [results[query, limit, engine] for limit in arguments.limits]
            seconds = [float("nan") if isinstance(run, str) else run.seconds for run in runs]
            width = 2.8 if engine == "weir" else 1.2
            labels = [limit_text(limit) for limit in arguments.limits]
            panel.plot(labels, seconds, marker=marker, linewidth=width, label=engine)
        panel.set(title=query, ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0][0].set_ylabel("seconds (no point: failed)")
    figure.legend(
        *panels[0][0].get_legend_handles_labels(), loc="lower center", ncols=5, frameon=False
    )
    figure.tight_layout(rect=(0, 0.08, 1, 1))
    figure.savefig(arguments.chart, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/compare/run", description=__doc__)
    parser.add_argument("--scale", default="5")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--limits", type=int, nargs="+", default=[0, 256, 64], help="MiB; 0 is none"
    )
    parser.add_argument("--queries", nargs="+", choices=list(SQL), default=list(SQL))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--shuffle", action="store_true", help="shuffled rows and sparse keys")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one run")
    parser.add_argument(
        "--folder", type=Path, default=TARGET / "compare", help="for data and spill"
    )
    parser.add_argument("--chart", type=Path, help="draw time against limit into this image")
    parser.add_argument(
        "--copies", type=int, help="instead, time so many at once in the first limit"
    )
    arguments = parser.parse_args()

    data = generate(arguments.folder, arguments.scale, arguments.shuffle)
    if arguments.copies:
        return print_copies(arguments, data)
    results = compare(arguments, data)
    print_table(results, arguments)
    print_ratios(results, arguments.queries)
    if arguments.chart:
        draw_chart(results, arguments)
    # A peer may fail under a limit, which is a result. weir may not.
    if failed := [key for key, run in results.items() if key[2] in WEIRS and isinstance(run, str)]:
        sys.exit(f"weir failed, so these answers were not compared: {failed}")


if __name__ == "__main__":
    main()
