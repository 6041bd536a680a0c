//! DataFusion's own spilling, on memweir's storage.

use std::io::Write;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt};
use memweir_testing::seeded_rng;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_file_can_be_read_while_it_is_written_and_again() {
    let rig = Rig::new(64 * MIB);
    let outcome = as_operator(&rig.session(1), async |context| {
        let file = context.runtime_env().disk_manager.create_tmp_file("test")?;
        let (mut writer, mut follower) = (file.open_writer()?, file.read_stream()?);
        let (rng, mut written, mut followed) = (&mut seeded_rng(), Vec::new(), Vec::new());
        for _ in 0..60 {
            let length = [1, rng.usize(..300_000), (128 << 10) - written.len() % (128 << 10)]
                [rng.usize(..3)];
            let piece: Vec<u8> = std::iter::repeat_n(rng.u8(..), length).collect();
            writer.write_all(&piece)?;
            writer.flush()?;
            written.extend(piece);
            while followed.len() < written.len() && rng.u8(..4) > 0 {
                followed.extend(follower.next().await.unwrap()?);
            }
        }
        writer.finish()?;
        assert!(writer.write(b"late").is_err());
        assert_eq!(file.size(), Some(written.len() as u64));

        followed.extend(follower.try_collect::<Vec<_>>().await?.concat());
        let again = file.read_stream()?.try_collect::<Vec<_>>().await?.concat();
        assert!(followed == written && again == written);
        Result::Ok(())
    });
    outcome.await.unwrap();
    assert!(rig.settle().await.spill_written_bytes > MIB as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sort_and_an_aggregation_of_datafusions_own_finish_on_disk() {
    let table = "(SELECT value, make_array(value * 7919 % 60013) AS key, \
                 repeat('x', 400) || value AS text FROM range(60000))";
    let queries = [
        format!(
            "SELECT sum(n * value) FROM (SELECT value, length(text) * row_number() OVER (ORDER BY key) AS n FROM {table})"
        ),
        format!(
            "SELECT count(*), sum(n) FROM (SELECT bit_xor(value) AS n FROM {table} GROUP BY text)"
        ),
    ];
    for sql in queries {
        let rig = Rig::new(40 * MIB);
        let found = rows_inside_a_table(&rig.session(1), &sql).await.unwrap();
        assert_eq!(found, rows(&stock(1), &sql).await.unwrap(), "{sql}");
        assert!(rig.settle().await.spill_written_bytes > 0, "{sql}");
        assert!(rig.runtime.peak_bytes() <= 40 * MIB, "{sql}: {}", rig.runtime.peak_bytes());
    }
}
