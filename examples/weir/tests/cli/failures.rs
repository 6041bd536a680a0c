//! Each failure gives one message and its exit status, and loses nothing.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::{Sandbox, wide_rows};

const EARLIER: &str = "an earlier result";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("in", &wide_rows(2000));
    fs::write(sandbox.path("out"), EARLIER).unwrap();
    sandbox
}

fn assert_untouched(sandbox: &Sandbox) {
    assert_eq!(fs::read_to_string(sandbox.path("out")).unwrap(), EARLIER);
    assert!(sandbox.files().iter().all(|name| !name.starts_with('.')), "{:?}", sandbox.files());
}

#[test]
fn a_wrong_call_exits_2() {
    let sandbox = sandbox();
    for (line, named) in [
        ("sort in --by id --memory-limit lots", "64MiB"),
        ("sort in --by id --memory-limit 0", "more than zero"),
        ("sort in --by id --spill-quota 5%", "10GiB"),
        ("sort in --by id --threads 0", "--threads"),
        ("--no-spill sort in --by id --force-spill", "--no-spill"),
        ("group in --agg median:id", "count-distinct:COL"),
        ("join in in --on id,text --type not-in", "one key"),
        ("tpch --scale 0", "0.001"),
        ("tpch --scale 2 --data in", "--data"),
    ] {
        let run = sandbox.run(line);
        assert!(run.status == Some(2) && run.stderr.contains(named), "weir {line}: {run:?}");
    }
}

#[test]
fn bad_input_and_bad_places_are_named() {
    let sandbox = sandbox();
    let whole = fs::read(sandbox.path("in")).unwrap();
    fs::write(sandbox.path("cut"), &whole[..whole.len() / 2]).unwrap();
    fs::write(sandbox.path("scrambled"), [&whole[..4], &vec![0xff; 4096], &whole[4100..]].concat())
        .unwrap();
    for (line, named) in [
        ("sort absent --by id", "cannot read absent"),
        ("tpch --data absent", "absent/lineitem.parquet"),
        ("sort cut --by id", "cannot read cut: it is damaged"),
        ("sort scrambled --by id", "cannot read scrambled: it is damaged"),
        ("sort in --by di", "no column \"di\"; the columns are: id, text"),
        ("group in --agg sum:text", "\"text\" has type Utf8"),
        ("join in in --on id=text", "cannot compare"),
        ("sort in --by id --spill-dir absent", "absent does not exist"),
        ("sort in --by id --spill-dir /proc", "/proc"),
        (
            "sort in --by id --force-spill --spill-quota 100KB --spill-compression none",
            "raise --spill-quota",
        ),
        ("sort in --by id --memory-limit 900PiB", "--memory-limit"),
        ("sort in --by id --profile absent/profile.json", "cannot write absent/profile.json"),
    ] {
        let message = sandbox.fail(&format!("{line} -o out"));
        assert!(message.contains(named), "weir {line}: {message}");
        assert_untouched(&sandbox);
    }
    assert!(sandbox.fail("sort in --by id -o absent/out").contains("cannot write absent/out"));
}

/// Runs `weir` after `ulimit` with these arguments, and returns its status and its messages.
fn run_limited(sandbox: &Sandbox, limit: &str, line: &str) -> (Option<i32>, String) {
    let script = format!("ulimit {limit}; exec \"$0\" {line}");
    let output = Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_weir")])
        .current_dir(sandbox.path(""))
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_disk_that_fills_leaves_the_old_output() {
    let sandbox = sandbox();
    for (flags, named) in
        [("", "cannot write out: File too large"), ("--force-spill", "limit on file size")]
    {
        // A limit on file size fails a write as a full disk does.
        let (status, message) =
            run_limited(&sandbox, "-f 32", &format!("sort in --by id -o out {flags}"));
        assert!(
            status == Some(1) && message.contains(named) && message.lines().count() == 1,
            "{message}"
        );
        assert_untouched(&sandbox);
    }
}

#[test]
fn too_few_descriptors_are_called_so() {
    let sandbox = sandbox();
    let mut named_files = false;
    for descriptors in 10.. {
        let (status, message) = run_limited(
            &sandbox,
            &format!("-n {descriptors}"),
            "sort in --by id -o out --spill-dir .",
        );
        if status == Some(0) {
            break;
        }
        assert!(
            status == Some(1) && message.contains("Too many open files"),
            "{descriptors}: {message}"
        );
        assert!(!message.contains("damaged"), "{message}");
        named_files |= message.contains("cannot read in") && message.contains("ulimit -n");
        assert_untouched(&sandbox);
    }
    assert!(named_files);
}

#[test]
fn ctrl_c_exits_130_and_no_signal_leaves_a_partial_output() {
    let sandbox = sandbox();
    // A hundred thousand rows of one key, joined with themselves, do not end on their own.
    let keys = arrow::array::Int64Array::from(vec![1; 100_000]);
    sandbox.write(
        "ones",
        &arrow::array::RecordBatch::try_from_iter([("key", std::sync::Arc::new(keys) as _)])
            .unwrap(),
    );
    let folder = sandbox.path("").canonicalize().unwrap();
    let is_output = |descriptor: fs::DirEntry| {
        fs::read_link(descriptor.path())
            .is_ok_and(|file| file.starts_with(&folder) && !file.ends_with("ones"))
            && fs::metadata(descriptor.path()).is_ok_and(|file| file.len() > 0)
    };
    for (signal, status, message) in [("INT", Some(130), "weir: interrupted\n"), ("KILL", None, "")]
    {
        let mut child = sandbox
            .command("join ones ones --on key -o out")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        while !fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten().any(is_output) {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::yield_now();
        }
        let mut shell = Command::new("sh").stdin(Stdio::piped()).spawn().unwrap();
        writeln!(shell.stdin.take().unwrap(), "kill -{signal} {}", child.id()).unwrap();
        assert!(shell.wait().unwrap().success());

        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (status, message.as_bytes()));
        assert_untouched(&sandbox);
    }
}
