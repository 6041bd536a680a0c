//! The `sql` example's query file, as different editors save it.

#[path = "../../examples/sql/job/mod.rs"]
#[expect(dead_code, reason = "the test prints nothing")]
pub mod job;

use job::{Job, Output};

use crate::support::stock;

const QUERY: &str = "\
SELECT * FROM (VALUES (1), (2), (3)) AS numbers(n) -- one row is left
WHERE n + 8 <= length('two
lines');
";

#[tokio::test]
async fn line_ends_and_encodings_do_not_change_the_result() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("query.sql");
    for line_end in ["\n", "\r\n", "\r"] {
        let plain = QUERY.replace('\n', line_end);
        let marked = format!("\u{feff}{plain}");
        let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [plain.into_bytes(), marked.into_bytes(), wide] {
            std::fs::write(&path, &bytes).unwrap();
            let job = Job::open(folder.path(), &path).unwrap();
            let output = folder.path().join("result.parquet");
            let rows = job.run(stock(1), Output::File(&output)).await.unwrap();
            assert_eq!(rows, 1, "{line_end:?}, starting {:?}", &bytes[..3]);
        }
    }
}
