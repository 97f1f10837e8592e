//! How much each workload was sampled in a file. It is in the file's gzip header, so that a chart of
//! three days unpacks nothing.

use std::cmp::Reverse;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use flate2::GzBuilder;
use flate2::bufread::GzDecoder;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::output::pprof::sampled;
use crate::profile::{Profile, State};

/// The ID of our subfield of the header's extra field (RFC 1952, 2.3.1.1).
const SUBFIELD: &[u8] = b"PA";
const MAX_WORKLOADS: usize = 64;
/// With it, the field cannot outgrow its 64 KiB, even if every byte of a name is escaped.
const MAX_NAME: usize = 400;

/// Stored files hold this, so a field may be added and never changed.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Usage {
    /// The sampled event, unless it counts time.
    pub event: Option<Arc<str>>,
    /// The sum of all periods.
    pub total: u64,
    /// That of the busiest workloads.
    pub workloads: Vec<(Arc<str>, u64)>,
}

impl Usage {
    pub fn of(profile: &Profile) -> Self {
        let mut by_owner = vec![0; profile.owners.len()];
        for (stack, weight) in &profile.stacks {
            if stack.state == State::Running {
                by_owner[stack.owner as usize] += weight.period;
            }
        }
        let mut by_workload = HashMap::<Arc<str>, u64>::default();
        for (owner, &period) in profile.owners.iter().zip(&by_owner) {
            if period != 0 && owner.workload.len() <= MAX_NAME {
                *by_workload.entry(owner.workload.clone()).or_default() += period;
            }
        }
        let mut workloads = Vec::from_iter(by_workload);
        workloads.sort_unstable_by_key(|(name, period)| (Reverse(*period), name.clone()));
        workloads.truncate(MAX_WORKLOADS);
        let counted = sampled(profile).filter(|measure| !measure.counts_time);
        Self {
            event: counted.map(|measure| measure.name.clone()),
            total: by_owner.iter().sum(),
            workloads,
        }
    }

    pub fn header(&self) -> GzBuilder {
        let json = serde_json::to_vec(self).expect("it has no map");
        GzBuilder::new().extra([SUBFIELD, &(json.len() as u16).to_le_bytes(), &json].concat())
    }

    pub fn read(path: &Path) -> Option<Self> {
        let gzip = GzDecoder::new(BufReader::with_capacity(4096, File::open(path).ok()?));
        let subfield = gzip.header()?.extra()?.strip_prefix(SUBFIELD)?;
        serde_json::from_slice(subfield.get(2..)?).ok()
    }
}
