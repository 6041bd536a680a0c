"""Tests weir under a real kernel, with its cgroups, its OOM killer and a disk that fills.

It needs an x86-64 Debian with qemu-system-x86, cpio and e2fsprogs, and pyarrow. What each case
printed stays in vm/results under Cargo's target folder.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import cases
import machine
from cases import Case
from machine import output
from pyarrow.parquet import read_table

MIB = 1 << 20
PROJECT = Path(__file__).resolve().parents[2]
TARGET = PROJECT / os.environ.get("CARGO_TARGET_DIR", "target")

# Half of a huge page, so that one of them in the overhead fails the case.
TWIN_TOLERANCE_MIB = 1.0


def arguments(query: str, data: Path, folder: Path) -> list[str]:
    if query != cases.SORT_TO_FILE:
        return ["tpch", "--data", str(data), "--query", query]
    keys = ["--by", "o_comment", "--by", "o_orderkey"]
    return ["sort", str(data / "orders"), *keys, "--output", str(folder / "sorted.parquet")]


def guest_script(version: int, selected: list[Case]) -> str:
    lines = [f"version={version}", "mount_cgroups $version"]
    for case in selected:
        begin = shlex.join(["begin", case.name, str(case.cgroup_mib), case.huge_pages])
        start = shlex.join(["start", *arguments(case.query, Path("/data"), Path("/data"))])
        steps = [begin, case.before, f"{start} {case.options}", case.during, "finish"]
        lines.append(f"(set -e; {'; '.join(filter(None, steps))})")
    return "\n".join(lines) + "\n"


class Host:
    """weir outside the guest, which makes the data and the right answers."""

    def __init__(self, weir: Path, folder: Path) -> None:
        self.folder = folder
        self.data = folder / f"memweir/tpch-scale-{cases.SCALE}"
        # Query 18 reads every table, so it generates them all.
        generate = ["tpch", "--query", "q18", "--scale", cases.SCALE]
        output("env", f"XDG_CACHE_HOME={folder}", weir, *generate)
        self.answer = cache(lambda query: output(weir, *arguments(query, self.data, folder)))

    def has_same_rows(self, file: Path) -> bool:
        """The files' bytes differ, because row groups follow the memory limit."""
        return bool(read_table(file).equals(read_table(self.folder / file.name)))


def counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def profile(folder: Path) -> Any:
    file = folder / "profile"
    return json.loads(file.read_text()) if file.exists() else None


def problems(case: Case, results: Path, host: Host) -> Iterator[str]:
    folder = results / case.name
    if not (folder / "status").exists():
        shell = folder / "shell"
        yield f"did not run to its end: {shell.read_text() if shell.exists() else 'no results'}"
        return
    status, stderr = int((folder / "status").read_text()), (folder / "stderr").read_text()
    if counters(folder / "events")["oom_kill"]:
        yield "the OOM killer ran"
    if status != (1 if case.error else 0):
        yield f"exit status {status}: {stderr}"
    elif case.error:
        if not re.fullmatch(f"weir: .*{case.error}.*\n", stderr):
            yield f"the message does not match `{case.error}`: {stderr}"
    else:
        if (folder / "stdout").read_text() != host.answer(case.query):
            yield "the answer is not the host's"
        if case.query == cases.SORT_TO_FILE and not host.has_same_rows(folder / "sorted.parquet"):
            yield "the file's rows are not the host's"
        yield from memory_problems(case, folder)


def memory_problems(case: Case, folder: Path) -> Iterator[str]:
    figures = profile(folder)
    limit, capacity, peak = (figures[f"{x}_bytes"] / MIB for x in ("limit", "capacity", "peak"))
    low, high = case.limit_mib or cases.default_limit(case.cgroup_mib)
    if not low <= limit <= high:
        yield f"the limit is {limit:.1f} MiB, not {low:.1f} to {high:.1f}"
    if capacity < case.least_capacity_mib:
        yield f"the capacity is {capacity:.1f} MiB, under {case.least_capacity_mib}"
    if "resize" in case.during and not case.cgroup_mib / 3 < capacity < case.cgroup_mib:
        yield "the cgroup was resized before the query was planned"
    if peak < case.least_peak_mib:
        yield f"tasks used {peak:.1f} MiB, under {case.least_peak_mib}"
    if case.spills not in (None, figures["spill_written_bytes"] > 0):
        yield "nothing was spilled" if case.spills else "it spilled"
    cached, written = (figures[f"spill_{x}_bytes"] / MIB for x in ("cached", "written"))
    if case.cached_mib and not case.cached_mib[0] <= cached <= case.cached_mib[1]:
        yield f"{cached:.1f} MiB went to the page cache, outside {case.cached_mib}"
    if case.overflows and cached >= written:
        yield "nothing bypassed the page cache"
    if case.threads not in (None, figures["threads"]):
        yield f"it ran on {figures['threads']} threads"
    if case.least_slab_mib:
        slab = counters(folder / "stat").get("slab_reclaimable")
        if (slab or int((folder / "kmem").read_text())) < case.least_slab_mib * MIB:
            yield f"the cgroup began with under {case.least_slab_mib} MiB of slab"
    before, after = (
        counters(folder / f"vmstat-{x}")["thp_fault_alloc"] for x in ("before", "after")
    )
    if case.huge_pages == "always" and case.gets_huge_pages != (after > before):
        yield f"it got {after - before} huge pages"
    # A twin without a profile fails by itself.
    if case.twin and (twin := profile(folder.with_name(case.twin))):
        if abs(twin["capacity_bytes"] / MIB - capacity) > TWIN_TOLERANCE_MIB:
            yield f"the capacity differs from that of {case.twin}"


def summary(folder: Path) -> str:
    if not (figures := profile(folder)):
        return ""
    names = ["limit", "capacity", "peak", "peak_resident", "spill_written", "spill_cached"]
    sizes = ", ".join(f"{name} {figures[f'{name}_bytes'] / MIB:.1f}" for name in names)
    return f"{sizes.replace('_', ' ')} MiB in {figures['elapsed_time']:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="every query in every mode")
    parser.add_argument("--only", default="", metavar="REGEX", help="of names such as v1/slab")
    parser.add_argument("--cores", type=int, default=2, help="of the guest (default: 2)")
    parser.add_argument("--weir", type=Path, help="a binary to test, in place of a release build")
    options = parser.parse_args()

    boots = {}
    for version in (2, 1):
        offered = cases.select(version, options.full)
        wanted = [case for case in offered if re.search(options.only, f"v{version}/{case.name}")]
        twins = {case.twin for case in wanted}
        if wanted:
            boots[version] = [case for case in offered if case in wanted or case.name in twins]
    if not boots:
        parser.error(f"no case matches {options.only}")
    if not options.weir:
        output("cargo", "build", "--locked", "--release", "--package", "memweir-cli", cwd=PROJECT)
    weir = (options.weir or TARGET / "release/weir").resolve()

    downloads, work = TARGET / "vm", TARGET / "vm/results"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    host, failures = Host(weir, work), 0
    # The memory controller belongs to one version at a time, so each has its own boot.
    for version, selected in boots.items():
        folder, script = work / f"v{version}", guest_script(version, selected)
        results = machine.boot(downloads, folder, weir, host.data, script, options.cores)
        for case in selected:
            found = list(problems(case, results, host))
            failures += bool(found)
            name = f"v{version}/{case.name}"
            print(f"{'FAILED' if found else 'ok':6} {name:24} {summary(results / case.name)}")
            print("".join(f"       {problem.strip()}\n" for problem in found), end="", flush=True)
    print(f"{failures} of {sum(map(len, boots.values()))} cases failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
