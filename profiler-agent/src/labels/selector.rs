//! `--label` and `--exclude`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use profiler_ebpf::verdict::Verdict;
use serde::Deserialize;

use super::{Depth, Label, POD_LABEL, Settings, get, pod_label_key, within_hierarchy};

/// Each is compared with all the others.
const MAX_TERMS: usize = 64;

/// `KEY=VALUE`, or several with commas between them, all of which must hold. In a value, `*` is any
/// text. An empty value stands for a label that is not there.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Terms(Vec<(String, String)>);

/// The part of a scope that goes by labels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    /// Alternatives. Without any, all is included.
    pub include: Vec<Terms>,
    /// Alternatives, which win.
    pub exclude: Vec<Terms>,
    /// The settings that give its keys their meaning, if not those of the process.
    pub settings: Option<Arc<Settings>>,
}

/// Ordered so that the least of several is their conjunction, and the greatest their disjunction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holds {
    No,
    Perhaps,
    Yes,
}

impl Terms {
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    /// Without a `cgroup`, nothing is known.
    pub(super) fn holds(&self, cgroup: Option<&str>, labels: &[Label]) -> Holds {
        let Some(cgroup) = cgroup else {
            return Holds::Perhaps;
        };
        let missing = Depth::missing(labels);
        let each = self.0.iter().map(|(key, pattern)| {
            if missing.is_some_and(|missing| missing <= Depth::of(key)) {
                return Holds::Perhaps;
            }
            let holds = if key == "cgroup" {
                let above = cgroup.match_indices('/').map(|(at, _)| &cgroup[..at]);
                let pattern = pattern.trim_end_matches('/');
                above.chain([cgroup]).any(|path| matches(pattern, path))
            } else {
                get(labels, key).map_or(pattern.is_empty(), |value| matches(pattern, value))
            };
            if holds { Holds::Yes } else { Holds::No }
        });
        each.min().unwrap_or(Holds::Yes)
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text
        .strip_prefix(head)
        .and_then(|text| text.strip_suffix(tail));
    let left = between.and_then(|between| {
        middle
            .split('*')
            .try_fold(between, |text, part| Some(text.split_once(part)?.1))
    });
    left.is_some()
}

/// Whether one cgroup could match both patterns for `key`.
fn can_agree(key: &str, patterns: [&str; 2]) -> bool {
    let share_start = |[a, b]: [&str; 2]| a.starts_with(b) || b.starts_with(a);
    let heads = patterns.map(|pattern| Some(pattern.split_once('*')?.0));
    if key == "cgroup" {
        // Each stands for those below it too.
        let [a, b] = patterns.map(|path| format!("{}/", path.trim_end_matches('/')));
        return share_start([heads[0].unwrap_or(&a), heads[1].unwrap_or(&b)]);
    }
    let [a, b] = patterns.map(|pattern| pattern.rsplit('*').next().unwrap_or_default());
    match heads {
        [Some(x), Some(y)] => share_start([x, y]) && (a.ends_with(b) || b.ends_with(a)),
        [None, _] => matches(patterns[1], patterns[0]),
        [_, None] => matches(patterns[0], patterns[1]),
    }
}

const ALTERNATIVES: &str = "for either, repeat the flag or the rule, or give [scope] a list";

impl FromStr for Terms {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let terms = text.split(',').map(|term| {
            let (key, value) = term
                .split_once('=')
                .map(|(key, value)| (key.trim(), value.strip_prefix('=').unwrap_or(value).trim()))
                .filter(|(key, _)| !key.is_empty() && !key.contains(char::is_control))
                .ok_or("expected KEY=VALUE, such as namespace=shop; repeat it for alternatives")?;
            if key.ends_with('!') || value.starts_with('~') {
                return Err("the only test is =, with * for any text; --exclude negates".to_owned());
            }
            let before_test = value.rsplit_once('=').map(|(before, _)| before.trim_end());
            if before_test.is_some_and(|before| before.contains(char::is_whitespace)) {
                return Err(format!(
                    "a space does not separate terms: for both, write KEY=VALUE,KEY=VALUE; {ALTERNATIVES}"
                ));
            }
            // As in PromQL. No name of a pod or a unit has quotes.
            let mut value = value.trim_matches(['"', '\'']).to_owned();
            if key == "cgroup" && !value.starts_with('*') {
                value = within_hierarchy(value.as_ref()).display().to_string();
            }
            let key = key
                .strip_prefix(POD_LABEL)
                .map_or(key.to_owned(), pod_label_key);
            Ok((key, value))
        });
        let terms = terms.collect::<Result<Vec<_>, _>>()?;
        if terms.len() > MAX_TERMS {
            return Err(format!("the limit is {MAX_TERMS} terms; {ALTERNATIVES}"));
        }
        for (at, (key, first)) in terms.iter().enumerate() {
            let mut repeats = terms[at + 1..].iter().filter(|(other, _)| other == key);
            if let Some((_, second)) = repeats.find(|(_, second)| !can_agree(key, [first, second]))
            {
                return Err(format!(
                    "a comma means both, and nothing has both {key}={first} and {key}={second}; {ALTERNATIVES}"
                ));
            }
        }
        Ok(Self(terms))
    }
}

impl TryFrom<String> for Terms {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|(key, value)| format!("{key}={value}"));
        out.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

impl Selector {
    /// Whether it admits everything.
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }

    /// The settings that give its keys their meaning.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.clone().unwrap_or_else(super::current)
    }

    /// Fails on a key that no cgroup can have under those.
    pub fn check(&self) -> Result<()> {
        self.settings().check(self)
    }

    /// Whether the tasks of this cgroup are known to be in the scope.
    pub fn admits(&self, cgroup: Option<&str>, labels: &[Label]) -> bool {
        self.verdict(cgroup, labels) == Verdict::Keep
    }

    /// The same, with the reason.
    pub fn verdict(&self, cgroup: Option<&str>, labels: &[Label]) -> Verdict {
        let any = |all: &[Terms]| all.iter().map(|terms| terms.holds(cgroup, labels)).max();
        let included = any(&self.include).unwrap_or(Holds::Yes);
        match (included, any(&self.exclude).unwrap_or(Holds::No)) {
            (_, Holds::Yes) => Verdict::Excluded,
            (Holds::No, _) => Verdict::OtherLabel,
            (Holds::Yes, Holds::No) => Verdict::Keep,
            _ => Verdict::Unidentified,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(include: &str, exclude: &str, labels: &str) -> Verdict {
        let parse = |all: &str| all.split_whitespace().flat_map(str::parse).collect();
        let selector = Selector {
            include: parse(include),
            exclude: parse(exclude),
            settings: None,
        };
        let labels = labels.split(' ').filter_map(|label| label.split_once('='));
        let labels: Vec<Label> = labels.map(|(k, v)| (k.into(), v.into())).collect();
        selector.verdict(Some("/a.slice/b"), &labels)
    }

    #[test]
    fn selects_only_what_is_certain() {
        use Verdict::*;
        let web = "namespace=shop container=web label_a_b=c";
        let half = "namespace=shop unidentified=container";
        for (include, exclude, labels, expected) in [
            ("", "", "unidentified=pod", Keep),
            ("namespace=x namespace=shop", "", web, Keep),
            ("namespace=x container==\"w*\"", "", web, Keep),
            ("namespace=x,container=web", "", web, OtherLabel),
            ("namespace=shop", "label_a.b=c", web, Excluded),
            ("namespace=*", "", "unit=a", OtherLabel),
            ("namespace=", "", "unit=a", Keep),
            ("", "namespace=shop", "unit=a", Keep),
            ("", "cgroup=/a.slice/", "", Excluded),
            ("", "cgroup=/a", "", Keep),
            ("", "cgroup=a.slice", "", Excluded),
            ("", "cgroup=/sys/fs/cgroup/a.slice", "", Excluded),
            ("", "cgroup=/sys/fs/cgroup", "", Excluded),
            ("", "cgroup=*/b", "", Excluded),
            (
                "",
                "cgroup=a.*,cgroup=/a.slice,cgroup=/a.slice/b",
                "",
                Excluded,
            ),
            ("", "container=w*,container=*b,container=web", web, Excluded),
            ("", "namespace=x", "unidentified=pod", Unidentified),
            ("", "namespace=x", half, Keep),
            ("", "namespace=x,container=web", half, Keep),
            ("", "container=web", half, Unidentified),
            ("", "team=a", half, Unidentified),
            ("container=web", "", half, Unidentified),
            ("container=web", "namespace=shop", half, Excluded),
        ] {
            let found = verdict(include, exclude, labels);
            assert_eq!(found, expected, "{include} / {exclude} / {labels}");
        }
        for text in ["", "a", "=b", "a=b,c", "a!=b", "a=~b"] {
            assert!(text.parse::<Terms>().is_err(), "{text}");
        }
    }

    #[test]
    fn alternatives_in_one_value_are_refused() {
        for text in [
            "namespace=vault,namespace=ci",
            "namespace=vault,pod=a,namespace=ci-*",
            "pod=a-*,pod=b-*",
            "pod=*-a,pod=*-b",
            "cgroup=/a,cgroup=/ab",
            "namespace=vault namespace=ci",
            "namespace = vault or pod = ci",
        ] {
            let error = text.parse::<Terms>().expect_err(text);
            assert!(error.contains("repeat the flag"), "{text}: {error}");
        }
        for text in ["team=a b", "team=a=b", "a=b, c = d", "a=b,a=b"] {
            assert!(text.parse::<Terms>().is_ok(), "{text}");
        }
    }

    #[test]
    fn patterns_agree_with_backtracking() {
        fn slowly(pattern: &[u8], text: &[u8]) -> bool {
            match pattern.split_first() {
                None => text.is_empty(),
                Some((b'*', rest)) => (0..=text.len()).any(|at| slowly(rest, &text[at..])),
                Some((first, rest)) => text.first() == Some(first) && slowly(rest, &text[1..]),
            }
        }
        let mut random = fastrand::Rng::with_seed(7);
        let mut word = |letters: &[char]| -> String {
            (0..random.usize(..7))
                .map(|_| letters[random.usize(..letters.len())])
                .collect()
        };
        for _ in 0..20_000 {
            let (pattern, text) = (word(&['a', 'é', '*']), word(&['a', 'é']));
            let expected = slowly(pattern.as_bytes(), text.as_bytes());
            assert_eq!(matches(&pattern, &text), expected, "{pattern} {text}");
        }
    }
}
