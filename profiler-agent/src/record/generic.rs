//! The names of events that are known by their numbers alone.

use perf_event_open_sys::bindings as abi;

/// perf's generic events, with their types and numbers (`enum perf_hw_id` and `enum perf_sw_ids`).
pub const GENERIC_EVENTS: [(&[&str], u32, u64); 20] = [
    (&["cpu-clock"], abi::PERF_TYPE_SOFTWARE, 0),
    (&["task-clock"], abi::PERF_TYPE_SOFTWARE, 1),
    (&["page-faults", "faults"], abi::PERF_TYPE_SOFTWARE, 2),
    (&["context-switches", "cs"], abi::PERF_TYPE_SOFTWARE, 3),
    (
        &["cpu-migrations", "migrations"],
        abi::PERF_TYPE_SOFTWARE,
        4,
    ),
    (&["minor-faults"], abi::PERF_TYPE_SOFTWARE, 5),
    (&["major-faults"], abi::PERF_TYPE_SOFTWARE, 6),
    (&["alignment-faults"], abi::PERF_TYPE_SOFTWARE, 7),
    (&["emulation-faults"], abi::PERF_TYPE_SOFTWARE, 8),
    (&["cgroup-switches"], abi::PERF_TYPE_SOFTWARE, 11),
    (&["cycles", "cpu-cycles"], abi::PERF_TYPE_HARDWARE, 0),
    (&["instructions"], abi::PERF_TYPE_HARDWARE, 1),
    (&["cache-references"], abi::PERF_TYPE_HARDWARE, 2),
    (&["cache-misses"], abi::PERF_TYPE_HARDWARE, 3),
    (
        &["branches", "branch-instructions"],
        abi::PERF_TYPE_HARDWARE,
        4,
    ),
    (&["branch-misses"], abi::PERF_TYPE_HARDWARE, 5),
    (&["bus-cycles"], abi::PERF_TYPE_HARDWARE, 6),
    (
        &["stalled-cycles-frontend", "idle-cycles-frontend"],
        abi::PERF_TYPE_HARDWARE,
        7,
    ),
    (
        &["stalled-cycles-backend", "idle-cycles-backend"],
        abi::PERF_TYPE_HARDWARE,
        8,
    ),
    (&["ref-cycles"], abi::PERF_TYPE_HARDWARE, 9),
];

/// The name that perf gives the event with this type and config.
pub fn generic_name(kind: u32, config: u64) -> String {
    // On a hybrid CPU, the upper half of a hardware event's config is the type of one PMU.
    let (pmu, number) = match kind {
        abi::PERF_TYPE_HARDWARE | abi::PERF_TYPE_HW_CACHE => (config >> 32, config & 0xffff_ffff),
        _ => (0, config),
    };
    let name = match (kind, u32::try_from(number)) {
        (abi::PERF_TYPE_SOFTWARE, Ok(abi::PERF_COUNT_SW_DUMMY)) => Some("dummy".into()),
        (abi::PERF_TYPE_SOFTWARE, Ok(abi::PERF_COUNT_SW_BPF_OUTPUT)) => Some("bpf-output".into()),
        (abi::PERF_TYPE_HW_CACHE, Ok(number)) => cache_event(number),
        (abi::PERF_TYPE_RAW, _) => Some(format!("r{config:x}")),
        (abi::PERF_TYPE_TRACEPOINT, _) => Some(format!("tracepoint-{config}")),
        _ => GENERIC_EVENTS
            .iter()
            .find(|event| (event.1, event.2) == (kind, number))
            .map(|(names, ..)| names[0].into()),
    };
    match name {
        Some(name) if pmu == 0 => name,
        Some(name) => format!("pmu{pmu}/{name}/"),
        None => format!("pmu{kind}/config={config:#x}/"),
    }
}

/// The bytes of `config` are a `perf_hw_cache_id`, an operation and a result.
fn cache_event(config: u32) -> Option<String> {
    const CACHES: [&str; 7] = [
        "L1-dcache",
        "L1-icache",
        "LLC",
        "dTLB",
        "iTLB",
        "branch",
        "node",
    ];
    const RESULTS: [[&str; 2]; 3] = [
        ["loads", "load-misses"],
        ["stores", "store-misses"],
        ["prefetches", "prefetch-misses"],
    ];
    let [cache, operation, result, _] = config.to_le_bytes().map(usize::from);
    Some(format!(
        "{}-{}",
        CACHES.get(cache)?,
        RESULTS.get(operation)?.get(result)?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_events_as_perf_does() {
        for (kind, config, name) in [
            (0, 5, "branch-misses"),
            (0, 7 << 32, "pmu7/cycles/"),
            (1, 2, "page-faults"),
            (3, 0x1_0002, "LLC-load-misses"),
            (3, 0x100, "L1-dcache-stores"),
            (4, 0x1c2, "r1c2"),
            (9, 0x10, "pmu9/config=0x10/"),
        ] {
            assert_eq!(generic_name(kind, config), name);
        }
    }
}
