//! Symbol names as people write them.

use std::sync::Arc;

use cpp_demangle::{DemangleOptions, Symbol};

use crate::text::printable;

/// Demangles a Rust or C++ name, without its hash, parameters or return type.
pub fn demangle(symbol: &[u8]) -> Arc<str> {
    let rust = || {
        // Rust's older scheme is valid C++ too. Its hash tells the two apart.
        let name = rustc_demangle::try_demangle(str::from_utf8(symbol).ok()?).ok()?;
        Some(format!("{name:#}"))
            .filter(|short| symbol.starts_with(b"_R") || *short != name.to_string())
    };
    let cpp = || {
        let options = DemangleOptions::new().no_params().no_return_type();
        Symbol::new(symbol)
            .ok()
            .filter(|_| symbol.starts_with(b"_Z"))?
            .demangle_with_options(&options)
            .ok()
    };
    printable(
        rust()
            .or_else(cpp)
            .as_ref()
            .map_or(symbol, String::as_bytes),
    )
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
            ("f", "f"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(&*demangle(symbol.as_bytes()), name);
        }
    }
}
