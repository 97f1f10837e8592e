//! The web page, used as a person would.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use profiler_agent::history;
use profiler_agent::profile::{
    Frame, Function, Profile, Slice, SlowCall, Span, Stack, State, Weight,
};
use serde_json::json;
use tests::fleet::Fleet;
use tests::host::{http_get, require_sampling, wait_until};
use tests::rig::require_programs;

use crate::browser::Browser;
use crate::{SHOWN_COMM, SHOWN_FUNCTION, markup_and_agent};

const ENTER: char = '\u{e007}';

/// Gives `slice` a call of 3 ms that ran for one and then waited.
fn add_capture(slice: &mut Slice, trigger: &str) {
    let mut capture = Profile::default();
    capture.absorb(&slice.profile, false, |_| true);
    let running = capture.stacks.keys()[0].clone();
    let function = capture.functions.insert_full(Function {
        name: "[blocked: futex]".into(),
        ..Function::default()
    });
    let leaf = capture.frames.insert_full(Frame {
        function: function.0 as u32,
        ..Frame::default()
    });
    let waiting = Stack {
        frames: [&[leaf.0 as u32], &running.frames[..]].concat(),
        state: State::Blocked,
        ..running
    };
    capture.stacks.clear();
    for (stack, start, period) in [
        (running.clone(), 0, 1_000_000),
        (waiting, 1_000_000, 2_000_000),
    ] {
        let (samples, tid) = (1, 7);
        capture
            .stacks
            .insert(stack.clone(), Weight { samples, period });
        capture.timeline.spans.push(Span {
            start,
            period,
            tid,
            stack,
        });
    }
    capture.timeline.slow.push(SlowCall {
        trigger: trigger.into(),
        start: 0,
        end: 3_000_000,
        ended_at: slice.end,
        tid: 7,
        stack: running,
        samples: 1,
        traced_ns: 0,
    });
    slice.captures.push(capture);
}

#[test]
fn shows_ranges_comparisons_and_captures_with_names_as_text() -> Result<()> {
    if !require_sampling() || !require_programs(&["chromium", "chromedriver"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let state_dir = folder.path().join("state");
    let start = SystemTime::now() - Duration::from_secs(900);
    let mut slices = Vec::from_iter(Fleet::new(12, 1, start).take(160));
    add_capture(&mut slices[20], "handle_request > 2ms");
    add_capture(&mut slices[90], SHOWN_FUNCTION);
    history::store(&state_dir, history::Settings::default(), slices)?;
    let flags = format!("--state-dir {}", state_dir.display());
    let started = SystemTime::now();
    let (markup, agent) = markup_and_agent(folder.path(), &flags)?;
    drop(markup);
    let head = http_get(&agent.address, "/", "")?.head;
    assert!(
        head.contains("content-security-policy: default-src 'none';"),
        "{head}"
    );

    let browser = Browser::start(folder.path())?;
    let open = |view: &str| {
        browser.post(
            "/url",
            json!({ "url": format!("http://{}/{view}", agent.address) }),
        )
    };
    open("")?;
    browser.until("texts('#login').length == 1")?;
    browser.photograph("login")?;
    browser.type_in("#token", &format!("wrong{ENTER}"))?;
    browser.until("texts('#refused').length == 1 && texts('main').length == 0")?;
    browser.type_in("#token", &format!("{}{ENTER}", agent.token()?))?;
    browser.until("texts('.frame').length > 50 && texts('summary').length == 2")?;
    assert_eq!(browser.value("texts('#legend button').length")?, 10);
    assert_eq!(
        browser.value("texts('#covered')[0].includes('with 1 gap')")?,
        true
    );

    // A third of the chart is five minutes of one CPU.
    browser.drag("#chart", -220, 200)?;
    browser.until(r"/^[45](\.\d+)? min of CPU time/.test(texts('#covered')[0])")?;
    browser.click("summary b")?;
    browser.until("texts('details tr')[0]?.startsWith('2 ms66.7%blockedfutex ← app')")?;
    browser.photograph("range")?;
    browser.click("summary button")?;
    wait_until("the timeline is saved", || {
        let mut files = std::fs::read_dir(&browser.downloads)
            .into_iter()
            .flatten()
            .flatten();
        Ok(files.any(|file| {
            let stored = std::fs::read(state_dir.join("captures/v1").join(file.file_name()));
            stored
                .ok()
                .is_some_and(|stored| Some(stored) == std::fs::read(file.path()).ok())
        }))
    })?;

    browser.type_in("#search", "PARSE_")?;
    browser.until("texts('.match').length > 0 && texts('#matched')[0].endsWith('% matched')")?;
    assert_eq!(
        browser.value("texts('.match').every((name) => !name || name.includes('parse_'))")?,
        true
    );
    browser.click(".frame:last-child")?;
    browser.until("texts('.above').length > 10")?;
    browser.photograph("search")?;
    browser.type_in("#search", &"\u{e003}".repeat(6))?;

    browser.click("#compare")?;
    browser.until("texts('th')[0] == 'Self change'")?;
    browser.drag("#chart", -560, -300)?;
    browser.until(
        "texts('.busy').length == 0 && texts('.more').length > 0 && texts('.less').length > 0",
    )?;
    browser.photograph("compare")?;

    browser.click("#processes")?;
    browser.until(r"texts('.frame').some((name) => /^app\d+$/.test(name))")?;

    let lived = [started, SystemTime::now()].map(history::millis);
    open(&format!("#view={}-{}&processes=1", lived[0], lived[1]))?;
    let [function, comm] = [SHOWN_FUNCTION, SHOWN_COMM].map(|name| json!(name));
    browser.until(&format!(
        "[{function}, {comm}].every((name) => texts('.frame').includes(name))"
    ))?;
    for selector in ["#functions td", "summary span"] {
        browser.until(&format!("texts('{selector}').includes({function})"))?;
    }
    // Where the tests run in a service or a container, that is the workload.
    if agent
        .get(&format!("/api/cpu?since={}", lived[0] / 1000))?
        .contains(&comm.to_string())
    {
        browser.until(&format!("texts('#legend .name').includes({comm})"))?;
    }
    browser.photograph("markup")?;
    assert_eq!(
        browser.value("document.querySelectorAll('main img').length")?,
        0
    );
    browser.type_in("#scope", &format!("pdi=1{ENTER}"))?;
    browser.until("texts('#problem')[0]?.includes('no parameter pdi')")?;

    // Nothing was blocked and nothing threw. The wrong token and the wrong scope were refused.
    let log = browser.post("/se/log", json!({ "type": "browser" }))?;
    let mut entries = log.as_array().into_iter().flatten();
    assert!(
        entries.all(|entry| entry["source"] == "network" || entry["level"] != "SEVERE"),
        "{log:#}"
    );
    Ok(())
}
