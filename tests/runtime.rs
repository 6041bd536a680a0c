//! The runtime as a host builds and uses it.

use std::time::Duration;

use arrow::array::UInt64Array;
use arrow::buffer::{Buffer, ScalarBuffer};
use memweir::error::{BuildError, Limit};
use memweir::spill::{Block, Compression, IoMode, SpillError, SpillStream};
use memweir::{PodArray, Runtime, Settings, Size, SlotPolicy, TrackingAllocator};

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

fn build(settings: &str) -> Result<Runtime, BuildError> {
    Runtime::builder().settings(toml::from_str(settings).unwrap()).build()
}

#[test]
fn settings_load_from_a_file_as_people_write_it() {
    let text = r#"
        budget = "2 GB"
        wait_timeout = "1m 30s"
        spill_quota = "512MiB"
        spill_io = "threads"
        spill_compression = "lz4"

        [groups.reports]
        limit = "80%"
        max_concurrency = 4
        slot_policy = "fixed"
    "#;
    let settings: Settings = toml::from_str(text).unwrap();
    assert_eq!(settings.wait_timeout, Duration::from_secs(90));
    assert_eq!(settings.spill_compression, Compression::Lz4);
    assert_eq!(settings.groups["reports"].slot_policy, SlotPolicy::Fixed);
    assert_eq!(toml::from_str::<Settings>(&toml::to_string(&settings).unwrap()).unwrap(), settings);

    let runtime = build(text).unwrap();
    let (store, reports) = (runtime.spill_store().unwrap(), runtime.group("reports").unwrap());
    assert_eq!((runtime.limit_bytes(), reports.limit_bytes()), (2_000_000_000, 1_600_000_000));
    assert_eq!((store.quota_bytes(), store.io_mode()), (512 << 20, IoMode::Threads));

    let query = runtime.query("q").group(reports).start().unwrap();
    let refusal = query.try_reserve(400_000_001).unwrap_err();
    assert_eq!(refusal.limit_report().unwrap().limit, Limit::GroupShare("reports".into()));
}

#[test]
fn a_misspelt_or_contradictory_setting_is_refused_by_name() {
    let misspelt = toml::from_str::<Settings>("memory_limt = 1").unwrap_err().to_string();
    assert!(misspelt.contains("memory_limt") && misspelt.contains("memory_limit"), "{misspelt}");
    for (settings, named) in [
        (
            "budget = 1000\nmemory_limit = '1GiB'",
            "`budget` cannot be set together with `memory_limit`",
        ),
        ("spill = false\nforce_spill = true", "`force_spill`"),
        ("spill_quota = '10%'", "`spill_quota`"),
        ("memory_limit = '1000PiB'", "`memory_limit`"),
        ("budget = 1000\n[groups.etl]\nlimit = 2000", "group \"etl\": `limit`"),
        ("spill_dirs = ['/no/such/folder']", "/no/such/folder"),
    ] {
        let message = build(settings).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn a_runtime_with_spill_off_opens_no_store() {
    let runtime =
        build("budget = '1MiB'\nspill = false\nspill_dirs = ['/no/such/folder']").unwrap();
    let query = runtime.query("q").force_spill(true).start().unwrap();
    assert!(runtime.spill_store().is_none() && !query.spill_enabled());
    assert!(matches!(runtime.spill_store_in(&[".".into()]), Err(SpillError::Disabled)));
}

#[test]
#[cfg(feature = "fault-injection")]
fn a_host_with_no_default_directory_starts_and_searches_again_when_it_spills() {
    use memweir::spill::{SpillConfig, SpillFaults, SpillQuota, SpillStore};
    let (folder, faults) = (tempfile::tempdir().unwrap(), SpillFaults::new());
    let [absent, file] = ["absent", "file"].map(|name| folder.path().join(name));
    std::fs::write(&file, "").unwrap();
    faults.set_default_directories(&[absent.clone(), file]);
    let config = SpillConfig { allow_ram: true, ..SpillConfig::default() };
    let store = SpillStore::open_with_faults(config, &faults).unwrap();
    let runtime = Runtime::builder().budget(8 << 20).spill_store(store).build().unwrap();
    let store = runtime.spill_store().unwrap();
    let spill = |store: &SpillStore| {
        let query = runtime.query("q").spill_store(store.clone()).start().unwrap();
        let (mut stream, mut block) =
            (SpillStream::default(), Block::try_with_capacity(3).unwrap());
        assert!(block.append([b"row"]));
        let space = query.spill_quota::<SpillQuota>().unwrap().space();
        stream.append(&space, block)?;
        futures::executor::block_on(stream.into_reader(&space, 0).next_block())
            .map(|block| assert_eq!(block.as_deref(), Some(&b"row"[..])))
    };

    store.wait_idle();
    assert_eq!((store.directories().len(), store.open_files(), store.created_files()), (0, 0, 0));
    assert_eq!((store.used_bytes(), store.quota_bytes(), store.is_direct()), (0, 0, false));
    let message = spill(store).unwrap_err().to_string();
    assert!(message.contains("absent: missing, "), "{message}");
    assert!(
        message.contains("file: not a directory") && message.contains("`spill_dirs`"),
        "{message}"
    );

    assert!(runtime.spill_store_in(std::slice::from_ref(&absent)).is_err());
    spill(&runtime.spill_store_in(&[folder.path().into()]).unwrap()).unwrap();

    std::fs::create_dir(&absent).unwrap();
    spill(store).unwrap();
    assert!(store.directories().eq([absent.canonicalize().unwrap()]));
    assert_eq!(runtime.spill_store_in(&[absent]).unwrap().created_files(), 1);
}

#[test]
fn every_store_is_encrypted_unless_the_setting_is_off() {
    let folder = tempfile::tempdir().unwrap();
    let builder = || Runtime::builder().budget(8 << 20).spill_to_ram(true);
    for (runtime, expected) in [
        (builder().build(), true),
        (builder().spill_encryption(false).build(), false),
        (build("budget = '8MiB'\nspill_to_ram = true"), true),
        (build("budget = '8MiB'\nspill_to_ram = true\nspill_encryption = false"), false),
    ] {
        let runtime = runtime.unwrap();
        let other = runtime.spill_store_in(&[folder.path().into()]).unwrap();
        assert_eq!(
            [runtime.spill_store().unwrap().is_encrypted(), other.is_encrypted()],
            [expected; 2]
        );
    }
}

#[test]
fn a_task_spills_to_the_store_that_it_is_given() {
    let runtime = build("budget = '8MiB'\nspill_quota = '1MiB'\nspill_to_ram = true").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let store = runtime.spill_store_in(&[folder.path().into()]).unwrap();
    assert!(store.directories().eq([folder.path().canonicalize().unwrap()]));
    assert_eq!(store.quota_bytes(), 1 << 20);

    let query = runtime.query("q").spill_store(store.clone()).start().unwrap();
    let (mut stream, mut block) = (SpillStream::default(), Block::try_with_capacity(3).unwrap());
    assert!(block.append([b"row"]));
    stream
        .append(&query.spill_quota::<memweir::spill::SpillQuota>().unwrap().space(), block)
        .unwrap();
    assert_eq!((store.used_bytes(), runtime.spill_store().unwrap().used_bytes()), (4096, 0));
}

#[test]
fn budgets_do_not_see_each_other() {
    let [first, second] =
        [(); 2].map(|()| Runtime::builder().budget(Size::Bytes(8 << 20)).build().unwrap());
    let queries = [&first, &second].map(|runtime| runtime.query("q").start().unwrap());
    let rows = queries[0].in_scope(|| vec![1u8; 7 << 20]);
    assert!(queries[0].try_reserve(2 << 20).is_err() && queries[1].try_reserve(8 << 20).is_ok());
    assert_eq!((first.used_bytes(), second.used_bytes()), (rows.len(), 0));
}

#[test]
fn a_pod_array_becomes_an_arrow_buffer_without_a_copy() {
    let runtime = Runtime::builder().budget(8 << 20).build().unwrap();
    let query = runtime.query("q").start().unwrap();
    let mut numbers = PodArray::new();
    query.in_scope(|| numbers.try_extend((0..100_000u32).map(u64::from))).unwrap();
    let (address, charged_bytes) = (numbers.as_ptr(), query.used_bytes());

    let buffer = Buffer::from(bytes::Bytes::from_owner(numbers.into_bytes()));
    let array = UInt64Array::new(ScalarBuffer::from(buffer), None);
    assert_eq!(
        (array.values().as_ptr(), array.len(), array.value(99_999)),
        (address, 100_000, 99_999)
    );
    assert_eq!(query.used_bytes(), charged_bytes);
    drop(array);
    assert_eq!(query.used_bytes(), 0);
}
