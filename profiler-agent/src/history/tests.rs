use std::fs;
use std::time::SystemTime;

use fastrand::Rng;
use tempfile::tempdir;

use super::captures::Captures;
use super::chart::Chart;
use super::flame::Flame;
use super::layout::Listing;
use super::*;
use crate::output::pprof::tests::{meaning, random_profile};
use crate::profile::{Profile, SlowCall, State};

/// 2027-01-04, at midnight.
const EPOCH: Millis = 1_799_020_800_000;

fn period(start: f64, end: f64) -> Period {
    let [start, end] = [start, end].map(|seconds| EPOCH + (seconds * 1e3) as Millis);
    Period { start, end }
}

fn slice(profile: Profile, period: Period) -> Slice {
    let [start, end] = [period.start, period.end].map(|at| Period { start: at, end: at }.time().0);
    Slice {
        profile,
        start,
        end,
        captures: Vec::new(),
    }
}

/// Slices of five seconds, from `start` to `end`.
fn busy(start: u32, end: u32) -> impl Iterator<Item = Slice> + Clone {
    (start..end).step_by(5).map(|at| {
        let profile = random_profile(&mut Rng::with_seed(at.into()), "cpu-clock", 3);
        slice(profile, period(at.into(), (at + 5).into()))
    })
}

fn idle(start: u32, end: u32) -> impl Iterator<Item = Slice> + Clone {
    let empty = |at: u32| slice(Profile::default(), period(at.into(), (at + 5).into()));
    (start..end).step_by(5).map(empty)
}

/// What an answer that covers `coverage` must hold.
fn expected(slices: &[Slice], coverage: &Coverage) -> Profile {
    let mut answer = Answer::default();
    for slice in slices {
        let (start, end) = (millis(slice.start), millis(slice.end));
        let is_in = |&covered: &Period| Period { start, end }.is_centred_in(covered);
        if coverage.covered.iter().any(is_in) {
            answer.profile.absorb(&slice.profile, false, |_| true);
        }
    }
    answer.settle();
    answer.profile
}

fn all(state_dir: &Path) -> Answer {
    let always = Query::new(period(-1e9, 1e9));
    always.of_files(state_dir).unwrap()
}

fn bytes_in(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata().unwrap() {
        folder if folder.is_dir() => bytes_in(&entry.path()),
        file => file.len(),
    };
    fs::read_dir(folder).unwrap().flatten().map(size).sum()
}

#[test]
fn any_range_has_each_slice_that_it_covers_once() -> Result<()> {
    let folder = tempdir()?;
    let slices = (busy(0, 400).chain(idle(400, 450))).chain(busy(450, 500).chain(busy(560, 800)));
    let slices = Vec::from_iter(slices);
    // The agent goes on where an earlier one stopped, and its last window is still open.
    store(folder.path(), Settings::default(), slices[..110].to_vec())?;
    let history = History::start(folder.path(), Settings::default())?;
    (slices[110..].iter()).for_each(|slice| history.add(&slice.clone().into()));
    while all(folder.path()).coverage.bounds() < Some(period(0.0, 790.0)) {
        std::thread::sleep(Duration::from_millis(20));
    }
    let listing = Listing::read(folder.path())?;
    assert!(!listing.sums.is_empty());
    let is_short = |at: &layout::Window| at.is_idle || at.period.length() <= 15_000;
    assert!(listing.windows.iter().all(is_short));

    let mut random = Rng::with_seed(1);
    for round in 0..60 {
        let start = [0.0, 720.0][round % 2] + random.f64() * [500.0, 70.0][round % 2];
        let range = match round {
            0 => period(0.0, 800.0),
            _ => period(start, (start + 6.0 + random.f64() * 600.0).min(800.0)),
        };
        let query = Query {
            threads: 1 + round % 3,
            ..Query::new(range)
        };
        let whole = history.answer(&query)?;
        // As the command line does it.
        let mut split = query.of_files(folder.path())?;
        let after = split.last_window;
        let (rest, mut file) = (
            history.answer(&Query {
                after,
                ..query.clone()
            })?,
            Vec::new(),
        );
        crate::output::pprof::write(&rest.profile, &rest.about(String::new()), &mut file)?;
        split.add_pprof(&file, &query)?;
        for Answer {
            profile, coverage, ..
        } in [whole, split]
        {
            assert_eq!(meaning(&profile), meaning(&expected(&slices, &coverage)));
            let beyond = |gap: &Period| gap.length() - gap.within(period(500.0, 560.0)).length();
            assert!(coverage.gaps(range).iter().all(|gap| beyond(gap) <= 2500));
            let excess = |all: Period| (range.start - all.start).max(all.end - range.end);
            assert!(coverage.bounds().is_none_or(|all| excess(all) < 15_000));
        }
    }
    history.close();
    let coverage = all(folder.path()).coverage;
    assert_eq!(coverage.gaps(period(0.0, 800.0)), [period(500.0, 560.0)]);
    assert_eq!(coverage.idle_ms, 45_000);
    Ok(())
}

#[test]
fn an_idle_agent_writes_no_byte_and_leaves_no_gap() -> Result<()> {
    let folder = tempdir()?;
    let history = History::start(folder.path(), Settings::default())?;
    idle(0, 500).for_each(|slice| history.add(&slice.into()));
    let coverage = history.answer(&Query::new(period(0.0, 500.0)))?.coverage;
    assert_eq!(
        (&coverage.covered[..], coverage.idle_ms),
        (&[period(0.0, 500.0)][..], 500_000)
    );
    assert_eq!(fs::read_dir(folder.path())?.count(), 0);
    history.close();
    assert_eq!(
        (all(folder.path()).coverage, bytes_in(folder.path())),
        (coverage, 0)
    );
    Ok(())
}

#[test]
fn a_damaged_file_is_reported_and_is_a_gap() -> Result<()> {
    let (folder, slices) = (tempdir()?, Vec::from_iter(busy(0, 330)));
    store(folder.path(), Settings::default(), slices.clone())?;
    let listing = Listing::read(folder.path())?;
    for path in [listing.sums[0].path(), listing.windows[2].path()] {
        let content = fs::read(folder.path().join(&path))?;
        fs::write(folder.path().join(path), &content[..content.len() - 5])?;
    }
    let Answer {
        profile, coverage, ..
    } = all(folder.path());
    assert_eq!(coverage.gaps(period(0.0, 330.0)), [period(30.0, 45.0)]);
    assert_eq!(meaning(&profile), meaning(&expected(&slices, &coverage)));
    assert!(matches!(&coverage.warnings[..], [one] if one.contains("T000030.000Z-15000-3.pb.gz")));
    Ok(())
}

#[test]
fn the_oldest_go_first_by_age_and_by_size() -> Result<()> {
    let by_age = Settings {
        retention: Duration::from_secs(100),
        ..Settings::default()
    };
    let by_size = Settings {
        max_bytes: 5 * 4096,
        ..Settings::default()
    };
    for (settings, first) in [(by_age, 495.0), (by_size, 525.0)] {
        let folder = tempdir()?;
        store(folder.path(), Settings::default(), busy(0, 450))?;
        let unfinished = folder.path().join("history/v1/.unfinished-x");
        fs::write(&unfinished, "left by a crash")?;
        store(folder.path(), settings, busy(450, 600))?;
        assert_eq!(all(folder.path()).coverage.covered, [period(first, 600.0)]);
        assert!(Listing::read(folder.path())?.sums.is_empty() && !unfinished.exists());
    }
    Ok(())
}

#[test]
fn setting_the_clock_loses_nothing() -> Result<()> {
    const YEAR: u32 = 31_536_000;
    let folder = tempdir()?;
    let step = |from: u32, to: u32| {
        let profile = random_profile(&mut Rng::with_seed(0), "cpu-clock", 3);
        [slice(profile, period(from.into(), to.into()))]
    };
    let slices = (busy(0, 400).chain(step(400, YEAR)))
        .chain(busy(YEAR, YEAR + 60).chain(step(YEAR + 60, 100)))
        .chain(busy(100, 500));
    store(folder.path(), Settings::default(), slices.clone())?;
    let mut everything = Answer::default();
    slices.for_each(|slice| everything.profile.absorb(&slice.profile, false, |_| true));
    everything.settle();
    let Answer {
        profile, coverage, ..
    } = all(folder.path());
    assert_eq!(meaning(&profile), meaning(&everything.profile));
    assert_eq!(coverage.total(), 560_500);
    Ok(())
}

#[test]
fn a_restart_neither_ends_nor_renews_the_trial_of_the_clock() -> Result<()> {
    const YEAR: u32 = 31_536_000;
    let folder = tempdir()?;
    store(folder.path(), Settings::default(), busy(0, 30))?;
    for (from, to, is_kept) in [(0, 30, true), (30, 3000, true), (3000, 4300, false)] {
        store(
            folder.path(),
            Settings::default(),
            idle(YEAR + from, YEAR + to),
        )?;
        let first = Listing::read(folder.path())?.windows[0];
        assert_eq!(first.period.start == EPOCH, is_kept, "until {to}");
    }
    Ok(())
}

#[test]
fn events_are_never_added_up() -> Result<()> {
    let folder = tempdir()?;
    let cycles = random_profile(&mut Rng::with_seed(2), "cycles", 9);
    let slices = busy(0, 95).chain([slice(cycles, period(95.0, 100.0))]);
    store(
        folder.path(),
        Settings::default(),
        slices.chain(busy(100, 400)),
    )?;
    let Answer {
        profile, coverage, ..
    } = all(folder.path());
    let mut sampled = (profile.stacks.keys()).filter(|stack| stack.state == State::Running);
    assert!(sampled.all(|stack| profile.measures[stack.measure as usize].counts_time));
    assert!(coverage.warnings[0].contains("samples of cycles"));
    Ok(())
}

#[test]
fn the_recorder_is_bounded_in_time_and_in_bytes() -> Result<()> {
    let health = Health::new()?;
    let mut recorder = Recorder::new(1, health.clone());
    busy(0, 300).for_each(|slice| _ = recorder.add(slice.into()));
    assert_eq!(recorder.recent()[0].period, period(235.0, 240.0));
    assert_eq!(health.recorder_full.get(), 0);
    recorder.max_bytes = 10_000;
    busy(300, 400).for_each(|slice| _ = recorder.add(slice.into()));
    assert!((1..8).contains(&recorder.recent().len()) && health.recorder_full.get() > 0);
    Ok(())
}

#[test]
fn the_chart_and_the_flame_add_up_to_the_profile() -> Result<()> {
    let folder = tempdir()?;
    store(
        folder.path(),
        Settings::default(),
        busy(0, 450).chain(busy(600, 900)),
    )?;
    let profile = all(folder.path()).profile;
    let time = |waits: bool| {
        let stacks = profile.stacks.iter();
        let stacks = stacks.filter(|(stack, _)| (stack.state != State::Running) == waits);
        stacks.map(|(_, weight)| weight.period).sum::<u64>()
    };
    let listing = Listing::read(folder.path())?;
    // The first is drawn from windows, and the second from sums.
    for query in [900.0, 40_000.0].map(|end| Query::new(period(0.0, end))) {
        let plan = || plan::Plan::new(&listing, Vec::new(), &query);
        let chart = Chart::new(&plan(), query.range);
        let watched = |step: usize| {
            let start = chart.start + step as Millis * chart.step;
            let step = Period {
                start,
                end: start + chart.step,
            };
            let recorded = [period(0.0, 450.0), period(600.0, 900.0)];
            recorded
                .map(|at| at.within(step).length())
                .iter()
                .sum::<Millis>() as f64
        };
        let mut ns = 0.0;
        for (step, &total) in chart.total.iter().enumerate() {
            assert_eq!(total.is_some(), watched(step) != 0.0);
            let sum: f32 = chart.workloads.iter().map(|(_, rates)| rates[step]).sum();
            assert!((sum - total.unwrap_or(0.0)).abs() <= sum * 1e-4);
            ns += f64::from(sum) * watched(step) * 1e6;
        }
        assert!((ns / time(false) as f64 - 1.0).abs() < 1e-4);
        for waits in [false, true] {
            let flame = Flame::new(plan(), &query, waits)?;
            let roots = flame.nodes.iter().filter(|node| node.0 == 0);
            assert_eq!(
                [flame.total, roots.map(|node| node.2).sum()],
                [time(waits); 2]
            );
        }
    }
    Ok(())
}

#[test]
fn captures_are_whole_and_under_their_limit() -> Result<()> {
    let folder = tempdir()?;
    let with_capture = |mut slice: Slice| {
        let mut capture = slice.profile.clone();
        capture.timeline.slow.push(SlowCall {
            trigger: "f > 2ms".into(),
            start: 0,
            end: 3_000_000,
            ended_at: SystemTime::now(),
            tid: 1,
            stack: capture.stacks.keys()[0].clone(),
            samples: 1,
            traced_ns: 0,
        });
        slice.captures.push(capture);
        slice
    };
    let settings = Settings {
        max_capture_bytes: 10 * 4096,
        ..Settings::default()
    };
    store(folder.path(), settings, busy(0, 20).map(with_capture))?;
    let orphan = folder
        .path()
        .join("captures/v1/20270104T000000.000Z-5.pftrace");
    fs::write(&orphan, "left by a crash")?;
    store(folder.path(), settings, busy(20, 25).map(with_capture))?;
    let records = Captures::list(folder.path(), &Filter::default())?;
    let numbers = records
        .iter()
        .map(|record| record.id.rsplit('-').next().unwrap());
    assert_eq!(Vec::from_iter(numbers), ["6", "4", "3"]);
    assert_eq!(fs::read_dir(folder.path().join("captures/v1"))?.count(), 9);
    assert_eq!(
        (&*records[0].trigger, records[0].duration_ns),
        ("f > 2ms", 3_000_000)
    );
    assert!(Captures::path(folder.path(), "../../token").is_none());
    Ok(())
}

/// As the first version wrote it. It must be listed for good.
#[test]
fn the_first_record_of_a_capture_still_opens() -> Result<()> {
    let record = r#"{"id": "20270104T031200.000Z-1", "trigger": "f > 2ms", "time": 1799032320000,
        "duration_ns": 3000000, "pid": 5, "tid": 6, "comm": "t", "process": "p", "workload": "w",
        "cgroup": "/a", "uid": 0, "labels": [["namespace", "shop"]], "samples": 2, "traced_ns": 0,
        "breakdown": [{"state": "blocked", "name": "futex", "callers": ["f"], "ns": 2900000}]}"#;
    let folder = tempdir()?;
    let captures = folder.path().join("captures/v1");
    fs::create_dir_all(&captures)?;
    fs::write(captures.join("20270104T031200.000Z-1.json"), record)?;
    let list = |key| {
        Captures::list(
            folder.path(),
            &Filter::new(&[(key, "namespace=shop".into())])?,
        )
    };
    let [listed, stored] = [serde_json::to_value(&list("label")?[0])?, record.parse()?];
    let mut fields = stored.as_object().into_iter().flatten();
    assert!(fields.all(|(key, value)| listed[key] == *value), "{listed}");
    assert!(list("exclude")?.is_empty());
    Ok(())
}
