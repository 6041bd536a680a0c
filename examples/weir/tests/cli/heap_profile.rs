//! `--heap-profile` writes a file however the run ends.

use std::fs::File;
use std::io::Read;

use crate::support::{Sandbox, wide_rows};

/// The strings of a pprof file appear in it as they are.
fn unzipped(sandbox: &Sandbox, name: &str) -> String {
    let mut bytes = Vec::new();
    let file = File::open(sandbox.path(name)).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn the_peak_is_written_after_a_success_and_after_a_failure() {
    let sandbox = Sandbox::new();
    sandbox.write("in", &wide_rows(40_000));
    sandbox.succeed("sort in --by id --heap-profile good.pb.gz");
    sandbox.fail("sort in --by id --force-spill --spill-quota 1MB --spill-compression none --heap-profile bad.pb.gz");
    for name in ["good.pb.gz", "bad.pb.gz"] {
        let text = unzipped(&sandbox, name);
        for part in ["inuse_space", "task_id", "operator", "operators/src/"] {
            assert!(text.contains(part), "{name} lacks {part}");
        }
    }

    sandbox.fail("sort in --by id --memory-limit 1MiB --heap-profile empty.pb.gz");
    assert!(unzipped(&sandbox, "empty.pb.gz").contains("inuse_space"));
    let message = sandbox.fail("sort in --by id --heap-profile missing/heap.pb.gz");
    assert!(message.contains("cannot write missing/heap.pb.gz"), "{message}");
}
