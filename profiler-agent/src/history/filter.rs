//! The scope flags, applied to what was sampled earlier.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use profiler_ebpf::filter::Comm;

use crate::labels::{Selector, within_hierarchy};
use crate::profile::Owner;
use crate::text::printable;

/// Repeats of one key are alternatives, and different keys must all match.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pids: Vec<u32>,
    cgroups: Vec<PathBuf>,
    comms: Vec<String>,
    uids: Vec<u32>,
    workloads: Vec<String>,
    labels: Selector,
}

impl Filter {
    /// Takes scope flags by their names, as a URL has them.
    pub fn new(flags: &[(impl AsRef<str>, String)]) -> Result<Self> {
        let mut filter = Self::default();
        (flags.iter()).try_for_each(|(key, value)| filter.add(key.as_ref(), value))?;
        // A misspelt exclusion would exclude nothing.
        filter.labels.check().map(|()| filter)
    }

    fn add(&mut self, key: &str, value: &str) -> Result<()> {
        let numbers = || {
            let numbers = value.split(',').map(|number| number.trim().parse::<u32>());
            let numbers = numbers.collect::<Result<Vec<_>, _>>();
            numbers
                .ok()
                .with_context(|| format!("{key} must be a number"))
        };
        let terms = || value.parse().map_err(|error| anyhow!("{key}: {error}"));
        ensure!(
            !value.is_empty(),
            "{} needs a value",
            printable(key.as_bytes())
        );
        match key {
            "pid" => self.pids.extend(numbers()?),
            "uid" => self.uids.extend(numbers()?),
            "cgroup" => self.cgroups.push(within_hierarchy(value.as_ref())),
            "comm" => {
                // As the kernel cuts a name. One that is given as it is shown may be longer.
                let cut = printable(&value.as_bytes()[..value.len().min(size_of::<Comm>() - 1)]);
                self.comms.extend([cut.to_string(), value.to_owned()]);
            }
            "workload" => self.workloads.push(value.to_owned()),
            "label" => self.labels.include.push(terms()?),
            "exclude" => self.labels.exclude.push(terms()?),
            _ => bail!(
                "there is no parameter {}; those of scope are pid, cgroup, comm, uid, workload, label and exclude",
                printable(key.as_bytes())
            ),
        }
        Ok(())
    }

    /// Whether the samples of `owner` are wanted.
    pub fn admits(&self, owner: &Owner) -> bool {
        fn any<T>(wanted: &[T], is_it: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(is_it)
        }
        let cgroup = owner.cgroup.as_deref();
        any(&self.pids, |&pid| pid == owner.pid)
            && any(&self.uids, |&uid| Some(uid) == owner.uid)
            && any(&self.workloads, |name| **name == *owner.workload)
            && any(&self.comms, |name| {
                **name == *owner.comm || **name == *owner.process
            })
            && any(&self.cgroups, |above| {
                cgroup.is_some_and(|cgroup| Path::new(cgroup).starts_with(above))
            })
            && self.labels.admits(cgroup, &owner.labels)
    }
}
