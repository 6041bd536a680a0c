//! A node's counters, as `EXPLAIN ANALYZE` shows them.

use std::sync::Arc;
use std::time::Duration;

use datafusion::physical_plan::metrics::{
    Count, Gauge, Metric, MetricType, MetricValue, MetricsSet, Time,
};
use memweir::spill::OperatorProfile;

/// Each of `driver_sets` has the profiles of the node's operators, in pipeline order.
pub(super) fn of(driver_sets: &[Vec<OperatorProfile>]) -> MetricsSet {
    let profiles = driver_sets.concat();
    let sum = |part: fn(&OperatorProfile) -> u64| profiles.iter().map(part).sum::<u64>() as usize;
    let most = |part: fn(&OperatorProfile) -> usize| profiles.iter().map(part).max().unwrap_or(0);
    let time_in = |part: fn(&OperatorProfile) -> Duration| time(profiles.iter().map(part).sum());

    let mut summary = vec![
        MetricValue::ElapsedCompute(time_in(|stage| stage.busy_time)),
        MetricValue::SpillCount(count(sum(|stage| stage.revocations))),
        MetricValue::SpilledBytes(count(sum(|stage| stage.spill.written_bytes))),
        MetricValue::SpilledRows(count(sum(|stage| stage.written_rows))),
        MetricValue::PeakMemoryUsage {
            name: "peak_mem_used".into(),
            gauge: gauge(most(|stage| stage.peak_bytes)),
        },
    ];
    // A projection that only renames has no operator.
    let output_rows =
        driver_sets.iter().filter_map(|operators| Some(operators.last()?.output_rows as usize));
    summary.extend(
        output_rows.reduce(|all, rows| all + rows).map(|rows| MetricValue::OutputRows(count(rows))),
    );
    let named_time = |name: &'static str, time| MetricValue::Time { name: name.into(), time };
    let details = [
        MetricValue::Count {
            name: "spill_read_rows".into(),
            count: count(sum(|stage| stage.read_rows)),
        },
        MetricValue::Gauge {
            name: "recursion_depth".into(),
            gauge: gauge(most(|stage| stage.recursion_depth as usize)),
        },
        named_time("partition_time", time_in(|stage| stage.partition_time)),
        named_time("serialise_time", time_in(|stage| stage.serialise_time)),
        named_time("recover_time", time_in(|stage| stage.recover_time)),
    ];

    let mut metrics = MetricsSet::new();
    let summary = summary.into_iter().map(|value| (value, MetricType::Summary));
    for (value, level) in summary.chain(details.map(|value| (value, MetricType::Dev))) {
        metrics.push(Arc::new(Metric::new(value, None).with_type(level)));
    }
    metrics
}

fn count(value: usize) -> Count {
    let count = Count::new();
    count.add(value);
    count
}

fn gauge(value: usize) -> Gauge {
    let gauge = Gauge::new();
    gauge.set(value);
    gauge
}

fn time(duration: Duration) -> Time {
    let time = Time::new();
    time.add_duration(duration);
    time
}
