//! The limit is on the whole process, and holds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;

use crate::support::{Sandbox, wide_rows};

/// 100 MB of rows.
const ROWS: i64 = 200_000;

/// The least limit that `line` accepts, in MiB. An unoptimised program's own code takes much of it.
fn least_limit_mib(sandbox: &Sandbox, line: &str) -> u64 {
    let message = sandbox.fail(&format!("{line} --memory-limit 1MiB"));
    let advice = message.split_once("needs --memory-limit ").expect(&message).1;
    advice.split_once("MiB").unwrap().0.parse().unwrap()
}

fn succeed_within(sandbox: &Sandbox, line: &str, limit_mib: u64) -> (String, serde_json::Value) {
    let (stdout, profile) = sandbox.succeed(&format!("{line} --memory-limit {limit_mib}MiB"));
    assert!(
        profile["peak_resident_bytes"].as_u64().unwrap() <= limit_mib << 20,
        "weir {line}: {profile}"
    );
    (stdout, profile)
}

#[test]
fn input_larger_than_the_limit_finishes_within_it_or_fails_without_spill() {
    // The last run of up to 16 MB stays in memory, which must be under a tenth of the input.
    let (sandbox, rows) = (Sandbox::new(), 2 * ROWS);
    sandbox.write("in", &wide_rows(rows));
    let sort = "sort in --by id -o out --threads 16 --spill-compression none";
    let limit_mib = least_limit_mib(&sandbox, sort);
    let (_, profile) = succeed_within(&sandbox, sort, limit_mib);
    assert!(profile["spill_written_bytes"].as_u64() > Some(180_000_000), "{profile}");
    assert!(
        sandbox
            .read("out")
            .column(0)
            .as_primitive::<Int64Type>()
            .values()
            .iter()
            .copied()
            .eq(0..rows)
    );

    let join = "join in in --on id --threads 16";
    let (stdout, _) = succeed_within(&sandbox, join, least_limit_mib(&sandbox, join) + 16);
    assert!(stdout.ends_with(&format!("{rows} rows, the first 20 shown\n")));

    let message = sandbox.fail(&format!("{sort} --no-spill --memory-limit {limit_mib}MiB"));
    for part in [
        &format!("process limit of {limit_mib}.0 MiB"),
        "top holders: sort/sort",
        "leave out --no-spill",
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn copies_take_turns_under_one_limit() {
    let sandbox = Sandbox::new();
    let (alone, _) = sandbox.succeed("tpch --scale 0.01 --query agg");
    // Two shares of 32 MiB, and the margin that grows with the limit.
    let limit_mib = least_limit_mib(&sandbox, "tpch --scale 0.01 --query agg") + 64 + 8;
    let copies = "tpch --scale 0.01 --query agg --copies 8";
    let (first, profile) = succeed_within(&sandbox, &format!("{copies} --threads 8"), limit_mib);
    assert_eq!(first, alone);
    assert_eq!(profile["tasks"].as_array().unwrap().len(), 8);
    assert!((2..8).contains(&profile["most_running_copies"].as_u64().unwrap()), "{profile}");
    let (_, profile) = sandbox.succeed(&format!("{copies} --threads 2 --memory-limit 1GiB"));
    assert_eq!(profile["most_running_copies"], 2);
}

#[test]
fn a_program_whose_name_is_not_utf8_measures_itself() {
    let sandbox = Sandbox::new();
    sandbox.write("in", &wide_rows(10));
    let program = sandbox.path("").join(OsStr::from_bytes(b"weir\xff"));
    std::fs::hard_link(env!("CARGO_BIN_EXE_weir"), &program).unwrap();
    let mut command = Command::new(program);
    let output = command.args(["sort", "in", "--by", "id"]).current_dir(sandbox.path("")).output();
    let (status, stderr) = output.map(|output| (output.status, output.stderr)).unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success() && stderr.contains(" resident, limit "), "{stderr}");
}
