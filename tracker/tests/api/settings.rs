//! Settings through serde, and the ones that are refused.

use std::time::Duration;

use memweir_tracker::{
    GroupSettings, MemoryManager, Settings, SettingsError, Size, SlotPolicy, SystemMemory,
};
use serde_json::{from_value, json, to_value};

use crate::{M, holding, manager, query};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, SettingsError>, name: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.starts_with(&format!("`{name}` ")), "{text}");
}

#[test]
fn settings_load_and_survive_a_round_trip() {
    let written = json!({"budget": "512MiB", "overcommit": true, "wait_timeout": "1m 30s"});
    let settings: Settings = from_value(written).unwrap();
    assert_eq!((settings.wait_timeout, settings.spill), (Duration::from_secs(90), true));
    assert_eq!(from_value::<Settings>(to_value(&settings).unwrap()).unwrap(), settings);
    let manager = MemoryManager::new(settings, None).unwrap();
    assert_eq!(manager.limit_bytes(), 512 * M);
    assert!(holding(query(&manager, "q").limit(M), 0).try_reserve(2 * M).is_ok());

    let written = json!({"limit": "2GB", "low_watermark": 1000, "slot_policy": "dynamic"});
    let group: GroupSettings = from_value(written).unwrap();
    assert_eq!([group.limit, group.low_watermark], [2_000_000_000, 1000].map(Size::Bytes));
    assert_eq!(
        (group.high_watermark, group.slot_policy),
        (Size::Percent(85.0), SlotPolicy::Dynamic)
    );
    assert_eq!(from_value::<GroupSettings>(to_value(&group).unwrap()).unwrap(), group);
}

#[test]
fn what_is_not_a_size_or_not_a_setting_is_quoted_in_the_error() {
    for text in ["", "lots", "-1", "-1MiB", "12 parsecs", "101%", "-5%", "NaN%", "%"] {
        let error = from_value::<Settings>(json!({"budget": text})).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{text:?} is not a size")), "{error}");
    }
    let error = from_value::<Settings>(json!({"budgett": 1})).unwrap_err();
    assert!(error.to_string().contains("budgett"));
}

#[test]
fn contradictions_are_refused_by_name() {
    for (name, written) in [
        ("budget", json!({"budget": "1GB", "memory_limit": "1GB"})),
        ("budget", json!({"budget": 0})),
        ("memory_limit", json!({"memory_limit": "0%"})),
        ("memory_limit", json!({"memory_limit": "100PB"})),
        ("wait_timeout", json!({"wait_timeout": "0s"})),
    ] {
        assert_refused(MemoryManager::new(from_value(written).unwrap(), None), name);
    }
    let manager = manager();
    for (name, written) in [
        ("limit", json!({"limit": 0})),
        ("limit", json!({"limit": "101MiB"})),
        ("high_watermark", json!({"limit": "10MiB", "high_watermark": "11MiB"})),
        ("low_watermark", json!({"low_watermark": "90%"})),
        ("max_concurrency", json!({"max_concurrency": 0})),
        ("slot_policy", json!({"slot_policy": "fixed"})),
    ] {
        assert_refused(manager.create_group("g", from_value(written).unwrap()), name);
    }
}

#[test]
fn a_refused_change_leaves_the_limit_as_it_was() {
    let manager = manager();
    let group = manager.create_group("g", GroupSettings::default()).unwrap();
    assert_refused(group.set_limit(101 * M), "limit");
    assert_refused(manager.set_limit(0), "budget");
    assert_eq!([group.limit_bytes(), manager.limit_bytes()], [100 * M; 2]);
}

#[test]
fn the_default_limit_is_nine_tenths_of_the_total() {
    let manager = MemoryManager::new(Settings::default(), None).unwrap();
    let total_bytes = SystemMemory::read().unwrap().total_bytes;
    assert_eq!(manager.limit_bytes(), total_bytes * 9 / 10);
    assert!(manager.snapshot().process.unwrap().resident_bytes > 0);
}
