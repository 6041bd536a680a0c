//! Runs contenders in turn, and keeps their medians for the closing table.

use std::num::NonZero;
use std::time::{Duration, Instant};

use comfy_table::{Table, presets};
use criterion::{Criterion, SamplingMode};
use memweir::Bytes;

const DEFAULT_ROUNDS: usize = 5;

pub const FITS: &str = "it is far under the limit";

/// One side of a comparison: its name, and a closure that times so many rounds of the work.
pub type Contender<'a> = (&'static str, Box<dyn FnMut(u64) -> Duration + 'a>);

/// A contender whose every round is one call of `work`.
pub fn looped<'a>(name: &'static str, mut work: impl FnMut() + 'a) -> Contender<'a> {
    (name, Box::new(move |rounds| timed(|| (0..rounds).for_each(|_| work()))))
}

/// A contender whose every round is one call of `work`, which says how long its timed part took.
pub fn repeated<'a>(name: &'static str, mut work: impl FnMut() -> Duration + 'a) -> Contender<'a> {
    (name, Box::new(move |rounds| (0..rounds).map(|_| work()).sum()))
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

pub struct Board {
    criterion: Criterion,
    filter: Option<String>,
    rounds: usize,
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

fn seconds_each(times: &[Duration], operations: usize) -> Vec<f64> {
    times.iter().map(|time| time.as_secs_f64() / operations as f64).collect()
}

fn ratio(samples: &[Vec<f64>], peer: usize) -> f64 {
    median(samples.iter().map(|sample| sample[0] / sample[peer]).collect())
}

impl Board {
    pub fn new() -> Self {
        let criterion =
            Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100));
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(["Work", "memweir", "Peer", "Ratio"]);
        let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
        let rounds = std::env::args().find_map(|argument| {
            let rounds = argument.strip_prefix("--rounds=")?.parse::<NonZero<usize>>();
            Some(rounds.expect("`--rounds=` takes a number from 1").get())
        });
        Self {
            criterion: criterion.measurement_time(Duration::from_millis(200)).nresamples(2000),
            filter,
            rounds: rounds.unwrap_or(DEFAULT_ROUNDS),
            table,
        }
    }

    pub fn wants(&self, group: &str) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.split(',').any(|word| group.contains(word)))
    }

    /// How often to run work that is too slow for criterion.
    pub fn rounds(&self) -> usize {
        self.rounds
    }

    /// Times `contenders`, of which the first is ours, for each of their `operations`.
    ///
    /// Criterion drives the first. The others run the same number of rounds right after each of its
    /// samples, so that a slow moment of the machine falls on all of them.
    pub fn compare(&mut self, work: &str, operations: usize, mut contenders: Vec<Contender<'_>>) {
        let mut samples = Vec::new();
        let mut group = self.criterion.benchmark_group("memweir");
        group.sampling_mode(SamplingMode::Flat).bench_function(work, |bencher| {
            bencher.iter_custom(|rounds| {
                let times: Vec<_> = contenders.iter_mut().map(|(_, run)| run(rounds)).collect();
                samples.push(seconds_each(&times, rounds as usize * operations));
                times[0]
            });
        });
        group.finish();
        // Samples before the last ten are criterion's warm-up.
        let names: Vec<_> = contenders.iter().map(|(name, _)| *name).collect();
        self.add_samples(work, &names, &samples[samples.len().saturating_sub(10)..]);
    }

    /// [`compare`](Self::compare) for work of which one round makes a sample.
    pub fn compare_slow(&mut self, work: &str, operations: usize, mut sides: Vec<Contender<'_>>) {
        let sample = |_| {
            let times: Vec<_> = sides.iter_mut().map(|(_, run)| run(1)).collect();
            seconds_each(&times, operations)
        };
        let samples: Vec<_> = (0..self.rounds).map(sample).collect();
        self.add_samples(work, &sides.iter().map(|(name, _)| *name).collect::<Vec<_>>(), &samples);
    }

    /// Compares the seconds that `measure` gives for `true` with those for `false`, and returns the ratio.
    pub fn alternate(
        &mut self,
        work: &str,
        peer: &str,
        mut measure: impl FnMut(bool) -> f64,
    ) -> f64 {
        let samples: Vec<_> =
            (0..self.rounds).map(|_| vec![measure(true), measure(false)]).collect();
        self.add_samples(work, &["memweir", peer], &samples);
        ratio(&samples, 1)
    }

    /// Each sample has the seconds of each side.
    fn add_samples(&mut self, work: &str, names: &[&str], samples: &[Vec<f64>]) {
        let seconds = |side: usize| median(samples.iter().map(|sample| sample[side]).collect());
        if names.len() == 1 {
            self.note(work, seconds(0));
        }
        for (side, name) in names.iter().enumerate().skip(1) {
            let (work, ours) =
                if side == 1 { (work, time_text(seconds(0))) } else { ("", String::new()) };
            self.add(
                work,
                ours,
                format!("{name} {}", time_text(seconds(side))),
                ratio(samples, side),
            );
        }
    }

    /// Adds a time that has no peer.
    pub fn note(&mut self, work: &str, seconds: f64) {
        self.table.add_row([work.to_owned(), time_text(seconds)]);
    }

    /// Adds a row. `ratio` is our figure over the peer's.
    pub fn add(&mut self, work: &str, ours: String, peer: String, ratio: f64) {
        let digits: usize = if ratio < 0.1 { 4 } else { 2 };
        self.table.add_row([work.to_owned(), ours, peer, format!("{ratio:.digits$}x")]);
    }

    pub fn add_memory(&mut self, work: &str, our_bytes: usize, peer: &str, peer_bytes: usize) {
        let (ours, peer) = (Bytes(our_bytes).to_string(), format!("{peer} {}", Bytes(peer_bytes)));
        self.add(work, ours, peer, our_bytes as f64 / peer_bytes as f64);
    }

    pub fn print(&self) {
        assert!(self.table.row_count() > 0, "no benchmark group matches {:?}", self.filter);
        println!("\n{}", self.table);
    }
}
