//! The built programs, which `cargo xtask ebpf` writes.

/// ELF is parsed in place, so the bytes must be aligned like its headers.
#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static SAMPLER_X86_64: &Aligned<[u8]> = &Aligned(*include_bytes!("../objects/sampler-x86_64.o"));

/// The sampler's object for this architecture, if there is one.
pub fn sampler() -> Option<&'static [u8]> {
    cfg!(target_arch = "x86_64").then_some(&SAMPLER_X86_64.0)
}
