use std::time::Duration;

use super::*;
use crate::image::Module;
use crate::profile::{Edge, Frame, Function, Owner, Stack, Taken, Traced, Weight};

/// Each entry is a workload, a stack from its leaf up, and whole seconds.
fn profile(samples: &[(String, Vec<String>, u64)]) -> Profile {
    let mut profile = Profile::default();
    profile.modules.insert(Module {
        path: "/a".into(),
        build_id: "".into(),
        is_kernel: false,
        code_offset: 0,
    });
    for (workload, functions, seconds) in samples {
        let owner = Owner {
            pid: 1,
            comm: "a".into(),
            workload: workload.as_str().into(),
            cgroup: None,
            ..Default::default()
        };
        let owner = profile.owners.insert_full(owner).0 as u32;
        let frames = functions.iter().map(|name| {
            let function = profile
                .functions
                .insert_full(Function {
                    name: name.as_str().into(),
                    module: 0,
                    ..Function::default()
                })
                .0 as u32;
            *profile.traced.entry((owner, function)).or_default() += Traced {
                calls: 1,
                instructions: *seconds,
            };
            profile
                .frames
                .insert_full(Frame {
                    function,
                    offset: 0,
                    ..Frame::default()
                })
                .0 as u32
        });
        let stack = Stack {
            measure: 0,
            owner,
            frames: frames.collect(),
            truncated: false,
            ..Default::default()
        };
        *profile.stacks.entry(stack).or_default() += Weight {
            samples: 1,
            period: seconds * 1_000_000_000,
        };
        *profile.traced_ns.entry(owner).or_default() += 1000;
    }
    profile
}

fn scrape(metrics: &mut Metrics) -> HashMap<String, f64> {
    parse(&metrics.render(None, Instant::now()).unwrap())
}

fn parse(text: &str) -> HashMap<String, f64> {
    let series = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.rsplit_once(' ').unwrap());
    series
        .map(|(name, value)| (name.to_owned(), value.parse().unwrap()))
        .collect()
}

#[test]
fn under_churn_series_are_bounded_never_fall_and_add_up() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (limit, mut now) = (random.usize(140..250), Instant::now());
        let mut metrics = Metrics::new(limit, &["f1".into()], &Sampling::default(), true).unwrap();
        let mut last_seen = HashMap::<String, f64>::default();
        for step in 0..150 {
            let mut sample = || {
                let (workload, function) = (
                    step / 20 % 3 * 10 + random.u32(..30),
                    random.u32(1..40).ilog2() + random.u32(..8),
                );
                (
                    format!("w{workload}"),
                    vec![format!("f{function}")],
                    random.u64(1..20),
                )
            };
            let samples: Vec<_> = (0..40).map(|_| sample()).collect();
            now += Duration::from_secs(15);
            metrics.update(&profile(&samples), &Status::default(), now);

            let series = scrape(&mut metrics);
            assert!(series.len() <= limit, "{} series", series.len());
            let mut growth = HashMap::<String, f64>::default();
            for (name, value) in series {
                let before = last_seen.insert(name.clone(), value).unwrap_or(0.0);
                assert!(value >= before, "{name} fell");
                *growth
                    .entry(name.split('{').next().unwrap().to_owned())
                    .or_default() += value - before;
            }
            let total = samples.iter().map(|sample| sample.2).sum::<u64>() as f64;
            for family in ["cpu_seconds", "function_cpu_seconds", "trace_instructions"] {
                assert_eq!(
                    growth[&format!("profiler_{family}_total")],
                    total,
                    "{family} at step {step}"
                );
            }
        }
    }
}

#[test]
fn branch_records_stay_within_the_least_limit_and_add_up() {
    let stacks = (0..300).map(|at| (format!("w{}", at % 30), vec![format!("f{at}")], 1));
    let mut profile = profile(&Vec::from_iter(stacks));
    for from in 0..300 {
        let (measure, owner, to) = (0, from % 30, from / 2);
        let edge = Edge {
            measure,
            owner,
            from,
            to,
        };
        let taken = Taken {
            count: 5,
            predicted: 3,
            mispredicted: 1,
        };
        profile.branches.insert(edge, taken);
    }
    let limit = Metrics::least(&[]);
    let [any, calls] = [Lbr::Any, Lbr::CallStack].map(|mode| {
        let sampling = Sampling {
            lbr: Some(mode),
            ..Sampling::default()
        };
        let mut metrics = Metrics::new(limit, &[], &sampling, false).unwrap();
        metrics.update(&profile, &Status::default(), Instant::now());
        scrape(&mut metrics)
    });
    assert!(any.len() <= limit && calls.len() <= limit);
    for (name, each) in [
        ("branches", 5),
        ("predicted", 3),
        ("mispredicted", 1),
        ("edges", 5),
    ] {
        let family = format!("profiler_lbr_{name}_total");
        let series = any.iter().filter(|(name, _)| name.starts_with(&family));
        assert!(series.clone().count() > 1, "{name}");
        assert_eq!(
            series.map(|(_, value)| value).sum::<f64>(),
            f64::from(300 * each)
        );
    }
}

#[test]
fn a_new_hot_function_gets_a_series_at_once_and_idle_ones_expire() {
    let (mut metrics, now) = (
        Metrics::new(500, &[], &Sampling::default(), false).unwrap(),
        Instant::now(),
    );
    let crowd: Vec<_> = (0..2000)
        .map(|index| ("app".to_owned(), vec![format!("f{index}")], 1))
        .collect();
    metrics.update(&profile(&crowd), &Status::default(), now);
    metrics.update(
        &profile(&[("app".into(), vec!["hot".into()], 9)]),
        &Status::default(),
        now,
    );
    assert_eq!(
        scrape(&mut metrics)[r#"profiler_function_cpu_seconds_total{function="hot",workload="app"}"#],
        9.0
    );

    metrics.update(
        &Profile::default(),
        &Status::default(),
        now + 2 * top::EXPIRY,
    );
    assert_eq!(
        scrape(&mut metrics).len(),
        Health::SERIES + 2,
        "the two `other` series stay"
    );
}

#[test]
fn a_watched_function_always_has_its_inclusive_time() {
    let mut metrics = Metrics::new(
        500,
        &["walk".into(), "never".into()],
        &Sampling::default(),
        false,
    )
    .unwrap();
    let stack = ["leaf", "walk", "walk", "main"].map(String::from).to_vec();
    let samples = [
        ("a".into(), stack.clone(), 3),
        ("b".into(), stack, 4),
        ("b".into(), vec!["main".into()], 5),
    ];
    metrics.update(&profile(&samples), &Status::default(), Instant::now());
    let series = scrape(&mut metrics);
    assert_eq!(
        series[r#"profiler_watched_function_cpu_seconds_total{function="walk"}"#],
        7.0
    );
    assert_eq!(
        series[r#"profiler_watched_function_cpu_seconds_total{function="never"}"#],
        0.0
    );
}

#[test]
fn a_job_between_two_scrapes_is_in_a_scraper_s_rates() {
    let (mut metrics, start) = (
        Metrics::new(500, &[], &Sampling::default(), false).unwrap(),
        Instant::now(),
    );
    let job = profile(&[("job".into(), vec!["main".into()], 4)]);
    let mut at = |minute: u64, profile: &Profile| {
        let now = start + Duration::from_secs(60 * minute);
        metrics.update(profile, &Status::default(), now);
        let text = metrics.render(Some([127, 0, 0, 1].into()), now).unwrap();
        parse(&text)
            .get(r#"profiler_cpu_seconds_total{workload="job"}"#)
            .copied()
    };
    let idle = Profile::default();
    let values = [
        (0, &idle),
        (1, &job),
        (2, &idle),
        (10, &idle),
        (11, &job),
        (12, &idle),
    ]
    .map(|(minute, profile)| at(minute, profile));
    assert_eq!(
        values,
        [None, Some(0.0), Some(4.0), None, Some(4.0), Some(8.0)]
    );
}
