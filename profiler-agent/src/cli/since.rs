//! `snapshot --since`: a profile of the past.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use jiff::{Timestamp, Zoned};

use super::report::OutputArgs;
use crate::capture::Scope;
use crate::history::{self, Answer, Coverage, Detail, Filter, Millis, Period, Query};
use crate::image::Source;
use crate::output::Format;
use crate::state::Client;
use crate::unwind::Store;

/// What a running agent has in its flight recorder, finer than its files.
const RECORDED: Millis = 61_000;
/// The agent is only ever asked for its last minute or so.
const PATIENCE: Duration = Duration::from_secs(60);
/// For a request that takes no work. An agent that is stopped or frozen still has its socket.
const SIGN_OF_LIFE: Duration = Duration::from_secs(3);
/// The machine has other work, and what each thread has merged must be merged again.
const THREADS: usize = 4;
const MAX_VALUE: usize = 6000;
const GAPS_SHOWN: usize = 8;

#[derive(Args)]
#[command(next_help_heading = "History (what `run` has recorded)")]
pub struct SinceArgs {
    /// Profile the past, from this long ago or this time: 15m, 03:12, '2027-01-04 03:12', RFC 3339
    #[arg(
        long,
        value_name = "TIME",
        conflicts_with_all = ["duration", "command", "traced", "SamplingArgs"]
    )]
    since: Option<String>,
    /// Up to this long ago or this time [default: now]
    #[arg(long, value_name = "TIME", requires = "since")]
    until: Option<String>,
}

impl SinceArgs {
    pub fn is_given(&self) -> bool {
        self.since.is_some()
    }

    pub fn execute(
        self,
        scope: &Scope,
        output: &OutputArgs,
        state_dir: PathBuf,
    ) -> Result<ExitCode> {
        let (since, now) = (self.since.unwrap_or_default(), Zoned::now());
        let range = history::range(&since, self.until.as_deref(), &now)?;
        let mut report = output.open()?;
        ensure!(
            !matches!(report.format, Format::Perf | Format::Branches),
            "the history has no perf.data and no list of branches: use top, folded, svg, pprof, summary or perfetto"
        );
        let scope = parameters(scope);
        let detail = match output.inline {
            true => Detail::All,
            false => Detail::of(report.format),
        };
        let query = Query {
            filter: Filter::new(&scope)?,
            detail,
            threads: std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(THREADS)),
            ..Query::new(range)
        };
        let is_recent = now.timestamp().as_millisecond() - range.start <= RECORDED;
        let agent = Agent {
            state_dir: &state_dir,
            scope: &scope,
        };

        if report.format == Format::Perfetto {
            ensure!(
                is_recent,
                "only the last minute has a timeline: give --since 1m or less, or another format"
            );
            let (timeline, coverage) = agent.timeline(range)?;
            tell(&coverage, range, &state_dir)?;
            return report.copy(&timeline).map(|()| ExitCode::SUCCESS);
        }
        let answer = agent.gather(&query, is_recent)?;
        let covered = tell(&answer.coverage, range, &state_dir)?;
        let (about, path) = (answer.about(covered), report.path.clone());
        let refined = report.build(Source::Live, Store::new(None)?, |_| {
            Ok((answer.profile, ()))
        });
        let (profile, ()) = refined?;
        report.write(&profile, &about)?;
        if let Some(path) = path {
            let samples = profile.totals.samples;
            log::info!("wrote {samples} samples to {}", path.display());
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The agent of a state directory, running or not.
struct Agent<'a> {
    state_dir: &'a Path,
    scope: &'a [(&'static str, String)],
}

impl Agent<'_> {
    /// Files are merged here, so that the agent does none of the work of a long range.
    fn gather(&self, query: &Query, is_recent: bool) -> Result<Answer> {
        let answers = || -> Result<bool> {
            let sign = Client::connect(self.state_dir)?.map(sign_of_life);
            if let Some(Err(error)) = &sign {
                log::warn!("{error:#}, so only its files are read, which lack its last seconds");
            }
            Ok(matches!(sign, Some(Ok(()))))
        };
        let is_from_memory = is_recent && answers()?;
        let mut answer = match is_from_memory {
            true => Answer::default(),
            false => query.of_files(self.state_dir)?,
        };
        let is_whole = (answer.coverage.bounds()).is_some_and(|all| all.end >= query.range.end);
        if is_from_memory || !is_recent && !is_whole && answers()? {
            let rest = self.ask(query.range, "pprof", answer.last_window);
            match rest.and_then(|rest| answer.add_pprof(&rest.body, query)) {
                Err(error) if !is_recent => log::warn!("the last seconds are left out: {error:#}"),
                result => result?,
            }
        }
        Ok(answer)
    }

    fn timeline(&self, range: Period) -> Result<(Vec<u8>, Coverage)> {
        let alive = self.connect().and_then(sign_of_life);
        let timeline = alive.and_then(|()| self.ask(range, "perfetto", 0));
        let timeline = timeline.context("only a running agent has a timeline")?;
        let coverage = serde_json::from_str(timeline.header("x-coverage").unwrap_or("{}"))?;
        Ok((timeline.body, coverage))
    }

    fn connect(&self) -> Result<Client> {
        let client = Client::connect(self.state_dir)?;
        client.with_context(|| format!("none runs in {}", self.state_dir.display()))
    }

    fn ask(&self, range: Period, format: &str, after: u64) -> Result<crate::state::Response> {
        let client = self.connect()?;
        let mut query = form_urlencoded::Serializer::new(String::new());
        for (key, time) in [("since", range.start), ("until", range.end)] {
            query.append_pair(key, &Timestamp::from_millisecond(time)?.to_string());
        }
        query.extend_pairs([("format", format), ("after", &after.to_string())]);
        // A profile is filtered here once more, so a list that a request has no room for is left out.
        let fits = |(_, value): &&(_, String)| value.len() < MAX_VALUE || format != "pprof";
        query.extend_pairs(self.scope.iter().filter(fits));
        let path = format!("/api/profile?{}", query.finish());
        client.patience(PATIENCE)?.request("GET", &path)?.success()
    }
}

/// Any status will do: an agent that has fallen behind still has its flight recorder.
fn sign_of_life(client: Client) -> Result<()> {
    let response = client.patience(SIGN_OF_LIFE)?.request("GET", "/healthz");
    response.map(drop)
}

/// A scope as the history takes it. That knows no parents, so `--pid` adds the children that run now.
fn parameters(scope: &Scope) -> Vec<(&'static str, String)> {
    let text = |bytes: &[u8]| crate::text::printable(bytes).to_string();
    let mut pids = scope.pids.clone();
    if !pids.is_empty() {
        pids.extend(scope.running_family());
    }
    let pids = Vec::from_iter(pids.iter().map(u32::to_string)).join(",");
    let mut all = Vec::from_iter((!pids.is_empty()).then_some(("pid", pids)));
    all.extend(scope.uids.iter().map(|uid| ("uid", uid.to_string())));
    let comms = scope.comms.iter();
    all.extend(comms.map(|name| {
        (
            "comm",
            String::from_utf8(name.clone()).unwrap_or(text(name)),
        )
    }));
    all.extend((scope.cgroups.iter()).map(|path| ("cgroup", text(path.as_os_str().as_bytes()))));
    all.extend((scope.labels.include.iter()).map(|terms| ("label", terms.to_string())));
    all.extend((scope.labels.exclude.iter()).map(|terms| ("exclude", terms.to_string())));
    all
}

/// Prints what was covered and what was not, and returns the former. It fails if that is nothing.
fn tell(coverage: &Coverage, range: Period, state_dir: &Path) -> Result<String> {
    (coverage.warnings.iter()).for_each(|warning| log::warn!("{warning}"));
    let Some(bounds) = coverage.bounds() else {
        let folder = state_dir.display();
        match Query::stored(state_dir)? {
            Some(stored) => bail!(
                "nothing was recorded from {}; the history in {folder} is from {}",
                show(range),
                show(stored)
            ),
            None => bail!(
                "there is no history in {folder}: `profiler-agent run` records it, and --state-dir says where"
            ),
        }
    };
    let idle = match coverage.idle_ms {
        ..1000 => String::new(),
        idle => format!(", of which nothing was sampled for {}", length(idle)),
    };
    log::info!(
        "covered {}: {}{idle}",
        show(bounds),
        length(coverage.total())
    );
    let gaps = coverage.gaps(range);
    for gap in gaps.iter().take(GAPS_SHOWN) {
        log::warn!(
            "gap of {}: no record from {}",
            length(gap.length()),
            show(*gap)
        );
    }
    if let Some(rest @ [_, ..]) = gaps.get(GAPS_SHOWN..) {
        let total = length(rest.iter().map(|gap| gap.length()).sum());
        log::warn!("{} more gaps, of {total} in all", rest.len());
    }
    Ok(show(bounds))
}

/// In local time.
fn show(period: Period) -> String {
    let [start, end] = [period.start, period.end].map(|time| {
        let time = Timestamp::from_millisecond(time).unwrap_or_default();
        time.to_zoned(jiff::tz::TimeZone::system())
    });
    let until = if start.date() == end.date() {
        "%T %Z"
    } else {
        "%F %T %Z"
    };
    format!("{} to {}", start.strftime("%F %T"), end.strftime(until))
}

fn length(millis: Millis) -> String {
    let rounded = match millis as u64 {
        millis @ ..1000 => Duration::from_millis(millis),
        millis => Duration::from_secs((millis + 500) / 1000),
    };
    humantime::format_duration(rounded).to_string()
}
