//! What a trace unit's registers say about the form of its trace.

use std::fmt;

use super::Context;
use crate::trace::block::Isa;

/// The registers of one trace unit, as sysfs and `AUXTRACE_INFO` give them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// TRCIDR0.
    pub idr0: u32,
    /// TRCIDR1.
    pub idr1: u32,
    /// TRCIDR2.
    pub idr2: u32,
    /// TRCIDR8.
    pub idr8: u32,
    /// TRCCONFIGR.
    pub configr: u32,
    /// TRCDEVARCH, or 0 if it is not known.
    pub devarch: u32,
}

/// Why the trace of a unit cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unsupported {
    /// The unit is an ETMv3 or a PTM.
    Etm3,
    /// The registers describe neither ETMv4 nor ETE.
    Architecture,
    /// Loads, stores or conditional instructions other than branches are traced.
    DataTrace,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Etm3 => "ETMv3 and PTM",
            Self::Architecture => "a trace unit that is neither ETMv4 nor ETE",
            Self::DataTrace => "ETMv4 with data or conditional instruction trace",
        })
    }
}

impl std::error::Error for Unsupported {}

/// The settings of a decoder for one trace unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub(super) is_ete: bool,
    pub(super) isa: Isa,
    pub(super) context_id_bytes: usize,
    pub(super) vmid_bytes: usize,
    /// How many P0 elements can be uncommitted.
    pub(super) max_speculation: u32,
    pub(super) cycle_counts_commit: bool,
    pub(super) transaction_start_is_p0: bool,
    pub(super) has_return_stack: bool,
    vmid_is_thread: bool,
}

impl Config {
    /// Reads the settings from `registers`.
    pub fn new(registers: Registers) -> Result<Self, Unsupported> {
        let Registers {
            idr0,
            idr1,
            idr2,
            idr8,
            configr,
            devarch,
        } = registers;
        let field = |register: u32, low: u32, bits: u32| register >> low & ((1 << bits) - 1);
        // Recorders describe an ETMv4 with system registers as an ETE, so only these two tell.
        let is_ete = match (field(idr1, 8, 4), field(devarch, 12, 4)) {
            (4, _) | (0xf, 4) => false,
            (0xf, 5) => true,
            (2 | 3, _) => return Err(Unsupported::Etm3),
            _ => return Err(Unsupported::Architecture),
        };
        let (context_id_bytes, vmid_bytes) = (field(idr2, 5, 5), field(idr2, 10, 5));
        if context_id_bytes > 4 || vmid_bytes > 4 {
            return Err(Unsupported::Architecture);
        }
        // INSTP0 and COND, each of which counts only if the unit implements it.
        let is_on = |implemented, enabled| implemented != 0 && enabled != 0;
        if is_on(field(idr0, 1, 2), field(configr, 1, 2))
            || is_on(field(idr0, 6, 1), field(configr, 8, 3))
        {
            return Err(Unsupported::DataTrace);
        }
        Ok(Self {
            is_ete,
            isa: Isa::A64 {
                traces_waits: field(idr2, 31, 1) == 1,
            },
            context_id_bytes: context_id_bytes as usize,
            vmid_bytes: vmid_bytes as usize,
            max_speculation: idr8,
            cycle_counts_commit: field(idr0, 29, 1) == 0,
            transaction_start_is_p0: field(idr0, 30, 1) == 0,
            has_return_stack: field(configr, 12, 1) == 1,
            vmid_is_thread: field(configr, 7, 1) == 1 && field(configr, 15, 1) == 1,
        })
    }

    /// The thread ID that Linux put in `context`. A kernel at EL2 has it traced as the VMID.
    pub(super) fn thread(&self, context: Context) -> Option<u32> {
        if self.vmid_is_thread {
            context.vmid
        } else {
            context.context_id
        }
    }
}
