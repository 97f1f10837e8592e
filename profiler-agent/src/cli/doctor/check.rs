//! One line of a report.

use std::fmt;

pub struct Check {
    pub name: &'static str,
    /// What works, or why it does not.
    pub finding: anyhow::Result<String>,
    pub remedy: &'static str,
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, remedy, .. } = self;
        match &self.finding {
            Ok(finding) => writeln!(out, "yes  {name:16}{finding}"),
            Err(error) => writeln!(out, "no   {name:16}{error:#}\n{:21}{remedy}", ""),
        }
    }
}
