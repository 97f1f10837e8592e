//! The user-only ETMv4 trace of an A64 program, which is valid ETE too.
//!
//! The unit does not speculate, and has no return stack. Its context IDs have 32 bits.

use fastrand::Rng;

use super::{Exit, Log};

/// Alignment Synchronization and Trace Info.
pub const SYNC: [u8; 15] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x01, 0x01, 0x00];
/// TRCIDR0, TRCIDR1, TRCIDR2 and TRCIDR8 of such a unit.
pub const ID_REGISTERS: [u32; 4] = [0x2800_0ea1, 0x4100_f403, 0x0000_0488, 0];

const TRACE_ON: u8 = 0x04;
const SYSTEM_CALL: u8 = 0x02;
const INTERRUPT: u8 = 0x0e;

/// The trace from a return to user space until the next exception.
///
/// It refers to no address before it, so any stay can follow any other.
pub struct Stay {
    /// Its packets, but for a context.
    pub bytes: Vec<u8>,
    /// The place for that, which is after the first address.
    pub context_at: usize,
}

impl Stay {
    /// Its packets, as those of `thread`.
    pub fn of(&self, thread: u32) -> Vec<u8> {
        let (start, rest) = self.bytes.split_at(self.context_at);
        [start, &[0x81, 0xb0], &thread.to_le_bytes(), rest].concat()
    }
}

/// Cuts `log` at each system call, and with an interrupt after about `bytes` of trace. Where
/// several packets would do, `seed` picks one.
pub fn stays(log: &Log, bytes: usize, seed: u64) -> Vec<Stay> {
    let (mut stays, mut random) = (Vec::new(), Rng::with_seed(seed));
    let mut open = None;
    for (block, next) in log.steps() {
        let unit = open.get_or_insert_with(|| Unit::start(block.start(), random.fork()));
        // Not before the first instruction of a block: perf would lose the branch that led there.
        if unit.bytes.len() >= bytes && block.addresses.len() > 1 {
            let at = block.addresses[random.usize(1..block.addresses.len())];
            let interrupted = std::mem::replace(unit, Unit::start(at, random.fork()));
            stays.push(interrupted.end(INTERRUPT, at));
        }
        match block.exit {
            Exit::Fall => {}
            Exit::Conditional(_) | Exit::Jump(_) | Exit::Call(_) => {
                unit.atoms.push(block.taken(next));
            }
            Exit::IndirectJump | Exit::IndirectCall | Exit::Return => {
                unit.atoms.push(true);
                unit.address(next);
            }
            Exit::Syscall => stays.extend(open.take().map(|it| it.end(SYSTEM_CALL, block.end))),
        }
    }
    stays.extend(open.map(|unit| unit.end(INTERRUPT, log.next)));
    stays
}

struct Unit {
    bytes: Vec<u8>,
    context_at: usize,
    /// Those that are not yet in a packet, oldest first.
    atoms: Vec<bool>,
    /// The last three addresses, newest first.
    history: Vec<u64>,
    random: Rng,
}

impl Unit {
    fn start(address: u64, random: Rng) -> Self {
        let mut unit = Self {
            bytes: vec![TRACE_ON],
            context_at: 0,
            atoms: Vec::new(),
            history: Vec::new(),
            random,
        };
        unit.address(address);
        unit.context_at = unit.bytes.len();
        unit
    }

    fn end(mut self, exception: u8, return_address: u64) -> Stay {
        self.flush();
        self.bytes.extend([0x06, exception << 1 | 1]);
        self.address(return_address);
        Stay {
            bytes: self.bytes,
            context_at: self.context_at,
        }
    }

    fn address(&mut self, address: u64) {
        self.flush();
        let mut long = address.to_le_bytes();
        (long[0], long[1]) = ((address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f);
        let shares = |bits: u32| {
            self.history
                .first()
                .is_some_and(|last| (last ^ address) >> bits == 0)
        };
        let same = self.history.iter().position(|&old| old == address);
        let forms = [
            same.map(|age| vec![0x90 + age as u8]),
            shares(9).then(|| vec![0x95, long[0]]),
            shares(17).then(|| vec![0x95, long[0] | 0x80, (address >> 9) as u8]),
            shares(32).then(|| [&[0x9a], &long[..4]].concat()),
            Some([&[0x9d], &long[..]].concat()),
        ];
        self.put(forms.into_iter().flatten().collect());
        self.history.insert(0, address);
        self.history.truncate(3);
    }

    fn flush(&mut self) {
        let atoms: String = (self.atoms.drain(..))
            .map(|it| if it { 'E' } else { 'N' })
            .collect();
        let mut rest = &atoms[..];
        while !rest.is_empty() {
            let mut forms = Vec::new();
            let run = rest
                .bytes()
                .take(23)
                .take_while(|&atom| atom == b'E')
                .count();
            // Format 6 has three E or more, and then any atom.
            let run = run.min(rest.len() - 1);
            if run >= 3 {
                let ends_in_n = u8::from(rest.as_bytes()[run] == b'N');
                forms.push((0xc0 | ends_in_n << 5 | (run - 3) as u8, run + 1));
            }
            let fixed = [
                (0xf5, "NEEEE"),
                (0xd5, "NNNNN"),
                (0xd6, "NENEN"),
                (0xd7, "ENENE"),
                (0xdc, "NEEE"),
                (0xdd, "NNNN"),
                (0xde, "NENE"),
                (0xdf, "ENEN"),
            ];
            let fixed = fixed.iter().filter(|(_, atoms)| rest.starts_with(atoms));
            forms.extend(fixed.map(|(header, atoms)| (*header, atoms.len())));
            for (header, count) in [(0xf8, 3), (0xd8, 2), (0xf6, 1)] {
                if let Some(atoms) = rest.get(..count) {
                    let bits = atoms
                        .bytes()
                        .rfold(0, |bits, it| bits << 1 | u8::from(it == b'E'));
                    forms.push((header | bits, count));
                }
            }
            let (header, count) = self.pick(forms);
            self.bytes.push(header);
            rest = &rest[count..];
        }
    }

    fn put(&mut self, forms: Vec<Vec<u8>>) {
        let packet = self.pick(forms);
        self.bytes.extend(packet);
    }

    /// Mostly the first, which is the densest.
    fn pick<T>(&mut self, mut forms: Vec<T>) -> T {
        let any = self.random.usize(..forms.len());
        forms.swap_remove(if self.random.u8(..4) == 0 { any } else { 0 })
    }
}
