//! Symbol names as people write them.

use std::sync::Arc;

use cpp_demangle::{DemangleOptions, Symbol};

use crate::text::printable;

/// Compilers append these with a number that differs from build to build.
const UNIQUE_SUFFIXES: [&str; 2] = [".llvm.", ".__uniq."];

/// Demangles a Rust or C++ name, without its hash, parameters or return type. The suffix of a clone,
/// such as `.cold`, is kept.
pub fn demangle(symbol: &[u8]) -> Arc<str> {
    let Ok(symbol) = str::from_utf8(symbol) else {
        return printable(symbol);
    };
    let mut symbol = symbol.to_owned();
    for suffix in UNIQUE_SUFFIXES {
        if let Some((name, rest)) = symbol.split_once(suffix)
            && rest.starts_with(|first: char| first.is_ascii_digit())
        {
            symbol = [name, &rest[rest.find('.').unwrap_or(rest.len())..]].concat();
        }
    }
    let rust = || {
        // Rust's older scheme is valid C++ too. Its hash tells the two apart.
        let name = rustc_demangle::try_demangle(&symbol).ok()?;
        Some(format!("{name:#}"))
            .filter(|short| symbol.starts_with("_R") || *short != name.to_string())
    };
    let cpp = || {
        let (name, clone) = symbol.split_at(symbol.find('.').unwrap_or(symbol.len()));
        let options = DemangleOptions::new().no_params().no_return_type();
        let name = Symbol::new(name.starts_with("_Z").then_some(name)?).ok()?;
        Some(name.demangle_with_options(&options).ok()? + clone)
    };
    printable(rust().or_else(cpp).as_ref().unwrap_or(&symbol).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_rust_and_cpp_and_leaves_c_alone() {
        for (symbol, name) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("_ZN5space3fooEibc", "space::foo"),
            (
                "_ZNSt6vectorIiSaIiEE9push_backERKi",
                "std::vector<int, std::allocator<int> >::push_back",
            ),
            ("_ZN5space3fooEibc.isra.0.cold", "space::foo.isra.0.cold"),
            ("_ZL3foov.__uniq.1234.llvm.567", "foo"),
            (
                "_ZN4core3fmt5write17h0123456789abcdefE.llvm.123",
                "core::fmt::write",
            ),
            ("_RNvCs1234_7mycrate3foo.llvm.123.cold", "mycrate::foo.cold"),
            ("f.llvm.123", "f"),
            ("f.part.0", "f.part.0"),
            ("f", "f"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(&*demangle(symbol.as_bytes()), name);
        }
    }
}
