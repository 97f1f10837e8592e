//! What a call to a decoder did with its bytes.

use std::fmt;
use std::ops::AddAssign;

/// Defines an enum of causes, each with a label for metrics.
macro_rules! causes {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $cause:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$about])* $cause,)*
        }

        impl $name {
            /// Every cause.
            pub const ALL: [Self; [$($label),*].len()] = [$(Self::$cause),*];

            /// The cause in snake case, for a metric's label.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$cause => $label,)*
                }
            }
        }
    };
}

causes! {
    /// Why bytes of trace were not decoded.
    Skip {
        /// They came before the first point at which a decoder can start.
        BeforeSync = "before_sync",
        /// The queue's previous sample held them too.
        Overlap = "overlap",
        /// They may be another task's: they are not known to follow the thread's switch-in.
        BeforeSwitchIn = "before_switch_in",
        /// They lie between an error and the next point at which a decoder can start.
        AfterError = "after_error",
        /// They are in CoreSight frames, from a source whose settings are unknown or unsupported.
        UnknownSource = "unknown_source",
        /// They are live CoreSight trace of a thread that had no sample kept in their time.
        NotSampled = "not_sampled",
        /// They are live CoreSight trace that does not say which thread ran.
        NoContext = "no_context",
    }
}

causes! {
    /// Why a decoder lost track of the program.
    TraceError {
        /// The bytes are no packet, or a packet that cannot come here.
        BadPacket = "bad_packet",
        /// The program ran code that is not mapped or cannot be read.
        MissingCode = "missing_code",
        /// The code holds no instruction that the classifier knows.
        BadInstruction = "bad_instruction",
        /// The trace and the code disagree.
        Mismatch = "mismatch",
        /// The processor dropped packets.
        Overflow = "overflow",
        /// The code loops through direct branches, so it never reaches the branch that was traced.
        EndlessLoop = "endless_loop",
        /// The program ran 16-bit code, whose addresses depend on segments that are not traced.
        UnsupportedMode = "unsupported_mode",
        /// The program ran AArch32 code, which is not decoded.
        AArch32 = "aarch32",
        /// The trace says how many instructions ran (a Q element), but not which.
        UnknownPath = "unknown_path",
    }
}

/// Where the decoded part of a sample began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Began {
    /// The sample had nothing to decode.
    #[default]
    Nothing,
    /// Where the queue's previous sample ended.
    Continued,
    /// At this time: the 56 bits of a TSC packet, which [`super::pt::widen_tsc`] completes.
    AtTsc(u64),
    /// At a PSB without a time.
    Untimed,
}

/// Counts from one call to a decoder, or the sum of several.
///
/// Each byte given is counted once: as decoded, or as skipped for one cause.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Outcome {
    /// Instructions that the trace proves were executed.
    pub instructions: u64,
    /// Taken branches, with starts and stops of tracing: the calls that [`super::Branches`] makes.
    pub branches: u64,
    /// Bytes that were decoded.
    pub decoded_bytes: u64,
    /// Returns whose call came before the window, and calls still open when a window was abandoned.
    pub cut_calls: u64,
    /// Times that the block graph outgrew its budget and was emptied.
    pub graph_flushes: u64,
    /// Where a sample began. A sum keeps the first beginning.
    pub began: Began,
    skipped_bytes: [u64; Skip::ALL.len()],
    errors: [u64; TraceError::ALL.len()],
}

impl Outcome {
    /// The bytes that were skipped for `cause`.
    pub fn skipped_bytes(&self, cause: Skip) -> u64 {
        self.skipped_bytes[cause as usize]
    }

    /// The errors of one cause.
    pub fn errors(&self, cause: TraceError) -> u64 {
        self.errors[cause as usize]
    }

    /// The errors of all causes.
    pub fn total_errors(&self) -> u64 {
        self.errors.iter().sum()
    }

    /// Counts bytes as skipped.
    pub fn skip(&mut self, cause: Skip, bytes: usize) {
        self.skipped_bytes[cause as usize] += bytes as u64;
    }

    /// Counts errors that were stored.
    pub fn add_errors(&mut self, cause: TraceError, count: u64) {
        self.errors[cause as usize] += count;
    }

    pub(super) fn fail(&mut self, cause: TraceError) {
        self.errors[cause as usize] += 1;
    }
}

impl AddAssign for Outcome {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.branches += other.branches;
        self.decoded_bytes += other.decoded_bytes;
        self.cut_calls += other.cut_calls;
        self.graph_flushes += other.graph_flushes;
        if self.began == Began::Nothing {
            self.began = other.began;
        }
        let sums = self.skipped_bytes.iter_mut().chain(&mut self.errors);
        for (sum, count) in sums.zip(other.skipped_bytes.iter().chain(&other.errors)) {
            *sum += count;
        }
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Outcome");
        fields
            .field("instructions", &self.instructions)
            .field("branches", &self.branches)
            .field("decoded_bytes", &self.decoded_bytes)
            .field("cut_calls", &self.cut_calls)
            .field("graph_flushes", &self.graph_flushes)
            .field("began", &self.began);
        let skipped = Skip::ALL.map(|cause| (cause.name(), self.skipped_bytes(cause)));
        let errors = TraceError::ALL.map(|cause| (cause.name(), self.errors(cause)));
        for (name, count) in skipped.iter().chain(&errors).filter(|(_, n)| *n > 0) {
            fields.field(name, count);
        }
        fields.finish()
    }
}
