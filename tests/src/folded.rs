//! Reading the agent's `folded` output.

use std::collections::BTreeSet;
use std::fmt;

/// The text of a folded profile.
pub struct Folded(pub String);

impl Folded {
    /// Each stack, from the thread's name to the leaf, with its samples.
    pub fn stacks(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.lines().map(|line| {
            let (stack, count) = line.rsplit_once(' ').expect("a count ends the line");
            (stack, count.parse().expect("the count is a number"))
        })
    }

    /// The samples of the stacks that `matches` accepts.
    pub fn count(&self, matches: impl Fn(&str) -> bool) -> u64 {
        self.stacks()
            .filter(|(stack, _)| matches(stack))
            .map(|(_, count)| count)
            .sum()
    }

    /// The samples of the stacks that contain `part`.
    pub fn with(&self, part: &str) -> u64 {
        self.count(|stack| stack.contains(part))
    }

    /// The names of the sampled threads.
    pub fn comms(&self) -> BTreeSet<&str> {
        self.stacks()
            .filter_map(|(stack, _)| stack.split(';').next())
            .collect()
    }
}

impl fmt::Display for Folded {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "\n{}", self.0)
    }
}
