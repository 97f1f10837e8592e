//! The reference decoders: perf and libipt.
