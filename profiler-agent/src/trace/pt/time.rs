//! Arithmetic on the 56 bits of time that a TSC packet holds.

/// Returns the 64-bit time nearest to `near` whose low 56 bits are `tsc`.
pub fn widen_tsc(tsc: u64, near: u64) -> u64 {
    near.wrapping_add_signed(ticks_between(near, tsc))
}

/// The ticks from one time to another, by their low 56 bits, which may have wrapped.
pub(super) fn ticks_between(from: u64, to: u64) -> i64 {
    (to.wrapping_sub(from) << 8) as i64 >> 8
}
