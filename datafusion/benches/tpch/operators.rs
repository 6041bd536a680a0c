//! Times each of the adapter's operators against stock DataFusion, on generated tables.
//!
//! `fact` has ten rows for each of `dim`, and a fifth of its keys match none. Keys are sparse and in no
//! order. In the skewed tables, one key has over a quarter of the rows, and 1% of the keys have 60%.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use datafusion::prelude::{SessionConfig, SessionContext};

use crate::{Args, Engines, agree};

/// The name, the rows of `fact`, and the power of a uniform number that picks each row's key.
const TABLES: [(&str, usize, u32); 4] = [
    ("small, shuffled", 20_000, 1),
    ("small, skewed", 20_000, 9),
    ("large, shuffled", 1_500_000, 1),
    ("large, skewed", 1_500_000, 9),
];

/// Each gives a few rows. `{rows}` is the size of `fact`.
const QUERIES: [(&str, &str); 15] = [
    ("inner join", "SELECT sum(v + weight), max(name) FROM fact JOIN dim USING (k)"),
    ("left join", "SELECT sum(v), count(name) FROM fact LEFT JOIN dim USING (k)"),
    ("full join", "SELECT sum(v), count(name) FROM fact FULL JOIN dim USING (k)"),
    ("semi join", "SELECT sum(v) FROM fact WHERE k IN (SELECT k FROM dim WHERE weight < 30)"),
    ("anti join", "SELECT sum(v) FROM fact f WHERE NOT EXISTS (SELECT 1 FROM dim WHERE k = f.k)"),
    ("join on strings", "SELECT sum(v + weight) FROM fact JOIN dim ON text = name"),
    ("nested loop", "SELECT sum(v) FROM fact JOIN dim ON v < weight WHERE dim.id < 20"),
    ("few groups", "SELECT v % 10, count(*), sum(id), avg(v) FROM fact GROUP BY 1 ORDER BY 1"),
    ("many groups", "SELECT max(n), count(*) FROM (SELECT sum(id) n FROM fact GROUP BY k, v % 7)"),
    ("distinct", "SELECT count(DISTINCT text) FROM fact"),
    ("sort", "SELECT * FROM fact ORDER BY text, id OFFSET {rows} - 10"),
    ("top-K", "SELECT * FROM fact ORDER BY v DESC, k, id LIMIT 100"),
    ("rank", "SELECT sum(n) FROM (SELECT rank() OVER (PARTITION BY k ORDER BY v) n FROM fact)"),
    (
        "moving sum",
        "SELECT sum(n) FROM \
         (SELECT sum(v) OVER (PARTITION BY v % 100 ORDER BY id ROWS 9 PRECEDING) n FROM fact)",
    ),
    (
        "recursion",
        "WITH RECURSIVE r AS (SELECT id FROM dim WHERE id = 1 UNION ALL \
         SELECT dim.id FROM dim JOIN r ON dim.id / 2 = r.id) SELECT count(*), sum(id) FROM r",
    ),
];

#[tokio::main]
async fn generate(folder: &Path, rows: usize, skew: u32) -> Result<()> {
    let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    let keys = rows / 10;
    let scrambled = |of| format!("({of} * 2654435761 % 2147483647)");
    let sparse = scrambled("n") + " * 1000003";
    let mixed = format!("({0} * {0} % 2147483647)", scrambled("value"));
    let dim = format!(
        "SELECT n id, {sparse} k, {} % 100 weight, 'customer ' || n AS name \
         FROM (SELECT value n FROM range({keys}))",
        scrambled("n")
    );
    let fact = format!(
        "SELECT id, {sparse} k, nullif(m % 1000, 999) v, 'customer ' || n AS text FROM (\
         SELECT id, m, CAST(floor(power(m / 2147483647.0, {skew}) * {keys} * 1.25) AS BIGINT) n \
         FROM (SELECT value id, {mixed} m FROM range({rows})))"
    );
    for (name, sql) in [("dim", dim), ("fact", fact)] {
        let path = folder.join(name).with_extension("parquet");
        let copy = format!(
            "COPY ({sql}) TO '{}' OPTIONS ('format.max_row_group_size' 100000, \
             'format.compression' snappy)",
            path.display()
        );
        context.sql(&copy).await?.collect().await?;
    }
    Ok(())
}

pub fn compare(args: &Args, engines: &Engines) -> Result<()> {
    let mut lines = QUERIES.map(|(name, _)| format!("| {name} |"));
    for (tables, rows, skew) in TABLES {
        let folder = tempfile::tempdir()?;
        generate(folder.path(), rows, skew)?;
        for ((name, sql), line) in QUERIES.iter().zip(&mut lines) {
            fs::write(&engines.query, sql.replace("{rows}", &rows.to_string()))?;
            let [ours, stock] = engines.run(args, folder.path())?;
            let ours = ours.with_context(|| format!("{name} ran out of memory on {tables}"))?;
            *line += &format!(" {:.0} ms", 1e3 * ours.seconds);
            *line += &match stock {
                Some(stock) => {
                    ensure!(agree(&ours.rows, &stock.rows), "{name} is wrong on {tables}");
                    format!(", {:.2}x |", ours.seconds / stock.seconds)
                }
                None => ", stock failed |".to_owned(),
            };
        }
    }
    println!("| Time, and over stock's | {} |", TABLES.map(|(name, ..)| name).join(" | "));
    println!("|---|{}\n{}", "---|".repeat(TABLES.len()), lines.join("\n"));
    Ok(())
}
