"""Runs a folder of queries on a Ballista cluster, with memweir's executors and with stock ones.

Each run is a fresh cluster of the `cluster` example. The right answer is that of stock DataFusion
in one process.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tpcds import READ, Run, agree

ENGINES = ["memweir", "stock"]
UNITS_MIB = {"KiB": 1 / 1024, "MiB": 1, "GiB": 1024}


def build() -> dict[str, str]:
    command = ["cargo", "build", "--release", "--message-format", "json-render-diagnostics"]
    command += ["--package", "memweir-ballista", "--example", "cluster"]
    command += ["--package", "ballista-executor", "--bin", "ballista-executor"]
    built = (json.loads(line) for line in subprocess.check_output(command).splitlines())
    return {it["target"]["name"]: it["executable"] for it in built if it.get("executable")}


def measure(command: list[str | Path], data: Path, query: Path) -> Run:
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        output = Path(folder, "result.parquet")
        command = ["timeout", "300", *command, "--data", data, "-o", output, query]
        environment = os.environ | {"TMPDIR": folder}
        report = subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment).stderr
        peaks = re.findall(r"peak resident ([\d.]+) (\w+)", report)
        peak_mib = max((int(float(size) * UNITS_MIB[unit]) for size, unit in peaks), default=0)
        if not (finished := re.search(r"rows in ([\d.]+) s", report)):
            return Run(0, peak_mib, None, report.strip())
        rows = json.loads(subprocess.check_output([sys.executable, "-c", READ, output]))
        return Run(float(finished[1]), peak_mib, rows, report.strip())


def summary(runs: list[Run], expected: Run) -> Run:
    """The median time and the highest peak. It has rows only if those of every run are right."""
    seconds = statistics.median(run.seconds for run in runs)
    peak_mib = max(run.resident_mib for run in runs)
    for run in runs:
        if run.rows is None:
            print(run.message, file=sys.stderr)
            return Run(seconds, peak_mib, None, "failed")
        if expected.rows is None or not agree(run.rows, expected.rows):
            return Run(seconds, peak_mib, None, "wrong")
    return Run(seconds, peak_mib, [], f"{seconds:.2f}")


def print_totals(results: list[dict[str, Run]], limit_mib: int) -> None:
    for engine in ENGINES:
        right = [runs[engine] for runs in results if runs[engine].rows is not None]
        within = sum(run.resident_mib < limit_mib for run in right)
        print(f"{engine}: {len(right)} of {len(results)} right, {within} of them within the limit")
    both = [runs for runs in results if all(run.rows is not None for run in runs.values())]
    if both:
        ratios = [runs["memweir"].seconds / runs["stock"].seconds for runs in both]
        print(f"memweir's time: {statistics.geometric_mean(ratios):.2f}x as a geometric mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of NAME.parquet")
    parser.add_argument("--limit", type=int, required=True, help="MiB for each executor")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    arguments = parser.parse_args()
    data, programs = arguments.data.resolve(), build()
    ours: list[str | Path] = [programs["cluster"], f"--memory-limit={arguments.limit}MiB"]
    commands = {"memweir": ours, "stock": [*ours, "--stock", programs["ballista-executor"]]}

    print("| Query | memweir: s | Peak MiB | Stock: s | Peak MiB |\n|---|---|---|---|---|")
    results = []
    for query in arguments.queries:
        expected = measure([*ours, "--local"], data, query)
        rounds = [
            {engine: measure(commands[engine], data, query) for engine in ENGINES}
            for _ in range(arguments.runs)
        ]
        runs = {engine: summary([it[engine] for it in rounds], expected) for engine in ENGINES}
        cells = (f"{run.message} | {run.resident_mib}" for run in runs.values())
        print(f"| {query.stem} | {' | '.join(cells)} |", flush=True)
        results.append(runs)
    print_totals(results, arguments.limit)
    ours_runs = (runs["memweir"] for runs in results)
    if any(run.rows is None or run.resident_mib >= arguments.limit for run in ours_runs):
        sys.exit("memweir's executors failed, were wrong or passed the limit")


if __name__ == "__main__":
    main()
