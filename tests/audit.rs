//! The audit event, as a host's subscriber gets it.

mod events;

use std::sync::{Arc, Mutex};

use events::{Fields, OnEvent};
use memweir::spill::AsyncOperator;
use memweir::{Driver, Error, Runtime, TrackingAllocator};
use tracing::Subscriber;

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();

#[derive(Default)]
struct AuditLog(Mutex<Vec<Fields>>);

impl AuditLog {
    fn subscriber(self: &Arc<Self>) -> impl Subscriber + use<> {
        let log = Arc::clone(self);
        OnEvent(move |target: &str, fields| {
            if target == "memweir::audit" {
                log.0.lock().unwrap().push(fields);
            }
        })
    }
}

#[test]
fn each_task_has_one_event_when_its_last_handle_goes() {
    let log = Arc::new(AuditLog::default());
    tracing::subscriber::set_global_default(log.subscriber()).unwrap();
    let runtime = Runtime::builder().budget(8 << 20).build().unwrap();

    let query = runtime.query("two\nlines").start().unwrap();
    query.in_scope(|| drop(vec![1u8; 1 << 20]));
    query.spill_counter().add(300, 200);
    let clone = query.clone();
    drop(query);
    assert!(log.0.lock().unwrap().is_empty() && runtime.active_tasks().len() == 1);
    drop(clone);

    let query = runtime.query("bad").start().unwrap();
    let mut driver = Driver::<Vec<u8>>::new(&query, Vec::len);
    driver.add(&query.stage("scan"), |context| {
        AsyncOperator::new(&context, async |_| Err(Error::operator("no such file")))
    });
    futures::executor::block_on(driver).unwrap_err();
    drop(query);

    let [finished, failed] = &log.0.lock().unwrap()[..] else { panic!("not one event each") };
    let fields = ["task", "outcome", "peak_bytes", "spill_written_bytes", "spill_read_bytes"];
    assert_eq!(
        fields.map(|name| &finished[name]),
        [r"two\nlines", "finished", "1048576", "300", "200"]
    );
    assert!(
        failed["outcome"] == "failed" && failed["reason"].contains("no such file"),
        "{failed:?}"
    );
    assert_eq!((runtime.active_tasks().len(), runtime.history().ended_tasks.len()), (0, 2));
}

#[test]
fn events_keep_the_labels_that_an_error_leaves_out() {
    let log = Arc::new(AuditLog::default());
    let _subscribed = tracing::subscriber::set_default(log.subscriber());
    let runtime = Runtime::builder().budget(8 << 20).build().unwrap();
    let [other, victim] = ["secret", "own"].map(|label| runtime.query(label).start().unwrap());
    other.consume(3 << 20);
    victim.consume(6 << 20);
    let error = victim.checkpoint().unwrap_err().to_string();
    drop(victim);

    assert!(error.contains(&format!("task {} 3.0 MiB", other.id())), "{error}");
    assert!(log.0.lock().unwrap()[0]["reason"].contains("secret 3.0 MiB"));
}
