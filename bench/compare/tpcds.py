"""Runs a folder of queries on the `sql` example, stock DataFusion and DuckDB, under one limit.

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
data, query, output, limit = map(pathlib.Path, sys.argv[1:])
config = {"memory_limit": limit.name, "temp_directory": str(output.with_name("spill"))}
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
            command = [sys.executable, "-c", DUCKDB, data, query, output, f"{limit_mib}MiB"]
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


def print_totals(results: list[dict[str, Run]], limit_mib: int) -> None:
    print("| | Finished | Of those, within the limit | Highest peak, MiB | memweir's time |")
    print("|---|---|---|---|---|")
    for engine in ENGINES:
        finished = [runs for runs in results if runs[engine].rows is not None]
        within = sum(runs[engine].resident_mib < limit_mib for runs in finished)
        peak = max(runs[engine].resident_mib for runs in results)
        ratios = [runs["memweir"].seconds / runs[engine].seconds for runs in finished]
        ratio = f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""
        print(f"| {engine} | {len(finished)} | {within} | {peak} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet")
    parser.add_argument("--limit", type=int, required=True, help="MiB")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    arguments = parser.parse_args()
    data, limit_mib = arguments.data.resolve(), arguments.limit

    # The TPC-H benchmark is also the stock engine.
    programs = [build("--example", "sql"), build("--bench", "tpch"), None]
    results, faults = [], []
    for query in arguments.queries:
        runs = {
            engine: measure(program, data, query, limit_mib)
            for engine, program in zip(ENGINES, programs, strict=True)
        }
        ours, expected = runs["memweir"], runs["stock"].rows
        if expected is None:
            expected = measure(programs[1], data, query, None).rows
        if ours.rows is None or ours.resident_mib >= limit_mib:
            faults.append(f"{query.name}, in {ours.resident_mib} MiB: {ours.message}")
        elif expected is None or not agree(ours.rows, expected):
            faults.append(f"{query.name}: not stock DataFusion's answer")
        shown = ("failed" if run.rows is None else f"{run.seconds:.2f} s" for run in runs.values())
        print(query.name, *shown, sep="\t", file=sys.stderr)
        results.append(runs)
    print_totals(results, limit_mib)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
