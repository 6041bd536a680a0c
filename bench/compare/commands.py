"""Times weir's file commands beside DuckDB, from Parquet to Parquet, on generated tables."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb
from compare import TARGET
from peer import THREADS

# weir's arguments, and the same as SQL.
COMMANDS = {
    "sort": ("sort {facts} --by name,id", "FROM '{facts}' ORDER BY name, id"),
    "group": (
        "group {facts} --by key,kind --agg count,sum:amount,max:name",
        "SELECT key, kind, count(*), sum(amount), max(name) FROM '{facts}' GROUP BY ALL",
    ),
    "join": (
        "join {facts} {keys} --on key=key",
        "FROM '{facts}' f JOIN '{keys}' k ON f.key = k.key",
    ),
    "window": (
        "window {facts} --partition-by key --order-by id --fn rank,sum:amount",
        """SELECT *, rank() OVER (PARTITION BY key ORDER BY id), sum(amount) OVER (PARTITION BY key)
           FROM '{facts}'""",
    ),
}
# The share of the keys' range at which a row's key lies, given a uniform number `u`.
SHAPES = {"shuffled": "u", "skewed": "pow(u, 8)"}


def generate(folder: Path, rows: int, shape: str) -> dict[str, Path]:
    """Facts in random order with sparse keys, a fifth as many keys, and some NULLs."""
    paths = {name: folder / f"{name}-{rows}-{shape}.parquet" for name in ("facts", "keys")}
    facts = f"""
        SELECT i AS id, (hash(floor({SHAPES[shape]} * {rows // 5})::BIGINT) >> 1)::BIGINT AS key,
               (hash(i, 1) % 3)::INT AS kind,
               nullif(hash(i, 2) % 100000, 7)::DECIMAL(12, 2) AS amount,
               'item-' || md5(i::VARCHAR)[:(5 + hash(i, 3) % 25)::INT] AS name
        FROM (SELECT i, hash(i, 4) / pow(2, 64) AS u FROM range({rows}) t(i)) ORDER BY hash(i)"""
    keys = f"""
        SELECT (hash(i) >> 1)::BIGINT AS key, md5(i::VARCHAR)[:20] AS label
        FROM range({rows // 5}) t(i)"""
    for path, sql in zip(paths.values(), (facts, keys), strict=True):
        if not path.exists():
            duckdb.sql(sql).write_parquet(str(path))
    return paths


def time_weir(arguments: list[str], limit_mib: int, output: Path) -> float:
    command = [str(TARGET / "release/weir"), *arguments, "-o", str(output)]
    command += ["--threads", str(THREADS), "--spill-dir", str(output.parent)]
    start = time.perf_counter()
    subprocess.run([*command, "--memory-limit", f"{limit_mib}MiB"], check=True, capture_output=True)
    return time.perf_counter() - start


def time_duckdb(sql: str, limit_mib: int, output: Path) -> float:
    settings = {"threads": str(THREADS), "memory_limit": f"{limit_mib}MiB"}
    start = time.perf_counter()
    with duckdb.connect(config={**settings, "temp_directory": str(output.parent)}) as connection:
        connection.execute(f"COPY ({sql}) TO '{output}' (PRESERVE_ORDER {'ORDER BY name' in sql})")
    return time.perf_counter() - start


def checksum(path: Path) -> object:
    """It depends on the rows' values, and not on their order, names or types."""
    row = "concat_ws('|', *COLUMNS(*))"
    return duckdb.sql(f"SELECT count(*), sum(hash({row})) FROM '{path}'").fetchall()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/compare/commands.py", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 5_000_000])
    parser.add_argument("--limit", type=int, default=256, help="MiB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=TARGET / "compare")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print("Median seconds of weir and of DuckDB, and their ratio. The results agree.\n")
    print(f"| Rows | Keys | {' | '.join(COMMANDS)} |")
    print("|---" * (2 + len(COMMANDS)) + "|")
    for rows in arguments.rows:
        for shape in SHAPES:
            paths, cells = generate(arguments.folder, rows, shape), []
            for name, (words, sql) in COMMANDS.items():
                with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                    outputs = [Path(folder, f"{engine}.parquet") for engine in ("weir", "duckdb")]
                    command = [word.format(**paths) for word in words.split()]
                    runs = [
                        (
                            time_weir(command, arguments.limit, outputs[0]),
                            time_duckdb(sql.format(**paths), arguments.limit, outputs[1]),
                        )
                        for _ in range(arguments.runs)
                    ]
                    if checksum(outputs[0]) != checksum(outputs[1]):
                        raise SystemExit(f"the results of {name} differ on {rows} {shape} rows")
                ours, theirs = (statistics.median(times) for times in zip(*runs, strict=True))
                cells.append(f"{ours:.3g} / {theirs:.3g} = {ours / theirs:.2f}x")
            print(f"| {rows:,} | {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
