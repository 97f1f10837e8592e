//! Reading the agent's metrics.

use std::collections::BTreeSet;
use std::fmt;

/// The text of `/metrics`.
pub struct Scrape(pub String);

impl Scrape {
    /// The sum of the series of `profiler_NAME` whose labels contain `part`.
    pub fn sum(&self, name: &str, part: &str) -> f64 {
        let matching = self
            .series(name)
            .filter(|(labels, _)| labels.contains(part));
        matching.map(|(_, value)| value).sum()
    }

    /// The values of `label` on the series of `profiler_NAME` that are above zero.
    pub fn values(&self, name: &str, label: &str) -> BTreeSet<&str> {
        let start = format!("{label}=\"");
        self.series(name)
            .filter(|&(_, value)| value > 0.0)
            .filter_map(|(labels, _)| labels.split_once(&start)?.1.split('"').next())
            .collect()
    }

    /// Whether `text` is anywhere in it.
    pub fn mentions(&self, text: &str) -> bool {
        self.0.contains(text)
    }

    fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        let name = format!("profiler_{name}");
        // A misspelt name would otherwise pass for a zero.
        assert!(
            self.mentions(&format!("# TYPE {name} ")),
            "no {name}: {self}"
        );
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(&name)?.rsplit_once(' ')?;
            let whole_name = labels.is_empty() || labels.starts_with('{');
            whole_name.then(|| (labels, value.parse().expect("a number")))
        })
    }
}

impl fmt::Display for Scrape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut series = self.0.lines().filter(|line| !line.starts_with('#'));
        series.try_for_each(|line| write!(out, "\n{line}"))
    }
}
