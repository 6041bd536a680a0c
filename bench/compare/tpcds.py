"""Runs a folder of queries on the `sql` example, stock DataFusion and DuckDB, under any one limit.

Each run is a fresh process that writes its result to Parquet. The right answer is stock
DataFusion's, with no limit if it fails under this one.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENGINES = ["memweir", "stock", "duckdb"]

DUCKDB = """
import sys, pathlib, duckdb
data, query, output = map(pathlib.Path, sys.argv[1:4])
config = {"temp_directory": str(output.with_name("spill"))}
config |= {"memory_limit": limit for limit in sys.argv[4:]}
connection = duckdb.connect(config=config)
connection.execute("SET enable_progress_bar = false")
for table in data.glob("*.parquet"):
    connection.execute(f"CREATE VIEW {table.stem} AS FROM '{table}'")
connection.execute(f"COPY ({query.read_text().strip().rstrip(';')}\\n) TO '{output}'")
"""

# In a process of its own, or the engines' processes would inherit this one's peak size.
READ = """
import sys, json, pyarrow.parquet
columns = pyarrow.parquet.ParquetFile(sys.argv[1]).read().columns
print(json.dumps(list(zip(*(column.to_pylist() for column in columns))), default=str))
"""


@dataclass
class Run:
    seconds: float
    resident_mib: int
    # `None` if it failed.
    rows: list[list[Any]] | None
    message: str


def build(*target: str) -> str:
    command = ["cargo", "build", "--release", "--package", "memweir-datafusion", *target]
    messages = subprocess.check_output([*command, "--message-format", "json-render-diagnostics"])
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return str(next(filter(None, built)))


def measure(program: str | None, data: Path, query: Path, limit_mib: int | None) -> Run:
    """Without a `program`, DuckDB runs it."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        output = Path(folder, "result.parquet")
        command: list[str | Path]
        if program:
            command = [program, "--data", data, "-o", output, query]
            command += [f"--memory-limit={limit_mib}MiB"] if limit_mib else []
        else:
            command = [sys.executable, "-c", DUCKDB, data, query, output]
            command += [f"{limit_mib}MiB"] if limit_mib else []
        start, environment = time.perf_counter(), os.environ | {"TMPDIR": folder}
        with Path(folder, "errors").open("w+") as errors:
            process = subprocess.Popen(["timeout", "300", *command], stderr=errors, env=environment)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        message, rows = Path(folder, "errors").read_text().strip(), None
        if process.returncode == 0:
            rows = json.loads(subprocess.check_output([sys.executable, "-c", READ, output]))
        return Run(seconds, usage.ru_maxrss >> 10, rows, message)


def agree(ours: list[list[Any]], theirs: list[list[Any]]) -> bool:
    """Rows that tie may come in either order, and sums of floats differ in their last digits."""

    def key(row: list[Any]) -> list[str]:
        return [f"{value:.6g}" if isinstance(value, float) else str(value) for value in row]

    def same(one: Any, other: Any) -> bool:
        are_floats = isinstance(one, float) and isinstance(other, float)
        return bool(str(one) == str(other) or are_floats and math.isclose(one, other))

    pairs = zip(sorted(ours, key=key), sorted(theirs, key=key), strict=True)
    return len(ours) == len(theirs) and all(all(map(same, *pair)) for pair in pairs)


def is_within(run: Run, limit_mib: int | None) -> bool:
    return not limit_mib or run.resident_mib < limit_mib


def print_totals(results: dict[str, dict[str, Run]], limit_mib: int | None) -> None:
    print("| | Finished | Of those, within the limit | Highest peak, MiB ", end="")
    print("| memweir's time, geometric mean | Its worst |\n|---|---|---|---|---|---|")
    for engine in ENGINES:
        finished = {name: runs for name, runs in results.items() if runs[engine].rows is not None}
        within = sum(is_within(runs[engine], limit_mib) for runs in finished.values())
        peak = max(runs[engine].resident_mib for runs in results.values())
        ratios = {
            name: runs["memweir"].seconds / runs[engine].seconds
            for name, runs in finished.items()
            if engine != "memweir" and runs["memweir"].rows is not None
        }
        mean = f"{statistics.geometric_mean(ratios.values()):.2f}x" if ratios else ""
        worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:5]
        shown = ", ".join(f"{name} {ratios[name]:.2f}x" for name in worst)
        print(f"| {engine} | {len(finished)} | {within} | {peak} | {mean} | {shown} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet")
    parser.add_argument("--limit", type=int, help="MiB; without it, no engine is given a limit")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    arguments = parser.parse_args()
    data, limit_mib = arguments.data.resolve(), arguments.limit

    # The TPC-H benchmark is also the stock engine.
    programs = [build("--example", "sql"), build("--bench", "tpch"), None]
    results: dict[str, dict[str, Run]] = {}
    faults = []
    for query in arguments.queries:
        runs = {
            engine: measure(program, data, query, limit_mib)
            for engine, program in zip(ENGINES, programs, strict=True)
        }
        ours, expected = runs["memweir"], runs["stock"].rows
        if expected is None:
            expected = measure(programs[1], data, query, None).rows
        if ours.rows is None or not is_within(ours, limit_mib):
            faults.append(f"{query.name}, in {ours.resident_mib} MiB: {ours.message}")
        elif expected is None or not agree(ours.rows, expected):
            faults.append(f"{query.name}: not stock DataFusion's answer")
        shown = ("failed" if run.rows is None else f"{run.seconds:.2f} s" for run in runs.values())
        print(query.name, *shown, sep="\t", file=sys.stderr)
        results[query.stem] = runs
    print_totals(results, limit_mib)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
