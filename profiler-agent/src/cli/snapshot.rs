//! `snapshot`: one profile, of a while or of a command.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Map, Value};
use tokio::signal::unix::{SignalKind, signal};

use super::args::{SamplingArgs, ScopeArgs, duration};
use super::catch::Catch;
use super::report::{OutputArgs, Report};
use super::stop::{StopSignals, pids_end};
use crate::capture::{Capture, Counts, SampledEvent, Scope, Status, Stream, TraceMode, TracePmu};
use crate::image::Source;
use crate::output::{About, Format};
use crate::profile::Profile;
use crate::text::printable;
use crate::unwind::Store;

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// How long `--when` waits for its calls.
const DEFAULT_WAIT: Duration = Duration::from_secs(60);
/// The most calls that one trigger captures in a second.
const MAX_CAPTURE_RATE: u32 = 200;
/// How long a command gets to end after SIGTERM, before the profile is written without it.
const GRACE: Duration = Duration::from_secs(2);
/// How soon the files of a new process are opened, and how often progress is shown.
const TICK: Duration = Duration::from_millis(200);
/// How soon a new process or library gets its probes.
const ARMING_TICK: Duration = Duration::from_millis(25);

#[derive(Args)]
pub struct Snapshot {
    /// How long to sample [default: 10s, 60s with --when, or until COMMAND ends]
    #[arg(long, short, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// How many slow calls to catch and merge [default: 1]
    #[arg(long, short = 'n', value_name = "N", requires = "when", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: Option<u32>,
    /// The state directory of the agent on this machine
    #[arg(long, value_name = "DIR", default_value = crate::state::DEFAULT_PATH)]
    state_dir: PathBuf,
    /// The agent's file of settings, for its label rules alone
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A command to run and profile, with its children
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    since: super::since::SinceArgs,
}

impl Snapshot {
    pub async fn execute(self) -> Result<ExitCode> {
        self.config
            .as_deref()
            .map_or(Ok(()), super::run::configure_labels)?;
        let scope = self.scope.scope(!self.command.is_empty());
        if self.since.is_given() {
            return self.since.execute(&scope, &self.output, self.state_dir);
        }
        let mut sampling = self.sampling.sampling(None);
        let is_catching = !sampling.triggers.is_empty();
        sampling.capture_rate = self.count.unwrap_or(1).min(MAX_CAPTURE_RATE);
        let usual = if is_catching {
            DEFAULT_WAIT
        } else {
            DEFAULT_DURATION
        };
        let duration = self.duration.or((!scope.command).then_some(usual));
        let mut signals = StopSignals::listen()?;
        let report = self.output.open()?;
        let needs_trace = match report.format {
            Format::Branches => Some("--format branches"),
            Format::Perf if is_catching => Some("--format perf with --when"),
            _ => None,
        };
        if let Some(what) = needs_trace {
            ensure!(
                sampling.trace != TraceMode::Off,
                "{what} needs hardware trace, and --trace is off"
            );
            TracePmu::find()
                .map_err(|error| error.context(format!("{what} needs hardware trace")))?;
            sampling.trace = TraceMode::On;
        }
        super::beside::ask_for_probes(&self.state_dir, &sampling)?;
        let _loan = super::beside::borrow_trace(&self.state_dir, &sampling);
        let mut capture = Capture::open(&scope, &sampling)?;
        let (start, started) = (SystemTime::now(), Instant::now());
        let mut child = launch(&self.command, &mut capture, &report)?;

        // A command has the terminal to itself.
        let progress = duration
            .filter(|_| child.is_none())
            .map_or_else(ProgressBar::hidden, |duration| {
                progress_bar(duration, if is_catching { "slow calls" } else { "samples" })
            });
        let store = Store::new(capture.tables()?)?;
        crate::runtime::register_running(&scope, &store);
        let (stream, stopper) = capture.stream(if is_catching { ARMING_TICK } else { TICK })?;
        let (catch, caught) = Catch::new(&sampling.triggers, self.count.unwrap_or(1));
        let catch = is_catching.then_some(catch);
        let (command_ended, awaited) = mpsc::channel();
        let mut worker = tokio::task::spawn_blocking(move || {
            gather(stream, store, report, catch, &progress, &awaited)
        });
        let (mut failed, mut status) = (None, None);
        tokio::select! {
                    result = &mut worker => failed = Some(result),
                    () = signals.received() => {}
        _ = caught, if is_catching => {}
                    () = tokio::time::sleep(duration.unwrap_or(Duration::MAX)) => {}
                    ended = target_ends(child.as_mut(), &scope) => status = ended?,
                }
        let time = Some((start, started.elapsed()));
        drop(stopper);
        if let Some(child) = child.as_mut().filter(|_| status.is_none()) {
            terminate(child).await;
        }
        drop(command_ended);
        let gathered = match failed {
            Some(result) => result,
            None => worker.await,
        };

        let (report, mut profile, counts) = gathered??;
        profile.totals.lost = counts.lost().iter().map(|(_, count)| count).sum();
        warn_of_losses(&counts);
        let path = report.path.clone();
        let format = report.format;
        report.write(
            &profile,
            &About {
                title: title(&self.command, &scope, &sampling.event),
                time,
                counts: summary(&counts),
            },
        )?;
        // After the file, so that a closed pipe loses nothing.
        let about = About::default();
        match (is_catching, &path, format) {
            (false, ..) | (_, None, Format::Top) => {}
            (_, Some(_), _) => Format::Top.write(&profile, &about, &mut std::io::stdout())?,
            (_, None, _) => Format::Top.write(&profile, &about, &mut std::io::stderr())?,
        }
        match (path, profile.timeline.slow.len()) {
            (None, _) => {}
            (Some(path), 0) => log::info!(
                "wrote {} samples to {}",
                profile.totals.samples,
                path.display()
            ),
            (Some(path), 1) => log::info!("wrote the call to {}", path.display()),
            (Some(path), calls) => log::info!("wrote {calls} calls to {}", path.display()),
        }
        Ok(status.map_or(ExitCode::SUCCESS, exit_code))
    }
}

fn launch(words: &[OsString], capture: &mut Capture, report: &Report) -> Result<Option<Child>> {
    let Some((program, arguments)) = words.split_first() else {
        return Ok(None);
    };
    let mut command = Command::new(program);
    if report.path.is_none() && report.format != Format::Top {
        // Another program will parse standard output.
        command.stdout(std::io::stderr());
    }
    capture.launch(command.args(arguments)).map(Some)
}

/// Ends a command that was started to be profiled, and gives it a moment: a JVM writes its names as it exits.
async fn terminate(child: &mut Child) {
    // It has not been waited for, so the ID is still its own.
    let family = Scope {
        pids: vec![child.id()],
        ..Scope::default()
    }
    .running_family();
    for pid in family.iter().filter_map(|&pid| Pid::from_raw(pid as i32)) {
        let _ = kill_process(pid, Signal::TERM);
    }
    let family = Scope {
        pids: family,
        ..Scope::default()
    };
    if !family.pids.is_empty() {
        let _ = tokio::time::timeout(GRACE, pids_end(&family, Duration::from_millis(10))).await;
    }
}

/// Waits for the command, or else for every process of `--pid`. Without either, it never ends.
async fn target_ends(child: Option<&mut Child>, scope: &Scope) -> Result<Option<ExitStatus>> {
    if let Some(child) = child {
        let mut changes = signal(SignalKind::child())?;
        loop {
            match child.try_wait()? {
                None => _ = changes.recv().await,
                status => return Ok(status),
            }
        }
    }
    pids_end(scope, TICK).await;
    Ok(None)
}

fn gather(
    mut stream: Stream,
    store: Store,
    mut report: Report,
    mut catch: Option<Catch>,
    progress: &ProgressBar,
    command_ended: &mpsc::Receiver<()>,
) -> Result<(Report, Profile, Counts)> {
    let (profile, counts) = report.build(Source::Live, store, |builder| {
        let (mut last, mut next_collection) = (Status::default(), Instant::now());
        if catch.is_some() {
            builder.want_only_captures();
        }
        // Once there are enough calls, what is still queued is of no use.
        while let Some(status) = stream.next_batch(|record| {
            if !catch.as_ref().is_some_and(Catch::is_full) {
                builder.add(record);
            }
        }) {
            let now = Instant::now();
            last = status;
            builder.sweep(now);
            if let Some(catch) = catch
                .as_mut()
                .filter(|_| builder.has_caught() || now >= next_collection)
            {
                next_collection = now + TICK;
                catch.collect(builder, &status);
            }
            progress.set_message(
                catch
                    .as_ref()
                    .map_or(status.counts.kept, |catch| catch.count() as u64)
                    .to_string(),
            );
            progress.set_position(progress.elapsed().as_millis() as u64);
        }
        progress.finish_and_clear();
        stream.finish()?;
        let _ = command_ended.recv();
        let Some(mut catch) = catch else {
            return Ok((builder.take(), last.counts));
        };
        catch.collect(builder, &last);
        Ok((catch.finish(&last)?, last.counts))
    })?;
    Ok((report, profile, counts))
}

/// It draws only if standard error is a terminal.
fn progress_bar(duration: Duration, counted: &str) -> ProgressBar {
    let template = format!(
        "{{bar:30}} {{elapsed}} of {}, {{msg}} {counted}. Ctrl-C ends early.",
        humantime::format_duration(duration)
    );
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    ProgressBar::new(duration.as_millis() as u64)
        .with_style(style)
        .with_message("0")
}

fn warn_of_losses(counts: &Counts) {
    // Overflows that were never delivered may have been of any task, or of none.
    let expected_loss = |cause| {
        if cause == "not_delivered" {
            counts.seen() / 20
        } else {
            0
        }
    };
    for (cause, count) in counts
        .lost()
        .into_iter()
        .filter(|&(cause, count)| count > expected_loss(cause))
    {
        log::warn!("{count} of {} samples were lost: {cause}", counts.seen());
    }
    for (count, what) in [
        (
            counts.snapshots_dropped,
            "trace snapshots did not fit in the ring",
        ),
        (
            counts.sideband_lost,
            "records of process life were lost, so some functions may be unnamed",
        ),
        (
            counts.marks_lost,
            "records of waits and probed calls did not fit in the ring",
        ),
        (
            counts.waits_untracked,
            "waits were not timed, because too many threads had some",
        ),
        (
            counts.tasks_untracked,
            "new tasks were left out, because the scope had too many",
        ),
    ] {
        if count != 0 {
            log::warn!("{count} {what}");
        }
    }
}

fn summary(counts: &Counts) -> Map<String, Value> {
    let fields = [
        ("seen", counts.seen().into()),
        ("filtered_by_cause", Value::from_iter(counts.filtered())),
        ("lost_by_cause", Value::from_iter(counts.lost())),
    ];
    fields
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// The command's arguments are left out: they may hold secrets, and flame graphs get shared.
fn title(command: &[OsString], scope: &Scope, event: &SampledEvent) -> String {
    let mut parts: Vec<_> = command
        .iter()
        .take(1)
        .map(|program| printable(program.as_bytes()).to_string())
        .collect();
    parts.extend(scope.pids.iter().map(|pid| format!("pid {pid}")));
    parts.extend(
        scope
            .cgroups
            .iter()
            .map(|path| format!("cgroup {}", printable(path.as_os_str().as_bytes()))),
    );
    parts.extend(scope.comms.iter().map(|name| printable(name).to_string()));
    parts.extend(scope.uids.iter().map(|uid| format!("uid {uid}")));
    parts.extend(scope.labels.include.iter().map(ToString::to_string));
    format!(
        "{} of {}",
        if event.counts_time() {
            "CPU time"
        } else {
            &event.name
        },
        if parts.is_empty() {
            "the whole machine".to_owned()
        } else {
            parts.join(", ")
        }
    )
}

/// As a shell would report it.
fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(
        status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8,
    )
}
