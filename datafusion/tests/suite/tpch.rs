//! The 22 queries at a small scale, on Parquet files.

use std::fs::File;
use std::path::Path;
use std::sync::LazyLock;

use datafusion::prelude::SessionContext;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use tpchgen::generators::*;
use tpchgen_arrow::arrow::array::RecordBatchReader;
use tpchgen_arrow::*;

use crate::support::*;
use crate::tpch_queries;

const SCALE: f64 = 0.01;

/// Each table's name and its file.
static FILES: LazyLock<Vec<(&str, Vec<u8>)>> = LazyLock::new(|| {
    let tables: [(_, Box<dyn RecordBatchReader>); 8] = [
        ("customer", Box::new(CustomerArrow::new(CustomerGenerator::new(SCALE, 1, 1)))),
        ("lineitem", Box::new(LineItemArrow::new(LineItemGenerator::new(SCALE, 1, 1)))),
        ("nation", Box::new(NationArrow::new(NationGenerator::new(SCALE, 1, 1)))),
        ("orders", Box::new(OrderArrow::new(OrderGenerator::new(SCALE, 1, 1)))),
        ("part", Box::new(PartArrow::new(PartGenerator::new(SCALE, 1, 1)))),
        ("partsupp", Box::new(PartSuppArrow::new(PartSuppGenerator::new(SCALE, 1, 1)))),
        ("region", Box::new(RegionArrow::new(RegionGenerator::new(SCALE, 1, 1)))),
        ("supplier", Box::new(SupplierArrow::new(SupplierGenerator::new(SCALE, 1, 1)))),
    ];
    let file = |(name, batches): (_, Box<dyn RecordBatchReader>)| {
        let properties =
            WriterProperties::builder().set_max_row_group_row_count(Some(6000)).build();
        let mut writer =
            ArrowWriter::try_new(Vec::new(), batches.schema(), Some(properties)).unwrap();
        batches.for_each(|batch| writer.write(&batch.unwrap()).unwrap());
        (name, writer.into_inner().unwrap())
    };
    tables.into_iter().map(file).collect()
});

async fn register(folder: &Path, sessions: &[&SessionContext]) {
    for (name, bytes) in &*FILES {
        let path = folder.join(format!("{name}.parquet"));
        std::io::Write::write_all(&mut File::create(&path).unwrap(), bytes).unwrap();
        for session in sessions {
            session
                .register_parquet(*name, path.to_str().unwrap(), Default::default())
                .await
                .unwrap();
        }
    }
}

async fn check_query(ours: &SessionContext, stock: &SessionContext, number: i32) {
    for statement in tpch_queries::sql(number, SCALE).split_terminator(';') {
        if statement.trim_start().starts_with("select") {
            let plan = assert_same(ours, stock, statement).await;
            assert_eq!(count(&plan, "HashJoinExec"), 0, "query {number}\n{}", text(&plan));
        } else {
            futures::try_join!(ours.sql(statement), stock.sql(statement)).unwrap();
        }
    }
}

async fn check_all(rig: &Rig) {
    let (folder, ours, stock) = (tempfile::tempdir().unwrap(), rig.session(2), stock(2));
    register(folder.path(), &[&ours, &stock]).await;
    for number in tpch_queries::NUMBERS {
        check_query(&ours, &stock, number).await;
    }
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_22_agree_with_room_to_spare() {
    let rig = Rig::new(1024 * MIB);
    check_all(&rig).await;
    assert_eq!(rig.spilled_bytes(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn all_22_agree_when_forced_to_spill() {
    let rig = Rig::forced();
    check_all(&rig).await;
    assert!(rig.spilled_bytes() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_sessions_share_one_limit() {
    let (rig, folder) = (Rig::new(48 * MIB), tempfile::tempdir().unwrap());
    let (sessions, stock) = ([(); 8].map(|()| rig.session(2)), stock(2));
    register(folder.path(), &sessions.iter().chain([&stock]).collect::<Vec<_>>()).await;
    let runs = sessions.into_iter().zip([3, 5, 9, 10, 13, 18, 20, 21]).map(|(ours, number)| {
        let stock = stock.clone();
        tokio::spawn(async move { check_query(&ours, &stock, number).await })
    });
    futures::future::try_join_all(runs).await.unwrap();
    rig.settle().await;
    assert!(rig.runtime.peak_bytes() <= 48 * MIB, "{}", rig.runtime.peak_bytes());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_narrows_the_scan_of_its_probe_side() {
    let (folder, ours, stock) =
        (tempfile::tempdir().unwrap(), Rig::new(256 * MIB).session(2), stock(2));
    register(folder.path(), &[&ours, &stock]).await;
    // Neither condition says anything about the keys until it is evaluated.
    for (orders, row_groups) in
        [("o_orderkey / 100 = 300", 1), ("o_orderkey % 50000 = 1", 2), ("o_orderkey % 2 = 2", 0)]
    {
        let sql = format!(
            "SELECT l_comment FROM orders JOIN lineitem ON o_orderkey = l_orderkey WHERE {orders}"
        );
        let plan = assert_same(&ours, &stock, &sql).await;
        let mut scan = &plan;
        while let Some(probe_side) = scan.children().last() {
            scan = probe_side;
        }
        let scanned_rows = scan.metrics().unwrap().output_rows().unwrap_or(0);
        assert!(scanned_rows <= row_groups * 6000, "{orders}: {scanned_rows}\n{}", text(&plan));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_is_charged_for_the_row_group_that_it_fetched() {
    let (rig, folder) = (Rig::new(256 * MIB), tempfile::tempdir().unwrap());
    let (session, path) = (rig.session(1), folder.path().join("noise.parquet"));
    let noise = "SELECT md5(CAST(value AS VARCHAR)) AS text FROM range(250000)";
    let copy = format!("COPY ({noise}) TO '{}' OPTIONS (compression uncompressed)", path.display());
    stock(1).sql(&copy).await.unwrap().collect().await.unwrap();
    let file_bytes = path.metadata().unwrap().len() as usize;

    let scan = session.read_parquet(path.to_str().unwrap(), Default::default()).await.unwrap();
    let mut batches = scan.execute_stream().await.unwrap();
    futures::StreamExt::next(&mut batches).await.unwrap().unwrap();
    let trackers = rig.trackers();
    let scan = trackers.iter().find(|tracker| tracker.label.starts_with("DataSourceExec")).unwrap();
    assert!(scan.used_bytes > file_bytes / 10 * 9, "{} of {file_bytes}", scan.used_bytes);
}
