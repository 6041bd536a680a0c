//! Runs contenders under criterion, and keeps their medians for the closing table.

use std::time::{Duration, Instant};

use comfy_table::{Table, presets};
use criterion::{Criterion, SamplingMode};

/// One side of a comparison: its name, and a closure that times so many rounds of the work.
pub type Contender<'a> = (&'static str, Box<dyn FnMut(u64) -> Duration + 'a>);

/// A contender whose every round is one call of `work`.
pub fn looped<'a>(name: &'static str, mut work: impl FnMut() + 'a) -> Contender<'a> {
    (name, Box::new(move |rounds| timed(|| (0..rounds).for_each(|_| work()))))
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Our figure over the peer's.
    AtMost(f64),
    /// The peer's figure over ours.
    Faster(f64),
    None,
}

/// Our median seconds for one operation, and the median of its ratios to the peer's.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub ours: f64,
    pub ratio: f64,
}

pub struct Board {
    criterion: Criterion,
    filter: Option<String>,
    table: Table,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn time_text(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (unit, name) = units.into_iter().find(|&(unit, _)| seconds >= unit).unwrap_or((1e-9, "ns"));
    format!("{:.2} {name}", seconds / unit)
}

fn verdict(holds: bool, target: String) -> String {
    format!("{target}: {}", if holds { "met" } else { "MISSED" })
}

impl Board {
    pub fn new() -> Self {
        let criterion =
            Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100));
        let mut table = Table::new();
        table
            .load_style(presets::ASCII_MARKDOWN)
            .set_header(["Work", "memweir", "Peer", "Ratio", "Target"]);
        let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
        Self {
            criterion: criterion.measurement_time(Duration::from_millis(200)).nresamples(2000),
            filter,
            table,
        }
    }

    pub fn wants(&self, group: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.split(',').any(|word| group.contains(word)))
    }

    /// Times `contenders`, of which the first is ours and the second the peer that `target` is about.
    ///
    /// Criterion drives the first. The others run the same number of rounds right after each of its
    /// samples, so that a slow moment of the machine falls on all of them.
    pub fn compare(
        &mut self,
        work: &str,
        operations: usize,
        target: Target,
        mut contenders: Vec<Contender<'_>>,
    ) -> Outcome {
        let mut samples = vec![Vec::new(); contenders.len()];
        let mut group = self.criterion.benchmark_group("memweir");
        group.sampling_mode(SamplingMode::Flat).bench_function(work, |bencher| {
            bencher.iter_custom(|rounds| {
                let times: Vec<_> = contenders.iter_mut().map(|(_, run)| run(rounds)).collect();
                let each = times
                    .iter()
                    .map(|time| time.as_secs_f64() / (rounds as f64 * operations as f64));
                samples.iter_mut().zip(each).for_each(|(samples, seconds)| samples.push(seconds));
                times[0]
            });
        });
        group.finish();

        // Samples before the last ten are criterion's warm-up.
        let samples: Vec<&[f64]> =
            samples.iter().map(|all| &all[all.len().saturating_sub(10)..]).collect();
        let mut outcome = Outcome { ours: median(samples[0].to_vec()), ratio: f64::NAN };
        for (place, ((name, _), theirs)) in contenders.iter().zip(&samples).enumerate().skip(1) {
            let ratio = median(
                samples[0].iter().zip(*theirs).map(|(ours, theirs)| ours / theirs).collect(),
            );
            let peer = format!("{name} {}", time_text(median(theirs.to_vec())));
            if place == 1 {
                outcome.ratio = ratio;
                self.add(work, time_text(outcome.ours), peer, ratio, target);
            } else {
                self.add("", String::new(), peer, ratio, Target::None);
            }
        }
        outcome
    }

    /// Times work that has a bound in place of a peer.
    pub fn bound(&mut self, work: &str, operations: usize, most: Duration, ours: Contender<'_>) {
        let seconds = self.compare(work, operations, Target::None, vec![ours]).ours;
        let target = verdict(seconds <= most.as_secs_f64(), format!("at most {most:?}"));
        self.table.add_row([
            work.to_owned(),
            time_text(seconds),
            String::new(),
            String::new(),
            target,
        ]);
    }

    /// Adds a time that has neither a peer nor a bound.
    pub fn note(&mut self, work: &str, seconds: f64) {
        self.table.add_row([work.to_owned(), time_text(seconds)]);
    }

    /// Adds a row. `ratio` is our figure over the peer's.
    pub fn add(&mut self, work: &str, ours: String, peer: String, ratio: f64, target: Target) {
        let (ratio, target) = match target {
            Target::AtMost(most) => {
                (format!("{ratio:.2}x"), verdict(ratio <= most, format!("at most {most}x")))
            }
            Target::Faster(least) => (
                format!("{:.2}x faster", 1.0 / ratio),
                verdict(1.0 / ratio >= least, format!("at least {least}x")),
            ),
            Target::None => (format!("{ratio:.2}x"), String::new()),
        };
        self.table.add_row([work.to_owned(), ours, peer, ratio, target]);
    }

    pub fn add_memory(
        &mut self,
        work: &str,
        our_bytes: usize,
        peer: &str,
        peer_bytes: usize,
        target: Target,
    ) {
        let peer = format!("{peer} {}", memweir::Bytes(peer_bytes));
        self.add(
            work,
            memweir::Bytes(our_bytes).to_string(),
            peer,
            our_bytes as f64 / peer_bytes as f64,
            target,
        );
    }

    pub fn print(&self) {
        assert!(self.table.row_count() > 0, "no benchmark group matches {:?}", self.filter);
        println!("\n{}", self.table);
    }
}
