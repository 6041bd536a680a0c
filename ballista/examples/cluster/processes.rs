//! A scheduler and executors on loopback, and a client for them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ballista::prelude::{SessionConfigExt, SessionContextExt};
use ballista_core::object_store::{session_config_with_s3_support, session_state_with_s3_support};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::start_server;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use memweir::Lock;

pub const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// None is given twice, since its child may have yet to bind it.
pub fn free_port() -> Result<u16> {
    static GIVEN: Lock<BTreeSet<u16>> = Lock::new(BTreeSet::new());
    loop {
        let listener = TcpListener::bind((HOST, 0)).context("no port is free on loopback")?;
        let port = listener.local_addr()?.port();
        if GIVEN.lock().insert(port) {
            return Ok(port);
        }
    }
}

/// Ballista's own scheduler, as its binary sets it up.
pub async fn run_scheduler(port: u16) -> Result<()> {
    let config = SchedulerConfig::default()
        .with_hostname(HOST.to_string())
        .with_port(port)
        .with_override_config_producer(Arc::new(session_config_with_s3_support))
        .with_override_session_builder(Arc::new(session_state_with_s3_support));
    let cluster = BallistaCluster::new_from_config(&config).await?;
    Ok(start_server(cluster, (HOST, port).into(), Arc::new(config)).await?)
}

pub fn is_listening(port: u16) -> bool {
    TcpStream::connect((HOST, port)).is_ok()
}

/// Ballista's own client, with its default settings.
pub async fn connect(scheduler_port: u16, partitions: usize) -> Result<SessionContext> {
    let config = SessionConfig::new_with_ballista().with_target_partitions(partitions);
    let state = SessionStateBuilder::new_with_default_features().with_config(config).build();
    Ok(SessionContext::remote_with_state(&format!("df://{HOST}:{scheduler_port}"), state).await?)
}

/// The body of a page on loopback, if it is served.
pub fn get(port: u16, path: &str) -> Option<String> {
    let request = ureq::get(format!("http://{HOST}:{port}{path}")).config().proxy(None).build();
    request.call().ok()?.body_mut().read_to_string().ok()
}

/// A child that is killed when this is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Returns once `is_ready`. The child's standard input closes when this process ends.
    pub fn start(command: &mut Command, log: PathBuf, is_ready: impl Fn() -> bool) -> Result<Self> {
        let output = File::create(&log)?;
        let child =
            command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output).spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let (mut process, start) = (Self { child, log }, Instant::now());
        while !is_ready() {
            process.check()?;
            ensure!(start.elapsed() < START_TIMEOUT, "a process of the cluster did not get ready");
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(process)
    }

    /// An executor with the id `name`, whose shuffle files are in the folder of that name.
    pub fn executor(
        command: &mut Command,
        scheduler_port: u16,
        folder: &Path,
        name: &str,
    ) -> Result<Self> {
        let [flight, grpc, health] = [free_port()?, free_port()?, free_port()?];
        let work_dir = folder.join(name);
        fs::create_dir(&work_dir)?;
        command.args(["--id", name, "--log-level-setting", "warn", "--work-dir"]).arg(&work_dir);
        // A kill leaves DataFusion's empty temporary folders behind.
        command.env("TMPDIR", folder);
        for host in ["scheduler", "bind", "external"] {
            command.arg(format!("--{host}-host={HOST}"));
        }
        let ports = [
            ("scheduler", scheduler_port),
            ("bind", flight),
            ("bind-grpc", grpc),
            ("bind-health", health),
        ];
        command.args(ports.map(|(name, port)| format!("--{name}-port={port}")));
        let is_ready = || get(health, "/readyz").is_some() && is_listening(flight);
        Self::start(command, work_dir.with_extension("log"), is_ready)
    }

    /// An error with its log, if it has ended.
    pub fn check(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        bail!("a process of the cluster ended ({status}): {}", log.trim())
    }

    pub fn peak_resident_bytes(&self) -> Result<usize> {
        let status = procfs::process::Process::new(self.child.id() as i32)?.status()?;
        Ok((status.vmhwm.context("an executor has ended")? << 10) as usize)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
