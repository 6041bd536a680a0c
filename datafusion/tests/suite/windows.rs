//! Windows give DataFusion's rows, with partitions of any size, and keep the orders that plans rely on.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{PartitionEvaluator, Volatility, create_udwf};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode};
use datafusion::prelude::SessionContext;
use fastrand::Rng;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

const WINDOW: &str = "MemweirWindowExec";

/// A host's function: the sum of the frame, or the number of rows less the value if it has no frame.
#[derive(Clone, Copy, Debug)]
struct Own {
    has_frame: bool,
    is_bounded: bool,
}

impl PartitionEvaluator for Own {
    fn evaluate(&mut self, values: &[ArrayRef], range: &Range<usize>) -> Result<ScalarValue> {
        let frame = values[0].as_primitive::<Int64Type>().slice(range.start, range.len());
        Ok(ScalarValue::Int64(datafusion::arrow::compute::sum(&frame)))
    }

    fn evaluate_all(&mut self, values: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let values: &Int64Array = values[0].as_primitive();
        Ok(Arc::new(values.unary::<_, Int64Type>(|value| rows as i64 - value)))
    }

    fn uses_window_frame(&self) -> bool {
        self.has_frame
    }

    fn supports_bounded_execution(&self) -> bool {
        self.is_bounded
    }
}

fn add_own_functions(session: &SessionContext) {
    for (name, has_frame, is_bounded) in
        [("own_sum", true, true), ("own_whole_sum", true, false), ("own_rest", false, false)]
    {
        let make =
            move || Ok(Box::new(Own { has_frame, is_bounded }) as Box<dyn PartitionEvaluator>);
        let (int, volatility) = (DataType::Int64, Volatility::Immutable);
        session.register_udwf(create_udwf(
            name,
            int.clone(),
            Arc::new(int),
            volatility,
            Arc::new(make),
        ));
    }
}

/// Our session and a stock one, with the same tables and functions.
fn sessions(rig: &Rig, partitions: usize, rng: &mut Rng) -> [SessionContext; 2] {
    let sessions = [rig.session(partitions), stock(partitions)];
    tables::register(rng, sessions.each_ref());
    sessions.iter().for_each(add_own_functions);
    sessions
}

async fn set(session: &SessionContext, setting: &str) {
    session.sql(&format!("SET datafusion.{setting}")).await.unwrap();
}

/// Checks the rows, and that no window is left to DataFusion.
async fn check([ours, stock]: &[SessionContext; 2], sql: &str) -> Arc<dyn ExecutionPlan> {
    let plan = assert_same(ours, stock, sql).await;
    let shown = text(&plan);
    // DataFusion 55 hides a window's filter, so that window stays its own.
    if IS_55 && sql.contains("FILTER") {
        return plan;
    }
    assert!(count(&plan, WINDOW) > 0, "{sql}\n{shown}");
    assert!(
        !shown.contains("WindowAggExec") && !shown.contains("PartitionedTopK"),
        "{sql}\n{shown}"
    );
    plan
}

fn one_of<'a>(rng: &mut Rng, items: &[&'a str]) -> &'a str {
    items[rng.usize(..items.len())]
}

/// The `offsets` ascend.
fn random_frame(rng: &mut Rng, units: &str, offsets: &[&str]) -> String {
    let mut bounds = vec!["UNBOUNDED PRECEDING".to_owned()];
    bounds.extend(offsets.iter().rev().map(|offset| format!("{offset} PRECEDING")));
    bounds.push("CURRENT ROW".to_owned());
    bounds.extend(offsets.iter().map(|offset| format!("{offset} FOLLOWING")));
    bounds.push("UNBOUNDED FOLLOWING".to_owned());
    let start = if rng.u8(..4) == 0 { 0 } else { rng.usize(..bounds.len() - 1) };
    let end = rng.usize(start.max(1)..bounds.len());
    format!("{units} BETWEEN {} AND {}", bounds[start], bounds[end])
}

const COUNTS: [&str; 4] = ["1", "3", "70", "400"];

/// Functions whose results do not depend on the order of peers.
const OF_SETS: [&str; 17] = [
    "rank()",
    "dense_rank()",
    "percent_rank()",
    "cume_dist()",
    "count(*)",
    "sum(big)",
    "avg(m)",
    "min(f)",
    "max(s)",
    "min(id)",
    "max(d)",
    "max(k) FILTER (WHERE flag)",
    "sum(m) FILTER (WHERE k > 99)",
    "count(DISTINCT k)",
    "count(DISTINCT s) FILTER (WHERE flag)",
    "own_sum(id)",
    "own_whole_sum(id)",
];

fn function_of_order(rng: &mut Rng) -> String {
    let value = one_of(rng, &["id", "s", "f", "list", "nullif(k > 30, true)"]);
    let nulls = one_of(rng, &["", "IGNORE NULLS"]);
    let (count, sign) = (one_of(rng, &COUNTS), one_of(rng, &["", "", "-"]));
    match rng.u8(..10) {
        0 => "row_number()".to_owned(),
        1 => format!("ntile({count})"),
        2 => format!("lag({value}, {sign}{count}) {nulls}"),
        3 => format!("lead({value}, {sign}{count}) {nulls}"),
        4 => format!("lead(m, {count}, 7) {nulls}"),
        5 => format!("first_value({value}) {nulls}"),
        6 => format!("last_value({value}) {nulls}"),
        7 => format!("nth_value({value}, {sign}{count}) {nulls}"),
        8 => "own_rest(id)".to_owned(),
        _ => one_of(rng, &OF_SETS).to_owned(),
    }
}

const WITH_KEYS: &str = "(SELECT *, id / 300 third, CAST(k AS INT UNSIGNED) positive,
    to_timestamp(k * 90000) moment FROM a)";

fn random_query(rng: &mut Rng) -> String {
    let partition = one_of(rng, &["", "", "flag", "k", "d, flag", "third", "f"]);
    let partition =
        if partition.is_empty() { String::new() } else { format!("PARTITION BY {partition}") };
    let way = one_of(rng, &["", "DESC", "NULLS FIRST", "DESC NULLS LAST"]);
    let (units, key, offsets): (_, _, &[&str]) = match rng.u8(..8) {
        0..3 => ("ROWS", one_of(rng, &["id", "s, id", "f, id"]), &COUNTS),
        3 => ("GROUPS", one_of(rng, &["k", "flag", "s", "f"]), &COUNTS),
        4 => ("RANGE", one_of(rng, &["k", "id", "m", "f", "positive"]), &COUNTS),
        5 => ("RANGE", "big", &["100000000000000000", "4000000000000000000"]),
        6 => ("RANGE", "moment", &["INTERVAL '2 days'", "INTERVAL '3 months'"]),
        _ => ("RANGE", one_of(rng, &["flag", "s", "d"]), &[]),
    };
    let function = |_| {
        let is_ordered = key.ends_with("id");
        let mut function =
            if is_ordered { function_of_order(rng) } else { one_of(rng, &OF_SETS).into() };
        // One filter would leave the whole window to DataFusion 55.
        function.truncate(function.find("FILTER").filter(|_| IS_55).unwrap_or(function.len()));
        format!(
            "{function} OVER ({partition} ORDER BY {key} {way} {})",
            random_frame(rng, units, offsets)
        )
    };
    let functions =
        (0..5).map(function).enumerate().map(|(at, function)| format!("{function} w{at}"));
    format!("SELECT id, s, {} FROM {WITH_KEYS}", functions.collect::<Vec<_>>().join(", "))
}

#[tokio::test(flavor = "multi_thread")]
async fn any_function_over_any_frame_gives_datafusions_rows() {
    let rng = &mut seeded_rng();
    for (rig, partitions) in [(Rig::forced(), 3), (Rig::forced(), 1), (Rig::new(256 * MIB), 2)] {
        let sessions = sessions(&rig, partitions, rng);
        for _ in 0..10 {
            set(&sessions[0], &format!("execution.batch_size = {}", rng.usize(5..150))).await;
            check(&sessions, &random_query(rng)).await;
        }
        rig.settle().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_among_other_nodes_give_datafusions_rows() {
    let queries = [
        "SELECT id, count(*) OVER (), median(k) OVER (), lag(d) OVER (ORDER BY id) FROM a",
        "SELECT id, count(DISTINCT f) OVER w, count(DISTINCT d) FILTER (WHERE k > 99) OVER w, \
         count(DISTINCT k) OVER (PARTITION BY k), count(DISTINCT s) OVER (), count(DISTINCT k) OVER () \
         FROM a WINDOW w AS (PARTITION BY flag ORDER BY k)",
        "SELECT count(*) OVER () FROM (SELECT k FROM a GROUP BY k)",
        "SELECT value, row_number() OVER (), lag(value) OVER () FROM range(900)",
        "SELECT row_number() OVER (), s FROM (SELECT s FROM a ORDER BY big, id LIMIT 300)",
        "SELECT id, array_agg(s) OVER w, string_agg(s, ',') OVER w FROM a WINDOW w AS (PARTITION BY k ORDER BY id)",
        "SELECT id, array_agg(s) OVER w, count(DISTINCT d) OVER w FROM a WINDOW w AS (ORDER BY id ROWS 2 PRECEDING)",
        "SELECT id, sum(k + 1) OVER (PARTITION BY id % 3 ORDER BY f * 2 RANGE 5 PRECEDING) FROM a",
        "SELECT id, lag(id, 2) OVER (ORDER BY id), lag(id, 3) OVER (ORDER BY id DESC), \
         nth_value(s, 2) OVER (ORDER BY id DESC), sum(k) OVER (ORDER BY id DESC) FROM sorted",
        "SELECT k, id, sum(m) OVER (PARTITION BY k ORDER BY id) FROM a ORDER BY k, id",
        "SELECT k, id, sum(m) OVER (PARTITION BY k ORDER BY id) FROM a ORDER BY k, id LIMIT 40",
        "SELECT k, max(n) FROM (SELECT k, rank() OVER (PARTITION BY k ORDER BY s) n FROM a) GROUP BY k",
        "SELECT x.id, b.id, n FROM (SELECT id, k, count(*) OVER (PARTITION BY k) n FROM a) x JOIN b USING (k)",
        "SELECT id, count(*) OVER (PARTITION BY side), rank() OVER (PARTITION BY side ORDER BY id) \
         FROM (SELECT id, 1 side FROM sorted UNION ALL SELECT id, 2 FROM sorted)",
        "SELECT id, sum(k) OVER (PARTITION BY id), rank() OVER (PARTITION BY s ORDER BY k) FROM sorted",
        "SELECT id, rank() OVER (ORDER BY k) FROM a WHERE id % 2 = 2",
    ];
    for (rig, partitions) in [(Rig::forced(), 3), (Rig::new(256 * MIB), 1)] {
        let sessions = sessions(&rig, partitions, &mut seeded_rng());
        set(&sessions[0], "execution.batch_size = 64").await;
        for sql in queries {
            check(&sessions, sql).await;
        }
        rig.settle().await;
    }
}

/// Sessions whose table `a` has several partitions. With one, DataFusion plans no exchange.
async fn sessions_with_partitioned_input() -> [SessionContext; 2] {
    let rng = &mut seeded_rng();
    loop {
        let sessions = sessions(&Rig::forced(), 3, rng);
        let scan = plan(&sessions[0], "SELECT k FROM a").await;
        if !text(&scan).contains("DataSourceExec: partitions=1,") {
            return sessions;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stacked_windows_share_one_sort_and_its_order_of_ties() {
    let sessions = sessions_with_partitioned_input().await;
    let sql = "SELECT count(*) FROM (
        SELECT n, row_number() OVER (PARTITION BY flag ORDER BY k) again FROM (
            SELECT flag, k, row_number() OVER (PARTITION BY flag ORDER BY k) n FROM a)
        ) WHERE n = again";
    let plan = check(&sessions, sql).await;
    assert_eq!(
        [WINDOW, "MemweirSortExec"].map(|name| count(&plan, name)),
        [2, 1],
        "{}",
        text(&plan)
    );
    let shown = text(&plan);
    assert!(shown.matches("=Hash(").count() == 1 && count(&plan, "SortExec") == 0, "{shown}");
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_run_side_by_side_unless_their_order_is_wanted_or_their_states_grow() {
    let sessions = sessions_with_partitioned_input().await;
    let window = "SELECT k, id, sum(m) OVER (PARTITION BY k ORDER BY id) n FROM a";
    for (sql, apart) in [
        (window.to_owned(), 2),
        (format!("SELECT id % 7, sum(n) FROM ({window}) GROUP BY 1"), 2),
        (format!("{window} ORDER BY k, id"), 0),
        (window.replace("sum(m)", "median(id)"), 0),
    ] {
        let plan = check(&sessions, &sql).await;
        assert_eq!(text(&plan).matches("partition-wise").count(), apart, "{}", text(&plan));
        let rows = find(&plan, WINDOW).unwrap().metrics().unwrap().output_rows();
        assert_eq!(rows, Some(900), "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_rows_of_each_partition_come_from_a_window() {
    let sessions = sessions(&Rig::forced(), 3, &mut seeded_rng());
    for session in &sessions {
        set(session, "optimizer.enable_window_topn = true").await;
    }
    for functions in [
        "row_number() OVER (PARTITION BY s ORDER BY k DESC, id) n",
        "rank() OVER (PARTITION BY flag ORDER BY s) n",
        "dense_rank() OVER (PARTITION BY flag ORDER BY s) n, rank() OVER (PARTITION BY flag ORDER BY s)",
    ] {
        let sql = format!("SELECT * FROM (SELECT *, {functions} FROM a) WHERE n <= 3");
        let tops = count(&plan(&sessions[1], &sql).await, "PartitionedTopKExec");
        assert_eq!(tops, usize::from(!(IS_55 && functions.starts_with("dense"))), "{sql}");
        check(&sessions, &sql).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_on_input_with_mixed_partitions_sorts_and_restores_the_order() {
    let [ours, stock] = sessions(&Rig::forced(), 1, &mut seeded_rng());
    let planned =
        plan(&stock, "SELECT *, sum(m) OVER (PARTITION BY k ORDER BY id) FROM sorted").await;
    let window = find(&planned, "BoundedWindowAggExec").unwrap();
    let functions = window.downcast_ref::<BoundedWindowAggExec>().unwrap().window_expr().to_vec();
    let scan = Arc::clone(find(&planned, "DataSourceExec").unwrap());
    let linear = BoundedWindowAggExec::try_new(functions, scan, InputOrderMode::Linear, false);
    let linear: Arc<dyn ExecutionPlan> = Arc::new(linear.unwrap());

    let state = ours.state();
    let rule: &dyn PhysicalOptimizerRule = &**state.physical_optimizers().last().unwrap();
    let replaced = rule.optimize(Arc::clone(&linear), state.config_options()).unwrap();
    assert_eq!(count(&replaced, WINDOW), 1, "{}", text(&replaced));
    assert_eq!(run(&ours, replaced).await.unwrap(), run(&stock, linear).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_over_sorted_input_reads_only_its_start() {
    let session = Rig::new(64 * MIB).session(1);
    let sql = "SELECT n FROM (
        SELECT sum(value) OVER w + rank() OVER w + lead(value) OVER w + first_value(value) OVER w n
        FROM range(1000000000000) WINDOW w AS (ORDER BY value)) WHERE n % 2 = 0 LIMIT 5";
    let plan = plan(&session, sql).await;
    assert_eq!(count(&plan, WINDOW), 1, "{}", text(&plan));
    assert_eq!(run(&session, plan).await.unwrap().len(), 5);
}

const LONG_ROWS: &str = "(SELECT value, repeat('x', 3000) || value AS text FROM range(12000))";

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_and_its_results_can_be_larger_than_memory() {
    let rig = Rig::new(24 * MIB);
    let sessions = sessions(&rig, 1, &mut seeded_rng());
    set(&sessions[0], "execution.batch_size = 100").await;
    for function in [
        "max(text) OVER ()",
        "'' || count(DISTINCT text) OVER (ORDER BY value)",
        "lead(text, 11000) OVER (ORDER BY value)",
        "min(lpad(value || '', 5, '0') || text) OVER (ORDER BY value ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)",
        "text || cume_dist() OVER (ORDER BY value)",
    ] {
        let sql = format!(
            "SELECT sum(octet_length(w) * value) FROM (SELECT value, {function} w FROM {LONG_ROWS})"
        );
        check(&sessions, &sql).await;
        assert!(rig.settle().await.spill_written_bytes > 0, "{sql}");
    }
    assert!(rig.runtime.peak_bytes() <= 24 * MIB, "{}", rig.runtime.peak_bytes());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_that_holds_more_than_fits_is_refused_within_the_limit() {
    let rig = Rig::new(24 * MIB);
    let [session, _] = sessions(&rig, 1, &mut seeded_rng());
    set(&session, "execution.batch_size = 100").await;
    let over_long_rows =
        |function| format!("SELECT max(w) FROM (SELECT {function} w FROM {LONG_ROWS})");
    for function in ["own_rest(octet_length(text)) OVER ()", "cardinality(array_agg(text) OVER ())"]
    {
        let error = rows(&session, &over_long_rows(function)).await.unwrap_err();
        assert!(matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)), "{error}");
    }
    let streams = "own_sum(octet_length(text)) OVER (ORDER BY value ROWS 2 PRECEDING)";
    assert_eq!(rows(&session, &over_long_rows(streams)).await.unwrap(), ["9015|"]);
    assert!(rig.runtime.peak_bytes() <= 24 * MIB, "{}", rig.runtime.peak_bytes());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_of_datafusions_own_is_refused_before_its_copy_passes_the_limit() {
    // 23 MiB of rows fit, and their copy does not.
    let table = "(SELECT value, repeat('x', 400) || value AS text FROM range(60000))";
    for frame in ["", "ORDER BY value ROWS BETWEEN CURRENT ROW AND 1000000 FOLLOWING"] {
        let runtime = patient().budget(40 * MIB).spill(false).build().unwrap();
        let session = install(memweir_datafusion::SessionMemory::new(&runtime), 1);
        let sql = format!(
            "SELECT max(text || n) FROM (SELECT text, count(value) OVER ({frame}) AS n FROM {table})"
        );
        let error = rows(&session, &sql).await.unwrap_err().to_string();
        assert!(error.contains("WindowAggExec"), "{error}");
        assert!(runtime.peak_bytes() <= 40 * MIB, "{sql}: {}", runtime.peak_bytes());
    }
}
