//! Which of a recording's events a profile shows. Periods of different events cannot be added.

use anyhow::{Result, bail};

use crate::profile::{Profile, Stack};

/// Keeps one event's samples, and says which others there were.
pub fn choose(profile: &mut Profile, wanted: Option<&str>) -> Result<()> {
    let weights = profile.weights();
    let names: Vec<_> = profile
        .measures
        .iter()
        .map(|measure| &*measure.name)
        .collect();
    let list = |indices: &[usize]| {
        let described = indices
            .iter()
            .map(|&index| format!("{} ({})", names[index], weights[index].samples));
        described.collect::<Vec<_>>().join(", ")
    };
    let all: Vec<_> = (0..names.len()).collect();
    let Some(wanted) = wanted else {
        let Some(&most) = all
            .iter()
            .rev()
            .max_by_key(|&&index| weights[index].samples)
        else {
            return Ok(());
        };
        if all.len() > 1 {
            let name = Name::of(names[most]);
            let sum = match &matching(&names, name.event)[..] {
                found @ [_, _, ..] if differ_only_in_cores(&names, found) => {
                    format!(", and --event {} adds up all kinds of core", name.event)
                }
                _ => String::new(),
            };
            log::warn!(
                "showing only {}; --event picks among {}{sum}",
                names[most],
                list(&all)
            );
        }
        profile.keep_measure(most as u32);
        return Ok(());
    };
    match matching(&names, wanted)[..] {
        [] if all.is_empty() => bail!("there are no samples of {wanted}; the file has: none"),
        [] => bail!(
            "there are no samples of {wanted}; the file has: {}",
            list(&all)
        ),
        [only] => profile.keep_measure(only as u32),
        ref found if differ_only_in_cores(&names, found) => {
            log::info!("adding up {}", list(found));
            add_up(profile, found, wanted);
        }
        ref found => bail!("{wanted} could be any of {}", list(found)),
    }
    Ok(())
}

/// The parts of `cycles:u` and of `cpu_core/cycles,period=9/u`.
struct Name<'a> {
    pmu: Option<&'a str>,
    event: &'a str,
    modifiers: &'a str,
}

impl<'a> Name<'a> {
    fn of(name: &'a str) -> Self {
        let modified = |name: &'a str| {
            let is_modifiers = |text: &str| {
                text.chars()
                    .all(|letter| "ukhIGHpPSDWebRX".contains(letter))
            };
            name.rsplit_once(':')
                .filter(|(_, modifiers)| is_modifiers(modifiers))
                .unwrap_or((name, ""))
        };
        let Some((first, (terms, after))) = name
            .split_once('/')
            .and_then(|(first, rest)| Some((first, rest.rsplit_once('/')?)))
        else {
            let (event, modifiers) = modified(name);
            return Self {
                pmu: None,
                event,
                modifiers,
            };
        };
        // The slashes of `cycles/period=9/` hold only settings.
        let term = terms
            .split(',')
            .next()
            .filter(|term| !term.is_empty() && !term.contains('='));
        let (event, within) = modified(term.unwrap_or(first));
        Self {
            pmu: term.and(Some(first)),
            event,
            modifiers: if after.is_empty() {
                within
            } else {
                after.trim_start_matches(':')
            },
        }
    }
}

/// A whole name picks one event. Otherwise the PMU, settings and modifiers may be left out.
fn matching(names: &[&str], wanted: &str) -> Vec<usize> {
    if let Some(exact) = names.iter().position(|name| *name == wanted) {
        return vec![exact];
    }
    let wanted = Name::of(wanted);
    let fits = |name: Name<'_>| {
        name.event == wanted.event
            && (wanted.pmu.is_none() || name.pmu == wanted.pmu)
            && (wanted.modifiers.is_empty() || name.modifiers == wanted.modifiers)
    };
    (0..names.len())
        .filter(|&index| fits(Name::of(names[index])))
        .collect()
}

/// A hybrid CPU has a PMU for each kind of core, and perf opens an event on each.
fn differ_only_in_cores(names: &[&str], found: &[usize]) -> bool {
    let found: Vec<_> = found.iter().map(|&index| Name::of(names[index])).collect();
    let pmus: foldhash::HashSet<_> = found.iter().filter_map(|name| name.pmu).collect();
    pmus.len() == found.len()
        && found
            .iter()
            .all(|name| name.modifiers == found[0].modifiers)
}

fn add_up(profile: &mut Profile, measures: &[usize], name: &str) {
    let mut sum = profile.measures[measures[0]].clone();
    sum.name = name.into();
    let measure = profile.measures.insert_full(sum).0 as u32;
    profile.timeline.keep_measures(measures, measure);
    for (stack, weight) in std::mem::take(&mut profile.stacks) {
        if measures.contains(&(stack.measure as usize)) {
            *profile
                .stacks
                .entry(Stack { measure, ..stack })
                .or_default() += weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_leave_out_what_does_not_tell_events_apart() {
        let names = [
            "cpu_core/cycles:ppp/",
            "cpu_atom/cycles/ppp",
            "faults:u",
            "faults:k",
            "sched:sched_switch",
            "cpu-clock/period=9/u",
        ];
        for (wanted, found) in [
            ("cycles", &[0, 1][..]),
            ("cpu_atom/cycles/", &[1]),
            ("faults", &[2, 3]),
            ("faults:k", &[3]),
            ("sched:sched_switch", &[4]),
            ("sched", &[]),
            ("cpu-clock", &[5]),
        ] {
            assert_eq!(matching(&names, wanted), found, "{wanted}");
        }
        assert!(differ_only_in_cores(&names, &[0, 1]) && !differ_only_in_cores(&names, &[2, 3]));
    }
}
