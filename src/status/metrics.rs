//! `/metrics`. The series are fixed but for one set for each workload group, so their number does
//! not grow with tasks.

use std::fmt;

use memweir_tracker::{
    Counts, GroupSnapshot, KindTotal, Printable, ProcessSnapshot, Snapshot, TaskKind, TaskOutcome,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use super::spill::StoreReport;
use crate::Runtime;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

pub(super) fn text(runtime: &Runtime) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("memweir");
    registry.register_collector(Box::new(Scrape(runtime.clone())));
    let mut body = String::new();
    text::encode(&mut body, &registry).map(|()| body)
}

#[derive(Debug)]
struct Scrape(Runtime);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (snapshot, mut out) = (self.0.snapshot_of(Vec::clear), Families(encoder));
        out.memory(&snapshot)?;
        snapshot.process.as_ref().map_or(Ok(()), |process| out.process(process))?;
        out.kinds(&snapshot.totals)?;
        out.groups(&snapshot.groups)?;
        StoreReport::read(&self.0).map_or(Ok(()), |store| out.store(&store))?;
        out.totals(&snapshot, &self.0.history().counts)
    }
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

fn kind_label(kind: TaskKind) -> Labels {
    label("kind", kind.to_string().to_lowercase())
}

/// The format escapes quotes and line feeds, and would pass other control characters on.
fn group_label(group: &GroupSnapshot) -> Labels {
    // Doubling the name's own backslashes first keeps two names from becoming one series.
    label("group", Printable(&group.name.replace('\\', r"\\")))
}

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: usize) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&(value as i64))
    }

    fn gauges(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, usize)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        (series.into_iter()).try_for_each(|(labels, value)| {
            family.encode_family(&labels)?.encode_gauge(&(value as i64))
        })
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        ConstCounter::new(value).encode(self.0.encode_descriptor(
            name,
            help,
            None,
            MetricType::Counter,
        )?)
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        (series.into_iter()).try_for_each(|(labels, value)| {
            ConstCounter::new(value).encode(family.encode_family(&labels)?)
        })
    }

    fn memory(&mut self, snapshot: &Snapshot) -> fmt::Result {
        let leftover_bytes = snapshot.leftovers.iter().map(|leftover| leftover.used_bytes).sum();
        self.gauge("limit_bytes", "The process limit, or the budget", snapshot.limit_bytes)?;
        self.gauge("used_bytes", "Live bytes of all tasks", snapshot.used_bytes)?;
        self.gauge("peak_bytes", "The most that tasks have used", snapshot.peak_bytes)?;
        self.gauge("reserved_bytes", "Reserved and not allocated", snapshot.reserved_bytes)?;
        self.gauge("revocable_bytes", "What tasks could spill", snapshot.revocable_bytes)?;
        self.gauge("cached_bytes", "What can be given back at once", snapshot.cached_bytes)?;
        self.gauge("leftover_bytes", "Still owned by ended tasks", leftover_bytes)
    }

    fn process(&mut self, process: &ProcessSnapshot) -> fmt::Result {
        self.gauge("resident_bytes", "Resident memory", process.resident_bytes)?;
        self.gauge("peak_resident_bytes", "Its sampled peak", process.peak_resident_bytes)?;
        self.gauge("soft_limit_bytes", "Where a Minor GC starts", process.soft_limit_bytes)?;
        let parts = &process.resident_parts;
        let parts = [
            ("code", parts.code_bytes),
            ("task", parts.task_bytes),
            ("unowned", parts.unowned_bytes),
            ("allocator_cached", parts.allocator_cached_bytes),
            ("unused_page", parts.unused_page_bytes),
            ("other", parts.other_bytes),
        ];
        let parts = parts.map(|(part, bytes)| (label("part", part), bytes));
        self.gauges("resident_part_bytes", "What resident memory is made of", parts)
    }

    fn kinds(&mut self, totals: &[KindTotal]) -> fmt::Result {
        let each = |value: fn(&KindTotal) -> usize| {
            totals.iter().map(move |total| (kind_label(total.kind), value(total)))
        };
        self.gauges("kind_used_bytes", "Live bytes by kind", each(|total| total.used_bytes))?;
        self.gauges("kind_peak_bytes", "Their sampled peak", each(|total| total.peak_bytes))?;
        let tasks = totals.iter().flat_map(|total| {
            let others = [
                ("queued", total.queued_tasks),
                ("paused", total.paused_tasks),
                ("spilling", total.spilling_tasks),
                ("cancelled", total.cancelled_tasks),
            ];
            let running = total.tasks - others.iter().map(|(_, tasks)| tasks).sum::<usize>();
            [("running", running)].into_iter().chain(others).map(|(state, tasks)| {
                ([kind_label(total.kind), label("state", state)].concat(), tasks)
            })
        });
        self.gauges("tasks", "Tasks that have not ended", tasks)
    }

    fn groups(&mut self, groups: &[GroupSnapshot]) -> fmt::Result {
        let mut each = |name, help, value: fn(&GroupSnapshot) -> usize| {
            self.gauges(name, help, groups.iter().map(|group| (group_label(group), value(group))))
        };
        each("group_limit_bytes", "A group's limit", |group| group.limit_bytes)?;
        each("group_used_bytes", "Live bytes of its tasks", |group| group.used_bytes)?;
        each("group_peak_bytes", "The most that they have used", |group| group.peak_bytes)?;
        each("group_running_slots", "Slots that they take", |group| group.running_slots)?;
        each("group_queued_tasks", "Its tasks that wait to start", |group| group.queued_tasks)
    }

    fn store(&mut self, store: &StoreReport) -> fmt::Result {
        // A quota can be `u64::MAX`, and a gauge is signed.
        let quota_bytes = store.quota_bytes.min(i64::MAX as u64) as usize;
        self.gauge("spill_disk_bytes", "Spill data on disk", store.used_bytes as usize)?;
        self.gauge("spill_quota_bytes", "The most that may be", quota_bytes)?;
        self.gauge("spill_open_files", "Spill files that are open", store.open_files)?;
        let mode = [label("mode", &store.io_mode), label("direct", store.direct_io)].concat();
        self.gauges("spill_io", "Always 1; its labels give the I/O mode", [(mode, 1)])
    }

    fn totals(&mut self, snapshot: &Snapshot, counts: &Counts) -> fmt::Result {
        self.counter("spill_written_bytes", "Written to disk", snapshot.spill_written_bytes)?;
        self.counter("spill_read_bytes", "Read from disk", snapshot.spill_read_bytes)?;
        self.counter("spill_requests", "Requests to spill", counts.spill_requests)?;
        self.counter("pauses", "Reservations that had to wait", counts.pauses)?;
        self.counter("queued_tasks", "Tasks that had to wait to start", counts.queued_tasks)?;
        self.counter("cancellations", "Tasks cancelled for any reason", counts.cancellations)?;
        let gcs = [("minor", counts.minor_gcs), ("full", counts.full_gcs)];
        self.counters("gcs", "GCs started", gcs.map(|(level, gcs)| (label("level", level), gcs)))?;
        // Zeros too, or a rate would miss the first of each.
        let ended = TaskKind::ALL.into_iter().flat_map(|kind| {
            TaskOutcome::ALL.map(|outcome| {
                let count = counts
                    .ended
                    .iter()
                    .find(|count| (count.kind, count.outcome) == (kind, outcome));
                (
                    [kind_label(kind), label("outcome", outcome)].concat(),
                    count.map_or(0, |count| count.tasks),
                )
            })
        });
        self.counters("ended_tasks", "Tasks that have ended", ended)
    }
}
