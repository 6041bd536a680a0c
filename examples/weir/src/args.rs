//! The command line.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use memweir::error::BuildError;
use memweir::spill::{Compression, IoChoice};
use memweir::{Runtime, Size};
use memweir_operators::JoinType;

use crate::tpch;

/// Runs queries on Parquet files within a memory limit, and finishes on disk when they do not fit.
///
/// An input is a Parquet file or a folder of them. Without -o, the first rows and the row count are
/// printed. The profile goes to standard error.
///
/// A column is named as it is, commas included. Where that is ambiguous, put the name in double
/// quotes, as in SQL: --by '"a,b":desc'.
#[derive(Debug, Parser)]
#[command(name = "weir", version)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a query on TPC-H data
    Tpch {
        #[arg(long, value_enum, default_value_t)]
        query: tpch::Query,
        /// Generate the data at this scale, once, into the user's cache folder
        #[arg(long, value_name = "N", default_value_t = 1.0, value_parser = parse_scale, conflicts_with = "data")]
        scale: f64,
        /// Use a folder of lineitem.parquet, orders.parquet and so on
        #[arg(long, value_name = "DIR")]
        data: Option<PathBuf>,
        /// Submit this many copies of the query at once, under the one limit
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
        copies: u16,
    },
    /// Sort rows
    Sort {
        input: PathBuf,
        /// NULLs come last unless a key says otherwise
        #[arg(long, required = true, value_name = "COL[:desc][:nulls-first]")]
        by: Vec<String>,
    },
    /// Group rows, and aggregate each group
    Group {
        input: PathBuf,
        /// Without it, all rows are one group
        #[arg(long, value_name = "COL", required_unless_present = "agg")]
        by: Vec<String>,
        /// count, count:COL, sum:COL, min:COL, max:COL, avg:COL or count-distinct:COL
        #[arg(long, value_name = "FUNCTION")]
        agg: Vec<String>,
    },
    /// Join two inputs; the smaller one should be RIGHT
    Join {
        left: PathBuf,
        right: PathBuf,
        /// One name alone stands for the same column on both sides
        #[arg(long, required = true, value_name = "LCOL=RCOL")]
        on: Vec<String>,
        #[arg(long = "type", value_name = "TYPE", value_enum, default_value_t)]
        kind: JoinKind,
    },
    /// Add window functions to every row
    Window {
        input: PathBuf,
        #[arg(long, value_name = "COL")]
        partition_by: Vec<String>,
        #[arg(long, value_name = "COL[:desc][:nulls-first]")]
        order_by: Vec<String>,
        /// row-number, rank, or sum:COL over the whole partition
        #[arg(long = "fn", required = true, value_name = "FUNCTION")]
        functions: Vec<String>,
    },
    #[command(hide = true)]
    Generate(tpch::generate::Request),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum JoinKind {
    #[default]
    Inner,
    Left,
    Right,
    Full,
    Semi,
    Anti,
    NotIn,
}

impl From<JoinKind> for JoinType {
    fn from(kind: JoinKind) -> Self {
        match kind {
            JoinKind::Inner => Self::Inner,
            JoinKind::Left => Self::Left,
            JoinKind::Right => Self::Right,
            JoinKind::Full => Self::Full,
            JoinKind::Semi => Self::Semi,
            JoinKind::Anti => Self::Anti,
            JoinKind::NotIn => Self::NotIn,
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SpillIo {
    /// The page cache while memory is spare beyond the limit, and then direct I/O
    Auto,
    /// Direct I/O, through io_uring where the host allows it
    #[value(alias = "io_uring")]
    Direct,
    /// Direct I/O on threads
    Threads,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SpillCompression {
    Auto,
    None,
    Lz4,
    Zstd,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// Write the result to this Parquet file, whole or not at all
    #[arg(short, long, global = true, value_name = "OUT.parquet")]
    pub output: Option<PathBuf>,
    /// The most resident memory for the whole process, like 64MiB, 2GB or 50% [default: 90%]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<Size>,
    /// The most threads that run operators; fewer run if memory is short [default: all cores]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Also write the profile as JSON
    #[arg(long, global = true, value_name = "FILE.json")]
    pub profile: Option<PathBuf>,
    /// Write which code held the memory at the peak, for pprof, even if the run fails
    #[arg(long, global = true, value_name = "FILE.pb.gz")]
    pub heap_profile: Option<PathBuf>,
    /// Serve a live status page during the run, like 9090 (loopback only) or 0.0.0.0:9090
    #[arg(long, global = true, value_name = "ADDR", value_parser = parse_address)]
    pub status: Option<SocketAddr>,
    /// Spill to this folder; repeat it to use several [default: a temporary folder on disk]
    #[arg(long, global = true, value_name = "DIR")]
    spill_dir: Vec<PathBuf>,
    /// The most spill data on disk at once, like 10GiB [default: 90% of the free space]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_bytes)]
    spill_quota: Option<Size>,
    #[arg(long, global = true, value_name = "MODE", value_enum, default_value_t = SpillIo::Auto)]
    spill_io: SpillIo,
    #[arg(long, global = true, value_name = "CODEC", value_enum, default_value_t = SpillCompression::Auto)]
    spill_compression: SpillCompression,
    /// Write spill data in clear
    #[arg(long, global = true)]
    no_encrypt: bool,
    /// The most free chunks kept for reuse; 0 turns the cache off [default: 5% of the limit]
    #[arg(long, global = true, value_name = "SIZE")]
    chunk_cache: Option<Size>,
    /// Accept a spill folder that is in RAM
    #[arg(long, global = true)]
    spill_to_ram: bool,
    /// Spill after every batch, however much memory is free
    #[arg(long, global = true, conflicts_with = "no_spill")]
    pub force_spill: bool,
    /// Fail instead of spilling
    #[arg(long, global = true)]
    pub no_spill: bool,
}

impl Args {
    /// Exits with a usage error if the arguments contradict each other.
    pub fn checked(self) -> Self {
        // The parser does not compare flags that stand on either side of the command's name.
        if self.options.force_spill && self.options.no_spill {
            usage_error("--force-spill cannot be used with --no-spill").exit()
        }
        self
    }
}

/// An error that prints and exits like the parser's own.
pub fn usage_error(problem: impl Display) -> clap::Error {
    Args::command().error(ErrorKind::ValueValidation, problem)
}

impl Options {
    pub fn runtime(&self) -> Result<Runtime, BuildError> {
        let mut settings = memweir::Settings::default();
        settings.memory_limit = self.memory_limit;
        settings.chunk_cache = self.chunk_cache.unwrap_or(settings.chunk_cache);
        settings.spill_dirs.clone_from(&self.spill_dir);
        settings.spill_quota = self.spill_quota;
        settings.spill_to_ram = self.spill_to_ram;
        settings.spill_encryption = !self.no_encrypt;
        settings.force_spill = self.force_spill;
        settings.spill_io = match self.spill_io {
            SpillIo::Auto => IoChoice::Auto,
            SpillIo::Direct => IoChoice::Direct,
            SpillIo::Threads => IoChoice::Threads,
        };
        settings.spill_compression = match self.spill_compression {
            SpillCompression::Auto => Compression::Auto,
            SpillCompression::None => Compression::None,
            SpillCompression::Lz4 => Compression::Lz4,
            SpillCompression::Zstd => Compression::Zstd,
        };
        Runtime::builder().settings(settings).build()
    }
}

/// The page has no login, so it is reachable from other hosts only if an address says so.
fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let on_loopback = port.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "write a port like 9090, or an IP address and a port like 0.0.0.0:9090")
}

fn parse_size(text: &str) -> Result<Size, &'static str> {
    let size = text.parse::<Size>().map_err(|_| "write a size like 64MiB, 2GB or 50%")?;
    if size.of(usize::MAX) == 0 { Err("it must be more than zero") } else { Ok(size) }
}

fn parse_bytes(text: &str) -> Result<Size, &'static str> {
    text.parse()
        .ok()
        .filter(|size| matches!(size, Size::Bytes(_)))
        .ok_or("write a size like 500MB or 10GiB")
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|scale| (0.001..=100_000.0).contains(scale))
        .ok_or("write a number from 0.001 to 100000")
}
