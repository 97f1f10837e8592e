//! What `--label` and `--exclude` say of each cgroup, in an array of words that the agent maps.
//!
//! The array starts with the IDs that the filter asks for. The rest is a cache, in which an ID has a
//! few places. An entry is one word, so it is never seen half written.

/// What becomes of a cgroup's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Too little is known of it, so they stay out.
    Unidentified,
    /// They are in the scope.
    Keep,
    /// No `--label` matches.
    OtherLabel,
    /// An `--exclude` matches.
    Excluded,
}

/// The words for requests.
pub const REQUESTS: u32 = 256;
const WAYS: usize = 4;
const SETS: u32 = 4096;
/// The size of the array.
pub const WORDS: u32 = REQUESTS + SETS * WAYS as u32;

/// IDs rise in even steps, which must not end up in a few sets.
#[inline(always)]
fn hash(id: u64) -> u32 {
    (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as u32
}

/// The word in which the filter asks for `id`. A request that is overwritten is made again.
#[inline(always)]
pub fn request(id: u64) -> u32 {
    hash(id) % REQUESTS
}

/// The words that may hold the entry for `id`.
#[inline(always)]
pub fn places(id: u64) -> [u32; WAYS] {
    let first = REQUESTS + hash(id) % SETS * WAYS as u32;
    [first, first + 1, first + 2, first + 3]
}

/// The word that gives `verdict` for `id`.
pub fn entry(id: u64, verdict: Verdict) -> u64 {
    id << 2 | verdict as u64
}

/// The cgroup of an entry, or 0.
#[inline(always)]
pub fn id(entry: u64) -> u64 {
    entry >> 2
}

/// The verdict for `cgroup` in the array that `word` reads.
#[inline(always)]
pub fn look_up(cgroup: u64, word: impl Fn(u32) -> u64) -> Verdict {
    let first = places(cgroup)[0];
    let mut entries = (0..WAYS as u32).map(|way| word(first + way));
    match entries.find(|&entry| id(entry) == cgroup).unwrap_or(0) & 3 {
        1 => Verdict::Keep,
        2 => Verdict::OtherLabel,
        3 => Verdict::Excluded,
        _ => Verdict::Unidentified,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_verdict_in_each_place_and_no_other() {
        for verdict in [Verdict::Keep, Verdict::OtherLabel, Verdict::Excluded] {
            for cgroup in (1..50_000).step_by(37) {
                for place in places(cgroup) {
                    assert!((REQUESTS..WORDS).contains(&place));
                    let word = |index| u64::from(index == place) * entry(cgroup, verdict);
                    assert_eq!(look_up(cgroup, word), verdict);
                }
                let other = |_| entry(cgroup + 1, verdict);
                assert_eq!(look_up(cgroup, other), Verdict::Unidentified);
            }
        }
    }
}
