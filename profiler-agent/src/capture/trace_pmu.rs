//! The PMU that traces instructions: Intel PT or Arm CoreSight.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use perf_event_open_sys::bindings::perf_event_attr as Attr;

use super::PtTiming;
use super::lineage::in_initial_namespace;
use crate::record::TraceUnit;
use crate::sys::{PerfEvent, Ring};

const DEVICES: &str = "/sys/bus/event_source/devices";
const CPUS: &str = "/sys/devices/system/cpu";
const INTEL_PT: &str = "intel_pt";
const CS_ETM: &str = "cs_etm";

// Bits of TRCCONFIGR.
const CONTEXT_ID: u32 = 1 << 6;
const VMID_IS_CONTEXT_ID: u32 = 1 << 7 | 1 << 15;
/// The `ts_source` of a unit whose timestamps are those of the kernel's clock.
const VIRTUAL_COUNTER: &str = "1";

/// The driver, and how it is to trace.
#[derive(Clone, Debug)]
pub struct TracePmu {
    name: &'static str,
    kind: u32,
    config: u64,
    /// CoreSight's unit of each CPU that has one. Intel PT lists none.
    pub(super) units: Vec<TraceUnit>,
    /// The CPUs that have a TRBE, which the kernel prefers to any other sink.
    pub(super) trbes: Vec<u32>,
    /// Whether the trace has timestamps.
    pub(super) is_timed: bool,
}

impl TracePmu {
    /// Reads the driver's description.
    pub fn find() -> Result<Self> {
        let folder = |name| Some(Folder(Path::new(DEVICES).join(name))).filter(|it| it.0.exists());
        match (folder(INTEL_PT), folder(CS_ETM)) {
            (Some(folder), _) => Self::intel_pt(&folder),
            (_, Some(folder)) => Self::coresight(&folder),
            _ => bail!(
                "this machine has no Intel PT or CoreSight (there is no intel_pt or cs_etm PMU)"
            ),
        }
    }

    /// Whether it is CoreSight, whose trace is copied from its buffer and not put in samples.
    pub fn is_coresight(&self) -> bool {
        self.name == CS_ETM
    }

    fn intel_pt(folder: &Folder) -> Result<Self> {
        Ok(Self {
            name: INTEL_PT,
            kind: folder.number("type")?,
            // Branches, with a timestamp at each sync point. `psb_period` stays 0: one every 2 KiB.
            config: folder.option("pt")?
                | folder.option("branch")?
                | folder.option("tsc")?
                | PtTiming::get().config,
            units: Vec::new(),
            trbes: Vec::new(),
            is_timed: true,
        })
    }

    fn coresight(folder: &Folder) -> Result<Self> {
        ensure!(
            in_initial_namespace(),
            "CoreSight names threads by their IDs on the host, and the agent has a pid namespace of its own"
        );
        let at_el2 = folder.option("contextid2");
        let at_el2 = at_el2.context("CoreSight needs ETMv4 or ETE, and Linux 5.12 or later")?;
        let mut config = folder.option("contextid")?;
        // The field of TRCIDR2 that has the size of the register with the thread's ID.
        let (configr, size_field) = match config == at_el2 {
            true => (VMID_IS_CONTEXT_ID, 10),
            false => (CONTEXT_ID, 5),
        };
        let cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let trbes = usable_trbes(folder, Path::new(CPUS), &cpus)?;
        let (mut units, mut is_timed) = (Vec::new(), true);
        for cpu in cpus {
            let folder = Folder(folder.0.join(format!("cpu{cpu}")));
            if !folder.0.exists() {
                continue;
            }
            let idr = |number| folder.number(&format!("trcidr/trcidr{number}"));
            let idr = [idr(0)?, idr(1)?, idr(2)?, idr(8)?];
            ensure!(
                idr[2] >> size_field & 0x1f == 4,
                "the trace unit of CPU {cpu} cannot say which thread runs (TRCIDR2 is {:#x})",
                idr[2]
            );
            is_timed &= folder
                .text("ts_source")
                .is_ok_and(|it| it == VIRTUAL_COUNTER);
            units.push(TraceUnit {
                cpu,
                idr,
                configr,
                // Only units with system registers show it.
                devarch: folder.number("mgmt/trcdevarch").unwrap_or(0),
                ..TraceUnit::default()
            });
        }
        ensure!(
            !units.is_empty(),
            "no CPU has a CoreSight trace unit: the firmware describes none, or coresight_etm4x is not loaded"
        );
        if is_timed {
            config |= folder.option("timestamp")?;
        }
        Ok(Self {
            name: CS_ETM,
            kind: folder.number("type")?,
            config,
            units,
            trbes,
            is_timed,
        })
    }

    /// Runs `work` on this thread, and returns the last `bytes` of its Intel PT.
    pub fn trace_this_thread(&self, bytes: usize, work: impl FnOnce()) -> Result<Vec<u8>> {
        ensure!(!self.is_coresight(), "the self-test covers Intel PT alone");
        let mut ring = self.open("this thread", 0, PerfEvent::open_on_this_thread)?;
        ring.map_aux(bytes).context("mapping the trace buffer")?;
        ring.event().enable().context("starting intel_pt")?;
        work();
        ring.event().disable().context("stopping intel_pt")?;
        Ok(ring.copy_aux())
    }

    /// Has `open` open a stopped event that traces user space on `place`, and maps its ring.
    pub(super) fn open(
        &self,
        place: &str,
        ring_size: usize,
        open: impl FnOnce(Attr) -> io::Result<PerfEvent>,
    ) -> Result<Ring> {
        let mut attr = Attr {
            type_: self.kind,
            config: self.config,
            ..Attr::default()
        };
        attr.set_disabled(1);
        attr.set_exclude_kernel(1);
        attr.set_exclude_hv(1);
        let name = self.name;
        let event = open(attr).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => anyhow!("the {name} PMU is busy: perf or another tracer holds it"),
            _ => anyhow!(error).context(format!("opening {name} on {place}")),
        })?;
        Ring::map(event, ring_size).with_context(|| format!("mapping the ring of {name}"))
    }
}

/// Those of `cpus` that have a TRBE. It fails if one of them cannot fill an overwrite buffer.
fn usable_trbes(pmu: &Folder, cpu_folders: &Path, cpus: &[u32]) -> Result<Vec<u32>> {
    let mut trbes = cpus.to_vec();
    trbes.retain(|cpu| pmu.0.join(format!("sinks/trbe{cpu}")).exists());
    for cpu in &trbes {
        let folder = Folder(cpu_folders.join(format!("cpu{cpu}")));
        if let Some((core, errata)) = trbe_errata(folder.number("regs/identification/midr_el1")?) {
            bail!(
                "CPU {cpu} is a {core}, whose TRBE the kernel cannot restart in an overwrite buffer (Arm errata {errata})"
            );
        }
    }
    Ok(trbes)
}

/// The name and the errata of a core whose TRBE overwrites trace in fill mode and writes out of
/// range, as arch/arm64/kernel/cpu_errata.c lists them. The workarounds need each start at a page
/// boundary, which an overwrite buffer does not give, so the driver would warn and fail each time.
fn trbe_errata(midr: u32) -> Option<(&'static str, &'static str)> {
    const OF_N2: &str = "2139208 and 2253138";
    const OF_A710: &str = "2119858 and 2224489";
    let (implementer, part) = (midr >> 24, midr >> 4 & 0xfff);
    let revision = (midr >> 20 & 0xf, midr & 0xf);
    match (implementer, part) {
        (0x41, 0xd49) => Some(("Neoverse N2", OF_N2)),
        (0x6d, 0xd49) => Some(("Cobalt 100", OF_N2)),
        (0x41, 0xd47) => Some(("Cortex-A710", OF_A710)),
        (0x41, 0xd48) if revision <= (2, 0) => Some(("Cortex-X2", OF_A710)),
        _ => None,
    }
}

/// A folder of sysfs.
struct Folder(PathBuf);

impl Folder {
    fn text(&self, file: &str) -> Result<String> {
        let path = self.0.join(file);
        let text = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()));
        Ok(text?.trim().to_owned())
    }

    fn parse<T>(&self, file: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let text = self.text(file)?;
        parse(&text).with_context(|| format!("{} holds {text:?}", self.0.join(file).display()))
    }

    fn number(&self, file: &str) -> Result<u32> {
        self.parse(file, |text| match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        })
    }

    /// The config that sets an option to 1.
    fn option(&self, name: &str) -> Result<u64> {
        self.parse(&format!("format/{name}"), |text| {
            let lowest = text.strip_prefix("config:")?.split('-').next()?;
            1u64.checked_shl(lowest.parse().ok()?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_with_trbe_errata_is_refused_only_if_that_is_its_sink() -> Result<()> {
        for (midr, refused) in [
            (0x410f_d493_u32, Some("Neoverse N2")),
            (0x6d0f_d490, Some("Cobalt 100")),
            (0x412f_d471, Some("Cortex-A710")),
            (0x412f_d480, Some("Cortex-X2")),
            (0x412f_d481, None),
            (0x410f_d4f0, None),
        ] {
            let root = tempfile::tempdir()?;
            let (pmu, root) = (Folder(root.path().into()), root.path());
            let registers = root.join("cpu1/regs/identification");
            fs::create_dir_all(&registers)?;
            fs::write(registers.join("midr_el1"), format!("{midr:#018x}\n"))?;
            fs::create_dir(root.join("sinks"))?;
            fs::write(root.join("sinks/tmc_etr0"), "")?;
            assert!(usable_trbes(&pmu, root, &[0, 1])?.is_empty());

            fs::write(root.join("sinks/trbe1"), "")?;
            let found = usable_trbes(&pmu, root, &[0, 1]);
            match refused {
                Some(core) => assert!(found.unwrap_err().to_string().contains(core)),
                None => assert_eq!(found?, [1]),
            }
        }
        Ok(())
    }
}
