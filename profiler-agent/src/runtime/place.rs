//! Puts a runtime's frames in the place of the native frames that run them.

use profiler_ebpf::runtime::Frame;

/// A loop that is only starting or ending has no frames, and at most this many native ones under it.
const MAX_CALLS_FROM_PROLOGUE: usize = 1;

/// What a native frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Native {
    /// The interpreter's loop, which runs a group of frames.
    Loop,
    /// Code outside any file.
    Generated,
    Other,
}

/// A frame of a mixed stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place<T> {
    /// The native frame with this index.
    Native(usize),
    /// One of the runtime.
    Runtime(T),
}

/// Whether the runtime should have had frames for this stack.
pub fn has_running_loop(natives: &[Native]) -> bool {
    let callers = natives.get(MAX_CALLS_FROM_PROLOGUE + 1..);
    callers.is_some_and(|callers| callers.contains(&Native::Loop))
}

/// Both stacks are leaf first. `is_whole` says that `natives` reach their root, and `is_cut` that
/// `frames` do not. Returns `None` if no frame has a place.
pub fn place(
    natives: &[Native],
    is_whole: bool,
    frames: &[Frame],
    is_cut: bool,
) -> Option<Vec<Place<Frame>>> {
    let mut groups = frames
        .split_inclusive(|frame| frame.is_entry != 0)
        .peekable();
    let mut loops = natives
        .iter()
        .filter(|&&native| native == Native::Loop)
        .count();
    let mut has_spare_loop = is_whole && !is_cut && loops > groups.clone().count();
    let mut places = Vec::with_capacity(natives.len() + frames.len());
    let add = |places: &mut Vec<_>, group: &[Frame]| {
        let named = group.iter().filter(|frame| frame.key != 0);
        places.extend(named.map(|&frame| Place::Runtime(frame)));
    };
    for (index, &native) in natives.iter().enumerate() {
        let before = places.len();
        if native == Native::Loop {
            loops -= 1;
            if !(std::mem::take(&mut has_spare_loop) && index <= MAX_CALLS_FROM_PROLOGUE) {
                // Frames may be linked in without a loop of their own, as when a generator is closed.
                let count = if loops == 0 && is_whole {
                    usize::MAX
                } else {
                    1
                };
                groups
                    .by_ref()
                    .take(count)
                    .for_each(|group| add(&mut places, group));
            }
        }
        // What calls a loop from outside any file is there to give it a name, as under `-X perf`.
        let follows_loop = index != 0 && natives[index - 1] == Native::Loop;
        if places.len() == before && !(native == Native::Generated && follows_loop) {
            places.push(Place::Native(index));
        }
        if is_cut && groups.peek().is_none() {
            break;
        }
    }
    if !is_whole {
        groups.for_each(|group| add(&mut places, group));
    }
    let has_frames = places
        .iter()
        .any(|place| matches!(place, Place::Runtime(_)));
    has_frames.then_some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Natives are `L`oop, `G`enerated and `.`. A capital frame is an entry, and `|` only marks one.
    fn mixed(natives: &str, is_whole: bool, frames: &str, is_cut: bool) -> Option<String> {
        let kind = |native| match native {
            b'L' => Native::Loop,
            b'G' => Native::Generated,
            _ => Native::Other,
        };
        let frame = |name: u8| Frame {
            key: if name == b'|' {
                0
            } else {
                name.to_ascii_lowercase().into()
            },
            position: 0,
            is_entry: (!name.is_ascii_lowercase()).into(),
        };
        let kinds = Vec::from_iter(natives.bytes().map(kind));
        let frames = Vec::from_iter(frames.bytes().map(frame));
        let letter = |place| match place {
            Place::Native(index) => char::from(natives.as_bytes()[index]),
            Place::Runtime(Frame { key, .. }) => char::from(key as u8),
        };
        Some(
            place(&kinds, is_whole, &frames, is_cut)?
                .into_iter()
                .map(letter)
                .collect(),
        )
    }

    #[test]
    fn groups_take_the_place_of_loops() {
        for (natives, is_whole, frames, is_cut, expected) in [
            (".L.L.", true, "aBcD", false, ".ab.cd."),
            (".L.L.", true, "ab|c|", false, ".ab.c."),
            // The innermost loop has yet to link its frame, or has no more.
            ("L.L.", true, "A", false, "L.a."),
            ("...L.L.", true, "|a|", false, "...L.a."),
            // A greenlet has its own frames, on top of its parent's native stack.
            ("..L.L.", true, "aB", false, "..ab.L."),
            ("LG.LG.", true, "AB", false, "a.b."),
            ("GL.", true, "A", false, "Ga."),
            (".L.", true, "ABC", false, ".abc."),
            (".L.", false, "ABC", false, ".a.bc"),
            ("..", false, "aB", false, "..ab"),
            (".L.L..", true, "Abc", true, ".a.bc"),
        ] {
            let mixed = mixed(natives, is_whole, frames, is_cut);
            assert_eq!(mixed.as_deref(), Some(expected), "{natives} {frames}");
        }
        assert_eq!(mixed("...", true, "A", false), None);
        assert_eq!(mixed("..L.", true, "", false), None);
    }

    #[test]
    fn frames_keep_their_order_and_none_is_lost() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let mut word = |letters: &str| -> String {
                (0..random.usize(..9))
                    .filter_map(|_| {
                        random
                            .choice(letters.as_bytes())
                            .map(|&letter| char::from(letter))
                    })
                    .collect()
            };
            let (natives, frames) = (word("LLG.") + "..L.", word("abcAB|") + "Z");
            let mixed = mixed(&natives, random.bool(), &frames, random.bool()).unwrap();
            let kept = mixed.replace(['L', 'G', '.'], "");
            assert_eq!(kept, frames.replace('|', "").to_lowercase(), "{natives}");
        }
    }
}
