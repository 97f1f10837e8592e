//! Writes perf.data files that hold Intel PT, after `tools/perf/Documentation/perf.data-file-format.txt`
//! and `include/uapi/linux/perf_event.h` in Linux.

use super::pt::{BUS_RATIO, MTC_PERIOD, Options, TSC_PER_CTC};
use super::{Log, Mapping};

const PT_PMU_TYPE: u32 = 8;
const SOFTWARE_TYPE: u32 = 1;
const CPU_CLOCK: u64 = 0;
const DUMMY: u64 = 9;

// The bits of `config` for the intel_pt PMU.
const CONFIG_PT: u64 = 1;
const CONFIG_CYC: u64 = 1 << 1;
const CONFIG_MTC: u64 = 1 << 9;
const CONFIG_TSC: u64 = 1 << 10;
const CONFIG_NORETCOMP: u64 = 1 << 11;
const CONFIG_BRANCH: u64 = 1 << 13;
const CONFIG_MTC_PERIOD_SHIFT: u64 = 14;

/// IP, TID, TIME, CPU and IDENTIFIER.
const SAMPLE_TYPE: u64 = 1 | 1 << 1 | 1 << 2 | 1 << 7 | 1 << 16;
const SAMPLE_CALLCHAIN: u64 = 1 << 5;
const CONTEXT_USER: u64 = -512i64 as u64;
const SAMPLE_AUX: u64 = 1 << 20;
/// `exclude_kernel`, `exclude_hv` and `sample_id_all`.
const USER_ONLY: u64 = 1 << 5 | 1 << 6 | 1 << 18;
/// `mmap`, `comm`, `task`, `mmap2` and `comm_exec`.
const TRACKING: u64 = 1 << 8 | 1 << 9 | 1 << 13 | 1 << 23 | 1 << 24;
const CONTEXT_SWITCH: u64 = 1 << 26;

const RECORD_COMM: u32 = 3;
const RECORD_EXIT: u32 = 4;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;
const RECORD_AUX: u32 = 11;
const RECORD_ITRACE_START: u32 = 12;
const RECORD_SWITCH: u32 = 14;
const RECORD_SWITCH_CPU_WIDE: u32 = 15;
const RECORD_TEXT_POKE: u32 = 20;
const RECORD_FINISHED_ROUND: u32 = 68;
const RECORD_ID_INDEX: u32 = 69;
const RECORD_AUXTRACE_INFO: u32 = 70;
const RECORD_AUXTRACE: u32 = 71;
const RECORD_TIME_CONV: u32 = 79;
const MISC_USER: u16 = 2;
const MISC_COMM_EXEC: u16 = 1 << 13;
const MISC_SWITCH_OUT: u16 = 1 << 13;

const FEATURE_ARCH: u64 = 6;
const FEATURE_NRCPUS: u64 = 7;
const FEATURE_AUXTRACE: u64 = 18;

const HEADER_BYTES: u64 = 104;
const ATTR_BYTES: u64 = 128;
const AUXTRACE_RECORD_BYTES: u64 = 48;

// A 2 GHz TSC: nanoseconds = TIME_ZERO + (ticks * TIME_MULT >> TIME_SHIFT).
const TIME_SHIFT: u64 = 31;
const TIME_MULT: u64 = 1 << 30;
const TIME_ZERO: u64 = 1_000_000_000;

/// What the events were opened on.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// This thread, with one buffer.
    Thread(u32),
    /// This thread, with a buffer on each of two CPUs.
    ThreadOnCpus(u32),
    /// Everything on two CPUs.
    Cpus,
}

/// The number of CPUs of the recorded machine.
pub const CPUS: u32 = 2;

/// Who a record is about, where and when. Every process has one thread.
#[derive(Clone, Copy)]
pub struct Origin {
    pub pid: u32,
    pub cpu: u32,
    pub tsc: u64,
}

/// The events of a file, in order. The last is there only with AUX sampling.
#[derive(Clone, Copy)]
enum Event {
    Pt,
    Tracking,
    Sampler,
}

pub struct Writer {
    scope: Scope,
    attrs: Vec<Vec<u8>>,
    data: Vec<u8>,
    /// Where in `data` each AUXTRACE record is.
    auxtrace_records: Vec<u64>,
    /// More feature sections, by ascending number, all above `FEATURE_AUXTRACE`.
    pub features: Vec<(u64, Vec<u8>)>,
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Two 32-bit fields in one word.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

pub fn string(text: &[u8]) -> Vec<u8> {
    let mut bytes = text.to_vec();
    bytes.resize((text.len() + 1).next_multiple_of(8), 0);
    bytes
}

/// The perf time of `tsc`.
pub fn nanoseconds(tsc: u64) -> u64 {
    TIME_ZERO + ((u128::from(tsc) * u128::from(TIME_MULT)) >> TIME_SHIFT) as u64
}

fn attr(kind: u32, config: u64, flags: u64, aux_sample_size: Option<usize>) -> Vec<u8> {
    let sample_type = SAMPLE_TYPE | aux_sample_size.map_or(0, |_| SAMPLE_AUX);
    let period = aux_sample_size.map_or(1, |_| 100_000);
    let mut attr = [0; ATTR_BYTES as usize / 8];
    attr[..6].copy_from_slice(&[
        pair(kind, ATTR_BYTES as u32),
        config,
        period,
        sample_type,
        0,
        flags,
    ]);
    attr[14] = aux_sample_size.unwrap_or(0) as u64;
    words(&attr)
}

impl Writer {
    /// Begins a file with the records that describe its events.
    pub fn new(scope: Scope, options: &Options, aux_sample_size: Option<usize>) -> Self {
        let bit = |set: bool, bit: u64| if set { bit } else { 0 };
        let config = CONFIG_PT
            | CONFIG_BRANCH
            | bit(options.tsc, CONFIG_TSC)
            | bit(
                options.tsc && options.mtc,
                CONFIG_MTC | MTC_PERIOD << CONFIG_MTC_PERIOD_SHIFT,
            )
            | bit(options.tsc && options.cyc, CONFIG_CYC)
            | bit(!options.return_compression, CONFIG_NORETCOMP);
        // perf's numbers for no switch records, SWITCH and SWITCH_CPU_WIDE.
        let switches = match scope {
            Scope::Thread(_) => 0,
            Scope::ThreadOnCpus(_) => 2,
            Scope::Cpus => 3,
        };
        let per_cpu = switches > 0;
        let mut attrs = vec![
            attr(PT_PMU_TYPE, config, USER_ONLY, None),
            attr(
                SOFTWARE_TYPE,
                DUMMY,
                USER_ONLY | TRACKING | bit(per_cpu, CONTEXT_SWITCH),
                None,
            ),
        ];
        if aux_sample_size.is_some() {
            attrs.push(attr(SOFTWARE_TYPE, CPU_CLOCK, USER_ONLY, aux_sample_size));
        }
        let mut writer = Self::with_attrs(scope, attrs);
        writer.record(
            RECORD_TIME_CONV,
            0,
            &words(&[TIME_SHIFT, TIME_MULT, TIME_ZERO]),
        );
        // The order is that of the INTEL_PT_* indexes in perf's util/intel-pt.h.
        let info = [
            1, // PERF_AUXTRACE_INTEL_PT
            PT_PMU_TYPE.into(),
            TIME_SHIFT,
            TIME_MULT,
            TIME_ZERO,
            1, // cap_user_time_zero
            CONFIG_TSC,
            CONFIG_NORETCOMP,
            switches,
            0, // snapshot mode
            per_cpu.into(),
            CONFIG_MTC,
            0xf << CONFIG_MTC_PERIOD_SHIFT,
            TSC_PER_CTC, // numerator
            1,           // denominator
            CONFIG_CYC,
            BUS_RATIO.into(),
            0, // length of the address filter
        ];
        writer.record(RECORD_AUXTRACE_INFO, 0, &words(&info));
        writer
    }

    /// Marks a new file as one of `perf record --snapshot`.
    pub fn set_snapshot_mode(&mut self) {
        const WORDS_FROM_END: usize = 9;
        let at = self.data.len() - 8 * WORDS_FROM_END;
        self.data[at] = 1;
    }

    /// Says that AUX samples have a stack.
    pub fn set_callchains(&mut self) {
        let sample_type = SAMPLE_TYPE | SAMPLE_AUX | SAMPLE_CALLCHAIN;
        self.attrs[Event::Sampler as usize][24..32].copy_from_slice(&words(&[sample_type]));
    }

    /// Begins a file without trace, whose samples of `cycles` also have the fields `sample_type`.
    pub fn of_branch_stacks(scope: Scope, sample_type: u64, branch_sample_type: u64) -> Self {
        let mut cycles = attr(0, 0, USER_ONLY, None);
        cycles[24..32].copy_from_slice(&words(&[SAMPLE_TYPE | sample_type]));
        cycles[72..80].copy_from_slice(&words(&[branch_sample_type]));
        let flags = USER_ONLY | TRACKING | CONTEXT_SWITCH;
        Self::with_attrs(scope, vec![cycles, attr(SOFTWARE_TYPE, DUMMY, flags, None)])
    }

    /// A sample of such a file, which ends in `rest`.
    pub fn branch_sample(&mut self, at: Origin, ip: u64, rest: &[u64]) {
        let (task, time) = (pair(at.pid, at.pid), nanoseconds(at.tsc));
        let fields = [&[id(0, at.cpu), ip, task, time, at.cpu.into()], rest];
        self.record(RECORD_SAMPLE, MISC_USER, &words(&fields.concat()));
    }

    fn with_attrs(scope: Scope, attrs: Vec<Vec<u8>>) -> Self {
        let mut writer = Self {
            scope,
            attrs,
            data: Vec::new(),
            auxtrace_records: Vec::new(),
            features: Vec::new(),
        };
        let mut index = vec![writer.attrs.len() as u64 * u64::from(writer.queues())];
        for event in 0..writer.attrs.len() {
            for queue in 0..writer.queues() {
                let (tid, cpu) = writer.owner(queue);
                let widen = |number: u32| i64::from(number as i32) as u64;
                index.extend([id(event, queue), queue.into(), widen(cpu), widen(tid)]);
            }
        }
        writer.record(RECORD_ID_INDEX, 0, &words(&index));
        writer
    }

    fn queues(&self) -> u32 {
        if matches!(self.scope, Scope::Thread(_)) {
            1
        } else {
            CPUS
        }
    }

    /// The thread and the CPU of a queue, where -1 means any.
    fn owner(&self, queue: u32) -> (u32, u32) {
        match self.scope {
            Scope::Thread(tid) => (tid, u32::MAX),
            Scope::ThreadOnCpus(tid) => (tid, queue),
            Scope::Cpus => (u32::MAX, queue),
        }
    }

    fn record(&mut self, kind: u32, misc: u16, body: &[u8]) {
        let size = u16::try_from(body.len() + 8).expect("a record is under 64 KiB");
        self.data.extend(kind.to_le_bytes());
        self.data.extend(misc.to_le_bytes());
        self.data.extend(size.to_le_bytes());
        self.data.extend(body);
    }

    /// A record of the kernel's, which ends in TID, TIME, CPU and IDENTIFIER.
    fn sideband(&mut self, kind: u32, misc: u16, body: &[u8], event: Event, at: Origin) {
        let id = id(event as usize, at.cpu);
        let trailer = words(&[pair(at.pid, at.pid), nanoseconds(at.tsc), at.cpu.into(), id]);
        self.record(kind, misc, &[body, &trailer].concat());
    }

    /// A process starts the program of `log`, and maps all its code at once.
    pub fn exec(&mut self, at: Origin, log: &Log) {
        self.exec_unmapped(at, log);
        self.map(at, &log.mappings);
    }

    /// A process starts the program of `log`.
    pub fn exec_unmapped(&mut self, at: Origin, log: &Log) {
        let comm = [
            words(&[pair(at.pid, at.pid)]),
            string(log.comm().as_bytes()),
        ]
        .concat();
        self.sideband(RECORD_COMM, MISC_COMM_EXEC, &comm, Event::Tracking, at);
    }

    /// The kernel replaces some of its own code.
    pub fn text_poke(&mut self, at: Origin, address: u64, old: &[u8], new: &[u8]) {
        let lengths = [old, new].map(|code| (code.len() as u16).to_le_bytes());
        let mut body = [&words(&[address]), lengths.as_flattened(), old, new].concat();
        body.resize(body.len().next_multiple_of(8), 0);
        self.sideband(RECORD_TEXT_POKE, 0, &body, Event::Tracking, at);
    }

    pub fn map(&mut self, at: Origin, mappings: &[Mapping]) {
        let task = pair(at.pid, at.pid);
        for mapping in mappings {
            use std::os::unix::fs::MetadataExt;
            let file = mapping.path.metadata();
            let (device, inode) = file.map_or((0, 0), |file| (file.dev(), file.ino()));
            let device = pair(libc::major(device), libc::minor(device));
            let access = pair(
                (libc::PROT_READ | libc::PROT_EXEC) as u32,
                libc::MAP_PRIVATE as u32,
            );
            let fields = [
                task,
                mapping.start,
                mapping.length,
                mapping.offset,
                device,
                inode,
                0,
                access,
            ];
            let body = [
                words(&fields),
                string(mapping.path.as_os_str().as_encoded_bytes()),
            ];
            self.sideband(RECORD_MMAP2, MISC_USER, &body.concat(), Event::Tracking, at);
        }
    }

    pub fn exit(&mut self, at: Origin) {
        let body = words(&[pair(at.pid, 1), pair(at.pid, 1), nanoseconds(at.tsc)]);
        self.sideband(RECORD_EXIT, 0, &body, Event::Tracking, at);
    }

    /// The PT event runs for the first time on this CPU.
    pub fn itrace_start(&mut self, at: Origin) {
        self.sideband(
            RECORD_ITRACE_START,
            0,
            &words(&[pair(at.pid, at.pid)]),
            Event::Pt,
            at,
        );
    }

    /// The traced thread leaves or gets the CPU.
    pub fn switch(&mut self, at: Origin, out: bool) {
        let misc = if out { MISC_SWITCH_OUT } else { 0 };
        self.sideband(RECORD_SWITCH, misc, &[], Event::Tracking, at);
    }

    /// A CPU goes from `at.pid` to `next`, as an event on the whole CPU sees it.
    pub fn switch_cpu_wide(&mut self, at: Origin, next: u32) {
        let mut half = |misc, at, other| {
            let body = words(&[pair(other, other)]);
            self.sideband(RECORD_SWITCH_CPU_WIDE, misc, &body, Event::Tracking, at);
        };
        half(MISC_SWITCH_OUT, at, next);
        half(
            0,
            Origin {
                pid: next,
                tsc: at.tsc + 100,
                ..at
            },
            at.pid,
        );
    }

    /// The kernel announces `size` new bytes at `offset` of an AUX buffer.
    pub fn aux(&mut self, at: Origin, offset: usize, size: usize) {
        self.sideband(
            RECORD_AUX,
            0,
            &words(&[offset as u64, size as u64, 0]),
            Event::Pt,
            at,
        );
    }

    /// perf copies `trace` from `offset` of an AUX buffer, and pads it with zeros to 8 bytes.
    pub fn auxtrace(&mut self, at: Origin, offset: usize, trace: &[u8]) {
        let (size, (tid, cpu)) = (trace.len().next_multiple_of(8), self.owner(at.cpu));
        self.auxtrace_records.push(self.data.len() as u64);
        let fields = [
            size as u64,
            offset as u64,
            at.tsc,
            pair(at.cpu, tid),
            pair(cpu, 0),
        ];
        self.record(RECORD_AUXTRACE, 0, &words(&fields));
        self.data.extend(trace);
        self.data.resize(self.data.len() + size - trace.len(), 0);
    }

    /// A sample at `ip` that carries `trace`. It has return addresses, innermost first, if
    /// [`Self::set_callchains`] was called.
    pub fn sample(&mut self, at: Origin, ip: u64, callers: Option<&[u64]>, trace: &[u8]) {
        let (id, time) = (id(Event::Sampler as usize, at.cpu), nanoseconds(at.tsc));
        let mut fields = vec![id, ip, pair(at.pid, at.pid), time, at.cpu.into()];
        if let Some(callers) = callers {
            fields.extend([callers.len() as u64 + 2, CONTEXT_USER, ip]);
            fields.extend(callers);
        }
        fields.push(trace.len() as u64);
        self.record(RECORD_SAMPLE, MISC_USER, &[&words(&fields), trace].concat());
    }

    /// perf has read every ring once.
    pub fn finished_round(&mut self) {
        self.record(RECORD_FINISHED_ROUND, 0, &[]);
    }

    /// The whole file: header, IDs, attributes, records and features.
    pub fn finish(self) -> Vec<u8> {
        let (mut ids, mut attrs) = (Vec::new(), Vec::new());
        for (event, attr) in self.attrs.iter().enumerate() {
            let own: Vec<_> = (0..self.queues()).map(|queue| id(event, queue)).collect();
            attrs.extend(attr);
            attrs.extend(words(&[
                HEADER_BYTES + ids.len() as u64,
                8 * own.len() as u64,
            ]));
            ids.extend(words(&own));
        }
        let attrs_at = HEADER_BYTES + ids.len() as u64;
        let data_at = attrs_at + attrs.len() as u64;

        let mut index = vec![self.auxtrace_records.len() as u64];
        index.extend(
            self.auxtrace_records
                .iter()
                .flat_map(|at| [data_at + at, AUXTRACE_RECORD_BYTES]),
        );
        let mut features = vec![
            (
                FEATURE_ARCH,
                [&8u32.to_le_bytes()[..], &string(b"x86_64")].concat(),
            ),
            (FEATURE_NRCPUS, words(&[pair(CPUS, CPUS)])),
            (FEATURE_AUXTRACE, words(&index)),
        ];
        features.extend(self.features);
        let present = features.iter().map(|(bit, _)| 1 << bit).sum();

        let mut file = b"PERFILE2".to_vec();
        file.extend(words(&[
            HEADER_BYTES,
            ATTR_BYTES + 16,
            attrs_at,
            attrs.len() as u64,
        ]));
        file.extend(words(&[
            data_at,
            self.data.len() as u64,
            0,
            0,
            present,
            0,
            0,
            0,
        ]));
        file.extend([ids, attrs, self.data].concat());
        let mut feature_at = (file.len() + 16 * features.len()) as u64;
        for (_, feature) in &features {
            file.extend(words(&[feature_at, feature.len() as u64]));
            feature_at += feature.len() as u64;
        }
        file.extend(features.into_iter().flat_map(|(_, feature)| feature));
        file
    }
}

/// The sample ID of an event on one queue.
fn id(event: usize, queue: u32) -> u64 {
    100 * (event as u64 + 1) + u64::from(queue)
}
