//! What a session had before `install`, and what `SET` changes after it, still holds.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::Result;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SpillFile, TempFileFactory};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::StreamExt;
use memweir_datafusion::SessionMemory;

use crate::lifecycle::{LARGE_JOIN, assert_exhausted};
use crate::support::*;

fn with_disk(rig: &Rig, mode: DiskManagerMode) -> SessionContext {
    let disk = DiskManager::builder().with_mode(mode);
    let environment = RuntimeEnvBuilder::new().with_disk_manager_builder(disk).build_arc().unwrap();
    let context = SessionContext::new_with_config_rt(SessionConfig::new(), environment);
    SessionMemory::new(&rig.runtime).install(context)
}

fn count_of_large_join() -> String {
    format!("SELECT count(text) FROM ({LARGE_JOIN})").replace("4000000", "200000")
}

/// How many files this process has open in `folder`. Spill files have no name there.
fn open_files_in(folder: &Path) -> usize {
    let open = std::fs::read_dir("/proc/self/fd").unwrap();
    open.filter_map(|entry| entry.ok()?.path().read_link().ok())
        .filter(|target| target.starts_with(folder))
        .count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disabled_disk_manager_means_no_spill() {
    for rig in [Rig::new(16 * MIB), Rig::forced()] {
        let session = with_disk(&rig, DiskManagerMode::Disabled);
        let small = "SELECT count(*) FROM range(900) a JOIN range(9000) b USING (value)";
        assert_eq!(rows(&session, small).await.unwrap(), ["900|"]);
        let error = rows(&session, &LARGE_JOIN.replace("40)", "400)")).await.unwrap_err();
        assert_exhausted(&error, "DiskManager is disabled");
        assert_eq!(rig.spilled_bytes(), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_spills_in_its_own_directories() {
    let (rig, parent) = (Rig::new(16 * MIB), tempfile::tempdir().unwrap());
    let [given, set] =
        ["given", "set"].map(|name| parent.path().canonicalize().unwrap().join(name));
    let session = with_disk(&rig, DiskManagerMode::Directories(vec![given.clone()]));
    // DataFusion 55 makes an empty folder when a manager is built.
    let left = std::fs::read_dir(&given).unwrap().count();
    assert_eq!(left, usize::from(IS_55), "a kill would leave this behind");
    for folder in [&given, &set] {
        let mut batches = session.sql(LARGE_JOIN).await.unwrap().execute_stream().await.unwrap();
        batches.next().await.unwrap().unwrap();
        assert!(open_files_in(folder) > 0, "{folder:?}");
        assert_eq!(rig.runtime.spill_store().unwrap().created_files(), 0);
        let sql = format!("SET datafusion.runtime.temp_directory = '{}'", set.display());
        session.sql(&sql).await.unwrap();
    }
}

/// DataFusion 55 refuses to build such a session.
#[cfg(not(feature = "datafusion-55"))]
#[tokio::test(flavor = "multi_thread")]
async fn a_directory_that_cannot_be_used_fails_only_a_query_that_needs_it() {
    let (rig, parent) = (Rig::new(16 * MIB), tempfile::tempdir().unwrap());
    let missing = parent.path().join("no/such");
    let session = with_disk(&rig, DiskManagerMode::Directories(vec![missing.clone()]));
    assert_eq!(rows(&session, "SELECT 1").await.unwrap(), ["1|"]);
    let error = rows(&session, &count_of_large_join()).await.unwrap_err();
    assert_exhausted(&error, "the session's directories cannot be used");
    assert_eq!(rig.spilled_bytes(), 0);

    std::fs::create_dir_all(missing).unwrap();
    assert_eq!(rows(&session, &count_of_large_join()).await.unwrap(), ["199994|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hosts_own_file_factory_gets_all_that_is_spilled() {
    struct Counting(Arc<DiskManager>, AtomicUsize);
    impl TempFileFactory for Counting {
        fn create_temp_file(&self, description: &str) -> Result<Arc<dyn SpillFile>> {
            self.1.fetch_add(1, Ordering::Relaxed);
            self.0.create_tmp_file(description)
        }
    }
    let files = Arc::new(Counting(Arc::new(DiskManager::builder().build().unwrap()), 0.into()));
    let rig = Rig::new(48 * MIB);
    let session = with_disk(&rig, DiskManagerMode::Custom(Arc::clone(&files) as _));
    let before = files.1.load(Ordering::Relaxed);
    let sql = "SELECT repeat(CAST(value AS VARCHAR), 30) FROM range(200000) ORDER BY 1";
    assert_eq!(rows(&session, sql).await.unwrap().len(), 200_000);
    assert!(files.1.load(Ordering::Relaxed) > before && rig.spilled_bytes() == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn setting_a_memory_limit_limits_each_query_until_it_is_reset() {
    let rig = Rig::new(256 * MIB);
    let session = rig.session(1);
    let hoard = "SELECT cardinality(array_agg(value)) FROM range(2500000)";
    session.sql("SET datafusion.runtime.memory_limit = '12M'").await.unwrap();
    assert_exhausted(&rows(&session, hoard).await.unwrap_err(), "12.0 M");
    assert_eq!(rows(&session, &count_of_large_join()).await.unwrap(), ["199994|"]);
    assert!(rig.spilled_bytes() > 0 && rig.settle().await.peak_bytes <= 12 * MIB);

    session.sql("SET datafusion.runtime.memory_limit = '1M'").await.unwrap();
    assert_exhausted(&rows(&session, &count_of_large_join()).await.unwrap_err(), "HashJoinInput");
    assert_eq!(rows(&session, "SELECT sum(value) FROM range(5)").await.unwrap(), ["10|"]);

    session.sql("SET datafusion.runtime.memory_limit = '8M'").await.unwrap();
    let joins = (0..16).map(|n| format!(" JOIN range(9) t{n} ON t.value = t{n}.value"));
    let many_joins = format!("SELECT count(*) FROM range(9) t{}", String::from_iter(joins));
    assert_eq!(rows(&session, &many_joins).await.unwrap(), ["9|"]);

    session.sql("RESET datafusion.runtime.memory_limit").await.unwrap();
    assert_eq!(rows(&session, hoard).await.unwrap(), ["2500000|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn setting_a_directory_size_limits_what_a_query_spills() {
    let rig = Rig::new(16 * MIB);
    let session = rig.session(1);
    session.sql("SET datafusion.runtime.max_temp_directory_size = '1M'").await.unwrap();
    assert_exhausted(
        &rows(&session, &count_of_large_join()).await.unwrap_err(),
        "max_temp_directory_size` is 1.0 MiB",
    );
    session.sql("RESET datafusion.runtime.max_temp_directory_size").await.unwrap();
    assert_eq!(rows(&session, &count_of_large_join()).await.unwrap(), ["199994|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn prepared_statements_outlast_installing() {
    let statements = [
        ("plain", "AS SELECT count(*) FROM t", ""),
        (
            "typed",
            "(INT, VARCHAR) AS SELECT $2, n + $1 FROM t JOIN range(9) ON n = value",
            "('4', 5)",
        ),
        ("untyped", "AS SELECT $2, $1 LIMIT $3", "(1.5, 'x', 1)"),
        ("unused", "(INT, INT) AS SELECT n FROM t WHERE n = $1 AND (true OR n = $2)", "(2, 7)"),
        ("\"Odd \"\"name\"\" ก้\\\"", "AS SELECT n FROM t WHERE n < $1", "(2)"),
        ("adding", "AS INSERT INTO t VALUES ($1), ($2)", "(8, 9)"),
    ];
    let (rig, mut sessions) = (Rig::new(256 * MIB), [stock(2), stock(2)]);
    for session in &sessions {
        session.sql("CREATE TABLE t(n INT) AS VALUES (1), (2), (3)").await.unwrap();
        for (name, definition, _) in statements {
            session.sql(&format!("PREPARE {name} {definition}")).await.unwrap();
        }
    }
    for _ in 0..2 {
        let [ours, stock] = sessions;
        sessions = [SessionMemory::new(&rig.runtime).install(ours), stock];
        for (name, _, parameters) in statements {
            let sql = format!("EXECUTE {name}{parameters}");
            let plan = assert_same(&sessions[0], &sessions[1], &sql).await;
            assert_eq!(count(&plan, "MemweirQueryExec"), 1);
        }
    }
    assert!(sessions[0].sql("EXECUTE typed('many', 5)").await.is_err());
    sessions[0].sql("DEALLOCATE typed").await.unwrap();
    assert!(sessions[0].sql("EXECUTE typed(4, 5)").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn url_tables_outlast_installing_and_a_clone_stays_as_it_was() {
    let (rig, folder) = (Rig::new(256 * MIB), tempfile::tempdir().unwrap());
    let path = folder.path().join("t.csv");
    std::fs::write(&path, "n\n7\n").unwrap();
    let session = SessionMemory::new(&rig.runtime).install(stock(2).enable_url_table());
    assert_eq!(
        rows(&session, &format!("SELECT n FROM '{}'", path.display())).await.unwrap(),
        ["7|"]
    );

    let clone = stock(2);
    let _installed = SessionMemory::new(&rig.runtime).install(clone.clone());
    assert_eq!(count(&plan(&clone, "SELECT 1").await, "MemweirQueryExec"), 0);
}
