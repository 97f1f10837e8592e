//! Compares the samples of `tests/workloads/known.py` with the stacks that it wrote down.

use std::collections::BTreeMap;

use crate::folded::Folded;

/// A stack of more frames than this may be cut.
const MAX_FRAMES: usize = 1000;

/// How the samples of one case did.
#[derive(Debug, Default)]
pub struct Verdict {
    /// All of them.
    pub samples: u64,
    /// Those with the right names, files and lines, and no interpreter's frame left between them.
    pub exact: u64,
    /// The stacks of the others.
    pub faults: Vec<String>,
}

/// Whether a frame of a folded stack is `name (file:line)`.
pub fn is_python(frame: &str) -> bool {
    let place = frame
        .strip_suffix(')')
        .and_then(|frame| frame.rsplit_once(':'));
    place.is_some_and(|(_, line)| line.parse::<u32>().is_ok())
}

/// The verdict on each case of `truth`.
pub fn judge(profile: &Folded, truth: &str) -> BTreeMap<String, Verdict> {
    let source = include_str!("../workloads/known.py");
    let line = |text| {
        source
            .lines()
            .position(|line| line.contains(text))
            .unwrap_or(0)
            + 1
    };
    let is_at = |frame: &str, name: &str, (first, last)| {
        frame.starts_with(name)
            && (line(first)..=line(last)).any(|line| frame.ends_with(&format!("known.py:{line})")))
    };
    let is_burn = |frame| is_at(frame, "burn (", ("case.encode())", "\"between\""));
    let is_step = |frame| is_at(frame, "step (", ("def step", "% 7"));

    let mut verdicts = BTreeMap::new();
    for (case, expected) in truth.lines().filter_map(|line| line.split_once(';')) {
        let (expected, mut verdict) = (Vec::from_iter(expected.split(';')), Verdict::default());
        let stacks = profile
            .stacks()
            .filter(|(stack, _)| stack.split(';').next() == Some(case));
        for (stack, samples) in stacks {
            let frames = Vec::from_iter(stack.split(';').filter(|frame| is_python(frame)));
            let callers = match frames[..] {
                [ref callers @ .., burn] if is_burn(burn) => Some(callers),
                [ref callers @ .., burn, step] if is_burn(burn) && is_step(step) => Some(callers),
                _ => None,
            };
            let is_cut = stack.contains(";[truncated];") && frames.len() > MAX_FRAMES;
            let is_right = callers.is_some_and(|callers| {
                callers == expected || is_cut && expected.ends_with(callers)
            });
            let above = stack.split(";burn (").next().unwrap_or_default();
            verdict.samples += samples;
            if is_right && !above.contains("_PyEval_EvalFrameDefault") {
                verdict.exact += samples;
            } else {
                let stack: String = stack.chars().take(1500).collect();
                verdict.faults.push(format!("{stack} {samples}"));
            }
        }
        verdicts.insert(case.to_owned(), verdict);
    }
    verdicts
}
