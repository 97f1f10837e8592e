//! The built programs, which `cargo xtask ebpf` writes.

/// ELF is parsed in place, so the bytes must be aligned like its headers.
#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

/// The object of this name for this architecture, if there is one.
macro_rules! object {
    ($name:literal) => {{
        static OBJECT: &Aligned<[u8]> = cfg_select! {
            target_arch = "x86_64" => &Aligned(*include_bytes!(concat!("../objects/", $name, "-x86_64.o"))),
            target_arch = "aarch64" => &Aligned(*include_bytes!(concat!("../objects/", $name, "-aarch64.o"))),
            _ => &Aligned([]),
        };
        (!OBJECT.0.is_empty()).then_some(&OBJECT.0)
    }};
}

/// The programs that sample, and time calls and waits.
pub fn sampler() -> Option<&'static [u8]> {
    object!("sampler")
}

/// The program that names kernel addresses.
pub fn symbols() -> Option<&'static [u8]> {
    object!("symbols")
}
