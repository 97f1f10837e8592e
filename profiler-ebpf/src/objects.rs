//! The built programs, which `cargo xtask ebpf` writes.

/// ELF is parsed in place, so the bytes must be aligned like its headers.
#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

/// The sampler's object for this architecture, if there is one.
pub fn sampler() -> Option<&'static [u8]> {
    static OBJECT: &Aligned<[u8]> = cfg_select! {
        target_arch = "x86_64" => &Aligned(*include_bytes!("../objects/sampler-x86_64.o")),
        target_arch = "aarch64" => &Aligned(*include_bytes!("../objects/sampler-aarch64.o")),
        _ => &Aligned([]),
    };
    (!OBJECT.0.is_empty()).then_some(&OBJECT.0)
}
