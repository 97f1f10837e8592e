//! Where the fields of a `PERF_RECORD_SAMPLE` are.
//!
//! The order is that of `perf_output_sample` in kernel/events/core.c. The comment in
//! `linux/perf_event.h` had another for years.

use perf_event_open_sys::bindings as abi;

use super::{Address, BranchStack, ByteOrder, Cursor, Layout, Malformed};

impl Layout {
    // Each limit names the last bit that is handled here, so new bindings cannot raise it.
    const SAMPLE_TYPE_END: u32 = abi::PERF_SAMPLE_WEIGHT_STRUCT << 1;
    const READ_FORMAT_END: u32 = abi::PERF_FORMAT_LOST << 1;
    const BRANCH_TYPE_END: u32 = abi::PERF_SAMPLE_BRANCH_COUNTERS << 1;

    /// The field of `perf_event_attr`, and its bits, that may move a sample's fields in an unknown way.
    pub fn unknown_bits(&self) -> Option<(&'static str, u64)> {
        let beyond = |name, bits: u64, end: u32, matters: bool| {
            Some((name, bits & !(u64::from(end) - 1))).filter(|&(_, bits)| matters && bits != 0)
        };
        let (reads, has_branches) = (
            self.has(abi::PERF_SAMPLE_READ),
            self.has(abi::PERF_SAMPLE_BRANCH_STACK),
        );
        beyond("sample_type", self.sample_type, Self::SAMPLE_TYPE_END, true)
            .or(beyond(
                "read_format",
                self.read_format,
                Self::READ_FORMAT_END,
                reads,
            ))
            .or(beyond(
                "branch_sample_type",
                self.branch_sample_type,
                Self::BRANCH_TYPE_END,
                has_branches,
            ))
    }

    fn reads(&self, bits: u32) -> u64 {
        (self.read_format & u64::from(bits)).count_ones().into()
    }
}

/// The fields that are used, in place. One that the layout lacks is empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fields<'a> {
    pub ip: &'a [Address],
    pub task: &'a [[u8; 8]],
    pub time: &'a [[u8; 8]],
    pub cpu: &'a [[u8; 8]],
    pub period: &'a [[u8; 8]],
    /// `PERF_SAMPLE_READ`, after the size of the group.
    read: &'a [[u8; 8]],
    pub callchain: &'a [Address],
    pub raw: &'a [u8],
    pub branch_stack: BranchStack<'a>,
    /// A `PERF_SAMPLE_REGS_ABI_*`, and the values.
    pub user_registers: (u64, &'a [Address]),
    pub user_stack: &'a [u8],
    pub aux: &'a [u8],
    /// Whether the record ends where its fields do.
    pub fill_record: bool,
}

impl<'a> Fields<'a> {
    /// A branch stack has two parts that its event does not settle, so the record's size must. An
    /// empty one lacks its index if the driver gave none, and counters follow the entries if any
    /// event of the group asked for them (`intel_pmu_lbr_save_brstack`).
    #[inline]
    pub fn locate(body: &'a [u8], layout: &Layout, order: ByteOrder) -> Result<Self, Malformed> {
        let stated = Self::walk(body, layout, order, false);
        let fits = |fields: &Result<Self, _>| fields.is_ok_and(|fields| fields.fill_record);
        if fits(&stated) || !layout.has(abi::PERF_SAMPLE_BRANCH_STACK) {
            return stated;
        }
        Some(Self::walk(body, layout, order, true))
            .filter(fits)
            .unwrap_or(stated)
    }

    /// The ID and the value of each counter that was read. Without IDs there are none.
    pub fn counters(&self, layout: &Layout) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        let times = layout.reads(TIMES) as usize;
        let (skipped, id) = match layout.reads(abi::PERF_FORMAT_GROUP) {
            0 => (0, 1 + times),
            _ => (times, 1),
        };
        let values = self
            .read
            .get(skipped..)
            .filter(|_| layout.reads(abi::PERF_FORMAT_ID) != 0);
        values
            .unwrap_or_default()
            .chunks_exact(id + 1 + layout.reads(abi::PERF_FORMAT_LOST) as usize)
            .map(move |words| (u64::from_le_bytes(words[id]), u64::from_le_bytes(words[0])))
    }

    #[inline]
    fn walk(
        body: &'a [u8],
        layout: &Layout,
        order: ByteOrder,
        branches_differ: bool,
    ) -> Result<Self, Malformed> {
        let mut walk = Walk {
            rest: Cursor(body),
            layout,
            order,
        };
        walk.words(abi::PERF_SAMPLE_IDENTIFIER)?;
        let ip = walk.words(abi::PERF_SAMPLE_IP)?;
        let task = walk.words(abi::PERF_SAMPLE_TID)?;
        let time = walk.words(abi::PERF_SAMPLE_TIME)?;
        walk.words(abi::PERF_SAMPLE_ADDR | abi::PERF_SAMPLE_ID | abi::PERF_SAMPLE_STREAM_ID)?;
        let cpu = walk.words(abi::PERF_SAMPLE_CPU)?;
        let period = walk.words(abi::PERF_SAMPLE_PERIOD)?;
        let read = walk.read()?;
        let depth = walk.number(abi::PERF_SAMPLE_CALLCHAIN)?;
        let callchain = walk.rest.words(depth)?;
        let raw = walk.raw()?;
        let branch_stack = walk.branch_stack(branches_differ)?;
        let user_registers = walk.registers(abi::PERF_SAMPLE_REGS_USER, layout.regs_user)?;
        let user_stack = walk.user_stack()?;
        // The two kinds of weight are one field.
        walk.number(abi::PERF_SAMPLE_WEIGHT | abi::PERF_SAMPLE_WEIGHT_STRUCT)?;
        walk.words(abi::PERF_SAMPLE_DATA_SRC | abi::PERF_SAMPLE_TRANSACTION)?;
        walk.registers(abi::PERF_SAMPLE_REGS_INTR, layout.regs_intr)?;
        walk.words(abi::PERF_SAMPLE_PHYS_ADDR | abi::PERF_SAMPLE_CGROUP)?;
        walk.words(abi::PERF_SAMPLE_DATA_PAGE_SIZE | abi::PERF_SAMPLE_CODE_PAGE_SIZE)?;
        let aux_size = walk.number(abi::PERF_SAMPLE_AUX)?;
        let aux = walk.rest.bytes(aux_size)?;
        Ok(Self {
            ip,
            task,
            time,
            cpu,
            period,
            read,
            callchain,
            raw,
            branch_stack,
            user_registers,
            user_stack,
            aux,
            fill_record: walk.rest.0.len() < 8,
        })
    }
}

const TIMES: u32 = abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING;

struct Walk<'a, 'l> {
    rest: Cursor<'a>,
    layout: &'l Layout,
    order: ByteOrder,
}

impl<'a> Walk<'a, '_> {
    /// A word for each of `fields` that the layout has.
    #[inline]
    fn words(&mut self, fields: u32) -> Result<&'a [[u8; 8]], Malformed> {
        self.rest.words(self.layout.count(fields))
    }

    /// The word that `field` begins with, or 0.
    #[inline]
    fn number(&mut self, field: u32) -> Result<u64, Malformed> {
        match self.layout.has(field) {
            true => self.order.u64(&mut self.rest),
            false => Ok(0),
        }
    }

    fn read(&mut self) -> Result<&'a [[u8; 8]], Malformed> {
        let layout = self.layout;
        if !layout.has(abi::PERF_SAMPLE_READ) {
            return Ok(&[]);
        }
        let members = match layout.reads(abi::PERF_FORMAT_GROUP) {
            0 => 1,
            _ => self.order.u64(&mut self.rest)?,
        };
        let each = 1 + layout.reads(abi::PERF_FORMAT_ID | abi::PERF_FORMAT_LOST);
        self.rest.words(
            members
                .saturating_mul(each)
                .saturating_add(layout.reads(TIMES)),
        )
    }

    fn raw(&mut self) -> Result<&'a [u8], Malformed> {
        let size = match self.layout.has(abi::PERF_SAMPLE_RAW) {
            true => self.order.u32(&mut self.rest)?,
            false => 0,
        };
        self.rest.bytes(size.into())
    }

    fn branch_stack(&mut self, differs: bool) -> Result<BranchStack<'a>, Malformed> {
        let is_present = self.layout.has(abi::PERF_SAMPLE_BRANCH_STACK);
        let asks = |bit: u32| is_present && self.layout.branch_sample_type & u64::from(bit) != 0;
        let (asks_index, asks_counters) = (
            asks(abi::PERF_SAMPLE_BRANCH_HW_INDEX),
            asks(abi::PERF_SAMPLE_BRANCH_COUNTERS),
        );
        let count = self.number(abi::PERF_SAMPLE_BRANCH_STACK)?;
        let hardware_index = (asks_index && (count != 0 || !differs))
            .then(|| self.order.u64(&mut self.rest))
            .transpose()?;
        let entries = self.rest.words(count.saturating_mul(3))?.as_chunks().0;
        self.rest
            .words(if asks_counters != differs { count } else { 0 })?;
        Ok(BranchStack {
            entries,
            hardware_index,
            unbroken_since: None,
        })
    }

    fn registers(&mut self, field: u32, mask: u64) -> Result<(u64, &'a [Address]), Malformed> {
        match self.number(field)? {
            // There were none to take.
            0 => Ok((0, &[])),
            abi @ (1 | 2) => Ok((abi, self.rest.words(mask.count_ones().into())?)),
            _ => Err(Malformed::UnknownLayout),
        }
    }

    /// The size that was filled follows the room for it, unless there is no room.
    fn user_stack(&mut self) -> Result<&'a [u8], Malformed> {
        match self.number(abi::PERF_SAMPLE_STACK_USER)? {
            0 => Ok(&[]),
            room => Cursor(self.rest.bytes(room)?).bytes(self.order.u64(&mut self.rest)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_that_the_bindings_define_is_handled() {
        assert_eq!(Layout::SAMPLE_TYPE_END, abi::PERF_SAMPLE_MAX);
        assert_eq!(Layout::READ_FORMAT_END, abi::PERF_FORMAT_MAX);
        assert_eq!(Layout::BRANCH_TYPE_END, abi::PERF_SAMPLE_BRANCH_MAX);
    }
}
