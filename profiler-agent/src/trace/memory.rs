//! How a decoder reaches the code of the traced program.

/// A file of code, or an image without a file such as the vDSO. Its bytes never change.
///
/// IDs are small, and one is reused only after the block graph was told to forget it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId(pub u32);

/// A place in an image, which is the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The image.
    pub image: ImageId,
    /// The file offset.
    pub offset: u64,
}

/// An executable range of an address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeMapping {
    /// The first runtime address.
    pub start: u64,
    /// The runtime address past the last.
    pub end: u64,
    /// The image that is mapped.
    pub image: ImageId,
    /// The file offset that `start` maps.
    pub offset: u64,
}

/// The address space of the traced thread. It stays the same during one call to a decoder.
pub trait CodeMemory {
    /// Returns the mapping that holds `address`.
    fn mapping(&mut self, address: u64) -> Option<CodeMapping>;

    /// Copies code from `at` and returns how many bytes there were.
    ///
    /// This may be a system call, so callers read whole pages and keep what they learn.
    fn read(&mut self, at: Location, into: &mut [u8]) -> usize;

    /// Whether the trace's address filters, if it has any, take in `address`.
    fn is_traced(&mut self, _address: u64) -> bool {
        true
    }
}
