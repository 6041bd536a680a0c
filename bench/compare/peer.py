"""Runs one query on one peer, and prints its time, its answer and its bytes written as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

THREADS = 2
SHOWN_ROWS = {"top-orders": 100, "agg": 1, "join": 1, "sort": 20}

SQL = {
    "top-orders": """
        SELECT l_orderkey, sum(l_quantity) AS quantity
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey
        WHERE o_orderdate >= DATE '1995-01-01' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 100""",
    "agg": """
        SELECT count(*) AS groups, max(c) AS most, sum(q) AS quantity
        FROM (SELECT count(*) AS c, sum(l_quantity) AS q FROM lineitem GROUP BY l_comment) AS t""",
    "join": """
        SELECT count(*) AS pairs, max(o_comment) AS last, sum(length(o_comment) + l_linenumber) AS n
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey""",
    "sort": """
        SELECT l_shipdate, l_orderkey, l_linenumber, l_comment FROM lineitem ORDER BY 1, 2, 3""",
}

Row = tuple[Any, ...]
# A result as it streams: each part's number of rows, and a way to see its first ones.
Parts = Iterable[tuple[int, Callable[[int], list[Row]]]]
Run = Callable[[], Parts]


def arrow_parts(batches: Iterable[Any]) -> Parts:
    for batch in batches:

        def head(rows: int, batch: Any = batch) -> list[Row]:
            return [tuple(row.values()) for row in batch.slice(0, rows).to_pylist()]

        yield batch.num_rows, head


def duckdb(query: str, tables: dict[str, Path], limit_mib: int, spill: Path) -> Run:
    import duckdb
    import pyarrow  # noqa: F401  Loaded here, so that it is not part of the time.

    config: dict[str, Any] = {"threads": THREADS, "temp_directory": str(spill)}
    config["preserve_insertion_order"] = False
    if limit_mib:
        config["memory_limit"] = f"{limit_mib}MiB"
    connection = duckdb.connect(config=config)
    for name, path in tables.items():
        connection.read_parquet(str(path)).create_view(name)
    return lambda: arrow_parts(connection.sql(SQL[query]).to_arrow_reader(65536))


def datafusion(query: str, tables: dict[str, Path], limit_mib: int, spill: Path) -> Run:
    from datafusion import RuntimeEnvBuilder, SessionConfig, SessionContext

    runtime = RuntimeEnvBuilder().with_disk_manager_specified(str(spill))
    config = SessionConfig().with_target_partitions(THREADS)
    if limit_mib:
        runtime = runtime.with_fair_spill_pool(limit_mib << 20)
    # Its hash join cannot spill. Of these, only the build side of `top-orders` fits in 256 MiB.
    if limit_mib and (query != "top-orders" or limit_mib < 256) and limit_mib < 1024:
        config = config.set("datafusion.optimizer.prefer_hash_join", "false")
    context = SessionContext(config, runtime)
    for name, path in tables.items():
        context.register_parquet(name, str(path))
    return lambda: arrow_parts(b.to_pyarrow() for b in context.sql(SQL[query]).execute_stream())


def polars(query: str, tables: dict[str, Path], limit_mib: int, spill: Path) -> Run:
    os.environ["POLARS_MAX_THREADS"] = str(THREADS)
    os.environ["POLARS_OOC_SPILL_DIR"] = str(spill)
    if limit_mib:
        os.environ["POLARS_OOC_MEMORY_BUDGET_MB"] = str((limit_mib << 20) // 1_000_000)
    import polars

    context = polars.SQLContext({name: polars.scan_parquet(path) for name, path in tables.items()})

    def run() -> Parts:
        for frame in context.execute(SQL[query]).collect_batches(engine="streaming"):

            def head(rows: int, frame: Any = frame) -> list[Row]:
                return list(frame.head(rows).rows())

            yield frame.height, head

    return run


def written_bytes() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"])


def main() -> None:
    engine, query, data, limit_mib, spill = sys.argv[1:]
    tables = {name: Path(data, f"{name}.parquet") for name in ("lineitem", "orders")}
    prepare = {"duckdb": duckdb, "datafusion": datafusion, "polars": polars}[engine]
    run = prepare(query, tables, int(limit_mib), Path(spill))

    start, written_before = time.perf_counter(), written_bytes()
    rows = 0
    first: list[Row] = []
    for count, head in run():
        rows += count
        if len(first) < SHOWN_ROWS[query]:
            first += head(SHOWN_ROWS[query] - len(first))
    seconds, spilled = time.perf_counter() - start, written_bytes() - written_before
    cells = [[str(value).strip() for value in row] for row in first]
    print(json.dumps({"seconds": seconds, "spilled": spilled, "answer": [rows, cells]}))


if __name__ == "__main__":
    main()
