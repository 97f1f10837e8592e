//! Writes recordings in every form, from the format's description and with none of the agent's code.

use fastrand::Rng;

pub const IP: u64 = 1;
pub const TID: u64 = 1 << 1;
pub const TIME: u64 = 1 << 2;
pub const ADDR: u64 = 1 << 3;
pub const READ: u64 = 1 << 4;
pub const CALLCHAIN: u64 = 1 << 5;
pub const ID: u64 = 1 << 6;
pub const CPU: u64 = 1 << 7;
pub const PERIOD: u64 = 1 << 8;
pub const STREAM_ID: u64 = 1 << 9;
pub const RAW: u64 = 1 << 10;
pub const BRANCH_STACK: u64 = 1 << 11;
pub const REGS_USER: u64 = 1 << 12;
pub const STACK_USER: u64 = 1 << 13;
pub const WEIGHT: u64 = 1 << 14;
pub const DATA_SRC: u64 = 1 << 15;
pub const IDENTIFIER: u64 = 1 << 16;
pub const TRANSACTION: u64 = 1 << 17;
pub const REGS_INTR: u64 = 1 << 18;
pub const PHYS_ADDR: u64 = 1 << 19;
pub const AUX: u64 = 1 << 20;
pub const CGROUP: u64 = 1 << 21;
pub const DATA_PAGE_SIZE: u64 = 1 << 22;
pub const CODE_PAGE_SIZE: u64 = 1 << 23;
pub const WEIGHT_STRUCT: u64 = 1 << 24;

/// The order of `perf_output_sample`.
pub const FIELDS: [u64; 25] = [
    IDENTIFIER,
    IP,
    TID,
    TIME,
    ADDR,
    ID,
    STREAM_ID,
    CPU,
    PERIOD,
    READ,
    CALLCHAIN,
    RAW,
    BRANCH_STACK,
    REGS_USER,
    STACK_USER,
    WEIGHT,
    WEIGHT_STRUCT,
    DATA_SRC,
    TRANSACTION,
    REGS_INTR,
    PHYS_ADDR,
    CGROUP,
    DATA_PAGE_SIZE,
    CODE_PAGE_SIZE,
    AUX,
];

pub const HW_INDEX: u64 = 1 << 17;
pub const BRANCH_COUNTERS: u64 = 1 << 19;
pub const SAMPLE_ID_ALL: u64 = 1 << 18;
pub const X86_64_REGISTERS: u64 = 0xff_0fff;
pub const IN_KERNEL: u64 = -128i64 as u64;
pub const IN_USER: u64 = -512i64 as u64;

/// Bytes in either order.
#[derive(Clone, Default)]
pub struct Out {
    pub bytes: Vec<u8>,
    pub is_big: bool,
}

impl Out {
    pub fn numbers(&mut self, width: usize, values: &[u64]) -> &mut Self {
        for value in values {
            match self.is_big {
                true => self.bytes.extend(&value.to_be_bytes()[8 - width..]),
                false => self.bytes.extend(&value.to_le_bytes()[..width]),
            }
        }
        self
    }

    pub fn words(&mut self, values: &[u64]) -> &mut Self {
        self.numbers(8, values)
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend(bytes);
        self
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.raw(text.as_bytes()).raw(&[0; 8][text.len() % 8..])
    }

    /// A word of C bit fields with these widths, given as a little-endian compiler packs them.
    fn bit_fields(&mut self, value: u64, widths: &[u32]) -> &mut Self {
        let (mut from_top, mut offset) = (0, 0);
        for width in widths {
            from_top |= (value >> offset & ((1 << width) - 1)) << (64 - offset - width);
            offset += width;
        }
        self.words(&[if self.is_big { from_top } else { value }])
    }

    pub fn record(&mut self, kind: u64, misc: u64, body: impl FnOnce(&mut Self) -> &mut Self) {
        let mut inner = self.empty();
        let body = &body(&mut inner).bytes;
        self.numbers(4, &[kind])
            .numbers(2, &[misc, 8 + body.len() as u64])
            .raw(body);
    }

    pub fn empty(&self) -> Self {
        Self {
            bytes: Vec::new(),
            is_big: self.is_big,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub name: &'static str,
    pub id: u64,
    pub config: (u64, u64),
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_type: u64,
    pub flags: u64,
    pub registers: u64,
    pub attr_size: usize,
    /// What fills the attr beyond the 144 bytes that are known.
    pub newer_settings: u8,
}

impl Default for Event {
    fn default() -> Self {
        Self {
            name: "main",
            id: 7,
            config: (0, 0),
            sample_type: IDENTIFIER | IP | TID | TIME | CPU | PERIOD | CALLCHAIN,
            read_format: 4,
            branch_type: 0,
            flags: SAMPLE_ID_ALL,
            registers: X86_64_REGISTERS,
            attr_size: 128,
            newer_settings: 0,
        }
    }
}

impl Event {
    pub const PERIOD: u64 = 1000;

    fn attr<'a>(&self, out: &'a mut Out) -> &'a mut Out {
        let end = out.bytes.len() + self.attr_size;
        out.numbers(4, &[self.config.0, self.attr_size as u64])
            .words(&[
                self.config.1,
                Self::PERIOD,
                self.sample_type,
                self.read_format,
            ])
            .bit_fields(self.flags, &[1; 64])
            .words(&[
                0,
                0,
                0,
                self.branch_type,
                self.registers,
                0,
                0b1011,
                0,
                0,
                0,
                0,
                0,
            ]);
        out.bytes.resize(end, self.newer_settings);
        out
    }

    pub fn field(&self, out: &mut Out, field: u64, sample: &Sample) {
        const FILLER: u64 = 0xdead_0000_beef;
        let filler = |count: usize| vec![FILLER; count];
        let reads = |bits: u64| filler((self.read_format & bits).count_ones() as usize);
        match field {
            IDENTIFIER | ID => out.words(&[self.id]),
            IP => out.words(&[sample.ip]),
            TID => out.numbers(4, &[sample.pid, sample.tid]),
            TIME => out.words(&[sample.time]),
            CPU => out.numbers(4, &[sample.cpu, 0]),
            PERIOD => out.words(&[sample.period]),
            READ => {
                let id = |id| Vec::from_iter((self.read_format & 4 != 0).then_some(id));
                if self.read_format & 8 == 0 {
                    out.words(&[0])
                        .words(&reads(3))
                        .words(&id(self.id))
                        .words(&reads(16))
                } else {
                    out.words(&[sample.counters.len() as u64]).words(&reads(3));
                    sample.counters.iter().fold(out, |out, &(member, value)| {
                        out.words(&[value]).words(&id(member)).words(&reads(16))
                    })
                }
            }
            CALLCHAIN => out.words(&[sample.chain.len() as u64]).words(&sample.chain),
            RAW => out.numbers(4, &[sample.raw.len() as u64]).raw(&sample.raw),
            BRANCH_STACK => {
                let count = sample.branches.len();
                out.words(&[count as u64])
                    .words(self.hardware_index(sample).as_slice());
                for &[from, to, flags] in &sample.branches {
                    out.words(&[from, to])
                        .bit_fields(flags, &[1, 1, 1, 1, 16, 4, 2, 4, 3, 31]);
                }
                let has_counters = self.branch_type & BRANCH_COUNTERS != 0;
                out.words(&filler(count * usize::from(has_counters)))
            }
            REGS_USER | REGS_INTR if sample.stack.is_empty() => out.words(&[0]),
            REGS_USER => out
                .words(&[2])
                .words(&vec![sample.ip; self.registers.count_ones() as usize]),
            REGS_INTR => out.words(&[2]).words(&filler(3)),
            STACK_USER if sample.stack.is_empty() => out.words(&[0]),
            STACK_USER => {
                let size = sample.stack.len() as u64;
                out.words(&[size + 8])
                    .raw(&sample.stack)
                    .words(&[FILLER, size])
            }
            AUX => out.words(&[sample.aux.len() as u64]).raw(&sample.aux),
            _ => out.words(&[FILLER]),
        };
    }

    pub fn hardware_index(&self, sample: &Sample) -> Option<u64> {
        sample
            .hardware_index
            .filter(|_| self.branch_type & HW_INDEX != 0)
    }

    pub fn sample(&self, out: &mut Out, sample: &Sample) {
        out.record(9, if sample.ip >> 63 == 1 { 1 } else { 2 }, |out| {
            let fields = FIELDS
                .into_iter()
                .filter(|field| self.sample_type & field != 0);
            fields.for_each(|field| self.field(out, field, sample));
            out
        });
    }

    /// Any other record of the kernel, with the task, time and CPU of `at` in its trailer.
    pub fn record(
        &self,
        out: &mut Out,
        (kind, misc): (u64, u64),
        at: &Sample,
        body: impl FnOnce(&mut Out) -> &mut Out,
    ) {
        out.record(kind, misc, |out| {
            let out = body(out);
            for field in [TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER] {
                if self.flags & SAMPLE_ID_ALL != 0 && self.sample_type & field != 0 {
                    self.field(out, field, at);
                }
            }
            out
        });
    }

    pub fn comm(&self, out: &mut Out, at: &Sample, name: &str) {
        self.record(out, (3, 0), at, |out| {
            out.numbers(4, &[at.pid, at.tid]).text(name)
        });
    }
}

/// A value for every field, of which an event writes some.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub ip: u64,
    pub pid: u64,
    pub tid: u64,
    pub time: u64,
    pub cpu: u64,
    pub period: u64,
    pub counters: Vec<(u64, u64)>,
    pub chain: Vec<u64>,
    pub raw: Vec<u8>,
    pub branches: Vec<[u64; 3]>,
    pub hardware_index: Option<u64>,
    pub stack: Vec<u8>,
    pub aux: Vec<u8>,
}

impl Sample {
    pub fn at(time: u64) -> Self {
        Self {
            ip: 0x1000,
            pid: 5,
            tid: 6,
            time,
            period: 1,
            ..Self::default()
        }
    }

    /// One in user space.
    pub fn random(random: &mut Rng, time: u64) -> Self {
        let mut words =
            |most| Vec::from_iter((0..random.usize(..=most)).map(|_| random.u64(0x1000..1 << 47)));
        let bytes = |words: Vec<u64>| bytemuck::cast_slice(&words).to_vec();
        let (callers, members, branches) = (words(3), words(2), words(3));
        let (raw, stack, aux) = (bytes(words(2)), bytes(words(2)), bytes(words(2)));
        let ip = random.u64(0x1000..1 << 47);
        Self {
            ip,
            pid: random.u64(1..1 << 22),
            tid: random.u64(1..1 << 22),
            time,
            cpu: random.u64(..256),
            period: random.u64(1..1 << 40),
            counters: members.into_iter().map(|id| (id, 0)).collect(),
            chain: [vec![IN_USER, ip], callers].concat(),
            raw: [raw, vec![1, 2, 3, 4]].concat(),
            hardware_index: (!branches.is_empty() || random.bool()).then(|| random.u64(8..32)),
            branches: branches
                .into_iter()
                .map(|from| [from, from ^ 0xff0, random.u64(..1 << 20)])
                .collect(),
            stack,
            aux,
        }
    }
}

#[derive(Clone, Default)]
pub struct Recording {
    pub events: Vec<Event>,
    pub records: Out,
    pub arch: Option<&'static str>,
    /// Whether its feature bitmap is made of 32-bit words.
    pub is_32_bit: bool,
}

impl Recording {
    pub const BUILD_ID: [u8; 20] = *b"twenty bytes of hash";

    pub fn of(events: &[Event]) -> Self {
        Self {
            events: events.to_vec(),
            arch: Some("x86_64"),
            ..Self::default()
        }
    }

    /// Cuts one zstd stream into records of `kind`, of up to `most` bytes, wherever that falls.
    pub fn compressed(mut self, kind: u64, most: usize, random: &mut Rng) -> Self {
        let plain = std::mem::take(&mut self.records.bytes);
        let (first, second) = plain.split_at(random.usize(..=plain.len()));
        let frames = [first, second]
            .map(|frame| zstd::encode_all(frame, 1).unwrap())
            .concat();
        let mut rest = &frames[..];
        while !rest.is_empty() {
            let piece = rest
                .split_off(..random.usize(1..=most).min(rest.len()))
                .unwrap();
            self.records.record(kind, 0, |out| match kind {
                81 => out.raw(piece),
                _ => out
                    .words(&[piece.len() as u64])
                    .raw(piece)
                    .raw(&[0; 7][..piece.len().wrapping_neg() % 8]),
            });
        }
        self
    }

    fn features(&self) -> Vec<(u64, Out)> {
        let string = |out: &mut Out, text: &str| {
            _ = out.numbers(4, &[text.len() as u64 / 8 * 8 + 8]).text(text)
        };
        let [mut build_ids, mut host, mut arch, mut names] = [(); 4].map(|()| self.records.empty());
        build_ids.record(0, 2, |out| {
            out.numbers(4, &[0])
                .raw(&Self::BUILD_ID)
                .raw(&[0; 4])
                .text("/bin/a")
        });
        string(&mut host, "host");
        string(&mut arch, self.arch.unwrap_or_default());
        names.numbers(
            4,
            &[self.events.len() as u64, self.events[0].attr_size as u64],
        );
        for event in &self.events {
            string(event.attr(&mut names).numbers(4, &[1]), event.name);
            names.words(&[event.id]);
        }
        let mut features = vec![(2, build_ids), (3, host), (6, arch), (12, names)];
        features.retain(|(feature, _)| *feature != 6 || self.arch.is_some());
        features
    }

    fn start(&self, header_size: u64) -> Out {
        let mut out = self.records.empty();
        out.words(&[u64::from_le_bytes(*b"PERFILE2"), header_size]);
        out
    }

    /// With the features first, as perf 4.14 has them.
    pub fn pipe(&self) -> Vec<u8> {
        let mut out = self.start(16);
        for (feature, section) in &self.features()[1..] {
            out.record(80, 0, |out| out.words(&[*feature]).raw(&section.bytes));
        }
        for event in &self.events {
            out.record(64, 0, |out| event.attr(out).words(&[event.id]));
        }
        [out.bytes, self.records.bytes.clone()].concat()
    }

    pub fn file(&self) -> Vec<u8> {
        let (mut out, features) = (self.start(104), self.features());
        let (count, entry) = (
            self.events.len() as u64,
            self.events[0].attr_size as u64 + 16,
        );
        let (attrs, size) = (104 + 8 * count, self.records.bytes.len() as u64);
        let data = attrs + count * entry;
        let bits = features.iter().map(|(feature, _)| 1 << feature).sum();
        out.words(&[entry, attrs, count * entry, data, size, 0, 0]);
        match self.is_32_bit {
            true => out.numbers(4, &[bits, 0]),
            false => out.words(&[bits]),
        };
        out.words(&[0; 3])
            .words(&Vec::from_iter(self.events.iter().map(|event| event.id)));
        for (event, ids) in self.events.iter().zip((104..).step_by(8)) {
            event.attr(&mut out).words(&[ids, 8]);
        }
        out.raw(&self.records.bytes);
        let mut offset = data + size + 16 * features.len() as u64;
        for (_, section) in &features {
            out.words(&[offset, section.bytes.len() as u64]);
            offset += section.bytes.len() as u64;
        }
        features
            .iter()
            .for_each(|(_, section)| _ = out.raw(&section.bytes));
        out.bytes
    }
}
