//! What each command gives.

use arrow::array::record_batch;

use crate::support::{Sandbox, cells};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let sales = record_batch!(
        ("shop", Utf8, [Some("b"), Some("a"), None, Some("b"), Some("b")]),
        ("units", Int32, [Some(5), Some(2), Some(7), Some(5), None])
    );
    sandbox.write("sales", &sales.unwrap());
    sandbox.write(
        "shops",
        &record_batch!(("shop", LargeUtf8, ["a", "c"]), ("city", Utf8, ["Oslo", "Lima"])).unwrap(),
    );
    sandbox
}

/// The header, then the rows in byte order.
fn unordered(sandbox: &Sandbox, line: &str) -> Vec<String> {
    let [plain, spilled] = ["", " --force-spill"].map(|flag| {
        let mut rows = cells(&sandbox.succeed(&format!("{line}{flag}")).0);
        rows[1..].sort();
        rows
    });
    assert_eq!(plain, spilled);
    plain
}

#[test]
fn sort_puts_nulls_last_unless_told() {
    let sandbox = sandbox();
    let sorted = |by| cells(&sandbox.succeed(&format!("sort sales --by {by}")).0);
    assert_eq!(sorted("shop:desc,units"), ["shop,units", "b,5", "b,5", "b,NULL", "a,2", "NULL,7"]);
    assert_eq!(sorted("units:desc:nulls-first")[1..3], ["b,NULL", "NULL,7"]);
}

#[test]
fn group_gives_keys_then_aggregates() {
    let line = "group sales --by shop --agg count,sum:units,min:units,max:units,avg:units,count-distinct:units";
    let header = "shop,count,sum_units,min_units,max_units,avg_units,count_distinct_units";
    assert_eq!(
        unordered(&sandbox(), line),
        [header, "NULL,1,7,7,7,7.0,1", "a,1,2,2,2,2.0,1", "b,3,10,5,5,5.0,1"]
    );
    assert_eq!(unordered(&sandbox(), "group sales --agg count"), ["count", "5"]);
}

#[test]
fn join_renames_a_clashing_column_and_knows_each_type() {
    let sandbox = sandbox();
    let joined =
        |kind| unordered(&sandbox, &format!("join sales shops --on shop=shop --type {kind}"));
    assert_eq!(joined("inner"), ["shop,units,shop_right,city", "a,2,a,Oslo"]);
    assert_eq!(joined("right")[1..], ["NULL,NULL,c,Lima", "a,2,a,Oslo"]);
    assert_eq!(joined("semi"), ["shop,units", "a,2"]);
    assert_eq!(["left", "full", "anti", "not-in"].map(|kind| joined(kind).len() - 1), [5, 6, 4, 3]);
}

#[test]
fn window_appends_its_functions() {
    let rows = unordered(
        &sandbox(),
        "window sales --partition-by shop --order-by units --fn row-number,rank,sum:units",
    );
    assert_eq!(
        rows,
        [
            "shop,units,row_number,rank,sum_units",
            "NULL,7,1,1,7",
            "a,2,1,1,2",
            "b,5,1,1,10",
            "b,5,2,1,10",
            "b,NULL,3,3,10"
        ]
    );
}

#[test]
fn output_goes_to_a_file_that_may_be_the_input() {
    let sandbox = sandbox();
    let (stdout, profile) = sandbox.succeed("sort shops --by city -o shops --spill-io threads");
    assert_eq!(stdout, "2 rows\n");
    let expected =
        record_batch!(("shop", LargeUtf8, ["c", "a"]), ("city", Utf8, ["Lima", "Oslo"])).unwrap();
    assert_eq!(sandbox.read("shops"), expected);
    assert_eq!(sandbox.files(), ["profile.json", "sales", "shops"]);
    assert_eq!(
        (&profile["io_mode"], &profile["spill_written_bytes"]),
        (&"threads".into(), &0.into())
    );
    assert!(profile["peak_bytes"].as_u64() > Some(0));
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "in\x1b[2J",
        &record_batch!(("a\x1b[31m", Utf8, ["\x1b]0;title\x07\nnext"])).unwrap(),
    );
    for line in ["sort in\x1b[2J --by a\x1b[31m", "sort in\x1b[2J --by other"] {
        let run = sandbox.run(line);
        assert!(
            run.stderr.contains("\\u{1b}")
                && !(run.stdout + &run.stderr).contains(['\x1b', '\x07'])
        );
    }
}

#[test]
fn every_tpch_query_gives_one_answer_with_and_without_spill() {
    let sandbox = Sandbox::new();
    for (query, last_line) in [
        ("top-orders", "100 rows"),
        ("agg", "1 row"),
        ("join", "1 row"),
        ("sort", "60175 rows, the first 20 shown"),
        ("q13", "33 rows"),
        ("q18", "2 rows"),
    ] {
        let (plain, profile) = sandbox.succeed(&format!("tpch --scale 0.01 --query {query}"));
        assert_eq!(
            (plain.lines().last(), &profile["spill_written_bytes"]),
            (Some(last_line), &0.into())
        );
        let (spilled, profile) =
            sandbox.succeed(&format!("tpch --scale 0.01 --query {query} --force-spill"));
        assert!(profile["spill_written_bytes"].as_u64() > Some(0));
        assert_eq!(plain, spilled);
    }
}

#[test]
fn any_column_can_be_named() {
    let sandbox = Sandbox::new();
    let table = record_batch!(
        ("a", Int32, [1, 2, 3]),
        ("b", Int32, [1, 2, 3]),
        ("a,b", Int32, [3, 1, 2]),
        ("a,net", Int32, [2, 3, 1]),
        ("a:desc", Int32, [2, 1, 3]),
        ("x=\"y\"", Int32, [1, 3, 2]),
        ("\"q\"", Int32, [3, 2, 1]),
        ("", Int32, [3, 1, 2])
    );
    sandbox.write("in", &table.unwrap());
    for (by, expected) in [
        ("a,b", "123"),
        ("\"a,b\"", "231"),
        ("a,net", "312"),
        ("a,net:desc,b", "213"),
        ("a:desc", "321"),
        ("\"a:desc\"", "213"),
        ("\"x=\"\"y\"\"\"", "132"),
        ("\"q\"", "321"),
        ("\"\"", "231"),
    ] {
        let rows = cells(&sandbox.succeed(&format!("sort in --by {by}")).0);
        assert_eq!(rows[1..].iter().map(|row| &row[..1]).collect::<String>(), expected, "{by}");
    }
    assert_eq!(unordered(&sandbox, "group in --agg max:a,net,count"), ["max_a,net,count", "3,3"]);
    assert_eq!(unordered(&sandbox, "join in in --on x=\"y\"=a,x=\"y\"=b --type semi").len(), 4);
    let message = sandbox.fail("sort in --by a,net,\"c,d\"");
    assert!(message.contains("no column \"c,d\"; the columns are: a, b, \"a,b\","), "{message}");
}

#[test]
fn a_partition_joins_a_column_of_the_type_that_it_spells() {
    let sandbox = Sandbox::new();
    std::fs::create_dir_all(sandbox.path("parts/day=2024-01-02/open=true")).unwrap();
    sandbox
        .write("parts/day=2024-01-02/open=true/part", &record_batch!(("id", Int32, [1])).unwrap());
    let days = arrow::array::RecordBatch::try_from_iter([
        ("day", std::sync::Arc::new(arrow::array::Date32Array::from(vec![19_724])) as _),
        ("text", arrow::array::create_array!(Utf8, ["2024-01-02"]) as _),
        ("open", arrow::array::create_array!(Boolean, [true]) as _),
    ]);
    sandbox.write("days", &days.unwrap());
    for line in ["parts days --on day", "parts days --on day=text", "days parts --on open"] {
        assert_eq!(unordered(&sandbox, &format!("join {line}")).len(), 2, "{line}");
    }
}
