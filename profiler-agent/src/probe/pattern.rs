//! Whether a symbol is the function that someone named.
//!
//! A file may have a million symbols, so only those that hold the name's words are demangled.

use memchr::memmem::Finder;

use crate::image::demangle;

/// What compilers append to the name of a function's copy or part, often with a number.
const CLONE_TAGS: [&str; 12] = [
    "isra",
    "constprop",
    "lto_priv",
    "part",
    "cold",
    "clone",
    "localalias",
    "llvm",
    "__uniq",
    "specialized",
    "argprom",
    "abi0",
];

/// C++ abbreviates these when it mangles.
const ABBREVIATED: [&str; 10] = [
    "std",
    "allocator",
    "string",
    "basic_string",
    "istream",
    "ostream",
    "iostream",
    "basic_istream",
    "basic_ostream",
    "basic_iostream",
];

pub struct Pattern<'a> {
    name: &'a str,
    version: Option<&'a str>,
    /// The name without spaces.
    dense: String,
    /// What the mangled name must hold.
    words: Vec<Finder<'a>>,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &'a str) -> Self {
        let (name, version) = match text.split_once('@') {
            Some((name, version)) => (name, Some(version.trim_start_matches('@'))),
            None => (text, None),
        };
        Self {
            name,
            version,
            dense: dense(name),
            words: words(name).into_iter().map(Finder::new).collect(),
        }
    }

    /// The identifiers of the name, but for those in brackets.
    pub fn words(&self) -> Vec<&'a str> {
        words(self.name)
    }

    /// `None` if the symbol is another function. Otherwise, whether the name also has the symbol's
    /// suffix, if it has one.
    pub fn matches(&self, symbol: &[u8], version: &[u8]) -> Option<bool> {
        if self.version.is_some_and(|own| own.as_bytes() != version) {
            return None;
        }
        if symbol == self.name.as_bytes() {
            return Some(true);
        }
        if !self
            .words
            .iter()
            .rev()
            .all(|word| word.find(symbol).is_some())
        {
            return None;
        }
        let (stem, suffix) = split_clone(symbol);
        if self.is(stem) {
            return Some(suffix.is_empty());
        }
        (!suffix.is_empty() && dense(&demangle(symbol)) == self.dense).then_some(true)
    }

    fn is(&self, symbol: &[u8]) -> bool {
        if symbol == self.name.as_bytes() {
            return true;
        }
        let is_mangled = symbol.starts_with(b"_Z") || symbol.starts_with(b"_R");
        if !is_mangled && !symbol.contains(&b'[') {
            return false;
        }
        let equals = |name: &str| {
            let name = dense(name);
            let untagged = without(&name, '[', ']');
            // Go's table has `[...]` for the type arguments, or has them in full.
            name == self.dense
                || untagged == self.dense.replace("[...]", "")
                || without(&untagged, '<', '>') == self.dense
        };
        let with_parameters = || {
            let options = cpp_demangle::DemangleOptions::new().no_return_type();
            let symbol = cpp_demangle::Symbol::new(symbol).ok()?;
            symbol.demangle_with_options(&options).ok()
        };
        let with_hash = || {
            Some(
                rustc_demangle::try_demangle(str::from_utf8(symbol).ok()?)
                    .ok()?
                    .to_string(),
            )
        };
        equals(&demangle(symbol))
            || self.name.contains("::h") && with_hash().is_some_and(|name| name == self.name)
            || self.name.contains('(')
                && with_parameters().is_some_and(|name| {
                    equals(&name) || name.strip_suffix(" const").is_some_and(equals)
                })
    }
}

/// Splits a name such as `parse.isra.0.cold` before its first suffix.
pub fn split_clone(symbol: &[u8]) -> (&[u8], &[u8]) {
    let (mut stem, mut rest) = (symbol.len(), symbol);
    let mut is_numbered = false;
    while let Some(dot) = memchr::memrchr(b'.', rest) {
        let part = &rest[dot + 1..];
        rest = &rest[..dot];
        let is_tag = CLONE_TAGS.iter().any(|tag| tag.as_bytes() == part);
        // Without a number, `main.part` and `strings.clone` are Go functions.
        if is_tag && (is_numbered || matches!(part, b"cold" | b"abi0" | b"localalias" | b"argprom"))
        {
            (stem, is_numbered) = (dot, false);
        } else if !part.is_empty() && part.iter().all(u8::is_ascii_digit) {
            is_numbered = true;
        } else {
            break;
        }
    }
    symbol.split_at(stem)
}

fn dense(name: &str) -> String {
    name.split_whitespace().collect()
}

/// `name` without the lists in these brackets that follow an identifier.
fn without(name: &str, open: char, close: char) -> String {
    let (mut kept, mut depth, mut last) = (String::new(), 0, ' ');
    for next in name.chars() {
        if depth > 0 {
            depth += i32::from(next == open) - i32::from(next == close && last != '-');
        } else if next == open && opens_list(&kept) {
            // Rust writes `f::<T>`.
            kept.truncate(kept.trim_end_matches(':').len());
            depth = 1;
        } else {
            kept.push(next);
        }
        last = next;
    }
    kept
}

/// Not at the start of Rust's `<T as Trait>::f`, and not in `operator<<` or `operator new[]`.
fn opens_list(before: &str) -> bool {
    let operators = ["operator", "operator<", "operatornew", "operatordelete"];
    !before.is_empty() && !operators.iter().any(|operator| before.ends_with(operator))
}

fn words(name: &str) -> Vec<&str> {
    let name = &name[..split_clone(name.as_bytes()).0.len()];
    let (mut words, mut depth, mut last) = (Vec::new(), 0, "");
    let is_part = |next: char| next.is_alphanumeric() || next == '_';
    for piece in name.split_inclusive(|next| !is_part(next)) {
        let word = piece.trim_end_matches(|next| !is_part(next));
        // What follows is an operator's spelling, or a method's qualifier.
        if depth == 0 && (word == "operator" || matches!(last, ")" | " ") && !word.is_empty()) {
            break;
        }
        if depth == 0 && word.is_ascii() && !word.is_empty() && !ABBREVIATED.contains(&word) {
            words.push(word);
        }
        let mark = &piece[word.len()..];
        match mark {
            "<" | "(" | "[" | "{" => depth += 1,
            ">" if last == "-" => {}
            ">" | ")" | "]" | "}" => depth -= 1,
            // As in `vtable for T`, whose words are not in the symbol.
            " " if depth == 0 && !word.is_empty() => return Vec::new(),
            _ => {}
        }
        last = mark;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_as_people_write_them() {
        let push = "_ZNSt6vectorIiSaIiEE9push_backERKi";
        let write = "_ZN4core3fmt5write17h0123456789abcdefE";
        for (name, symbol, expected) in [
            ("f", "f", Some(true)),
            ("f", "f.isra.0.cold", Some(false)),
            ("f.part.0", "f.part.0", Some(true)),
            ("f", "f2", None),
            ("main", "main.part", None),
            ("main.f", "main.f.func1", None),
            ("main.f", "main.f.abi0", Some(false)),
            ("main.F", "main.F[go.shape.int]", Some(true)),
            ("main.(*T[...]).f", "main.(*T[go.shape.int]).f", Some(true)),
            (push, push, Some(true)),
            ("std::vector::push_back", push, Some(true)),
            (
                "std::vector<int,std::allocator<int>>::push_back",
                push,
                Some(true),
            ),
            ("std::vector::push_back(int const&)", push, Some(true)),
            ("std::vector::push_back(long)", push, None),
            ("push_back", push, None),
            ("a::T::operator>", "_ZNK1a1TIiEgtEi", Some(true)),
            ("a::T<int>::operator>(int)", "_ZNK1a1TIiEgtEi", Some(true)),
            (
                "a::T<int>::operator>(int) const",
                "_ZNK1a1TIiEgtEi",
                Some(true),
            ),
            ("a::T::operator", "_ZNK1a1TIiEltEi", None),
            ("operator new", "_Znwm", Some(true)),
            ("operator new", "_Znam", None),
            ("name", "_Z4nameB5cxx11v", Some(true)),
            (
                "(anonymous namespace)::f",
                "_ZN12_GLOBAL__N_11fEv",
                Some(true),
            ),
            ("a::f.part.0", "_ZN1a1fEv.part.0", Some(true)),
            ("core::fmt::write", write, Some(true)),
            ("core::fmt::write::h0123456789abcdef", write, Some(true)),
            ("core::fmt::write", &format!("{write}.llvm.12"), Some(false)),
            ("c::f", "_RINvCs1234_1c1fmEB2_", Some(true)),
        ] {
            let found = Pattern::new(name).matches(symbol.as_bytes(), b"");
            assert_eq!(found, expected, "{name} against {symbol}");
        }
    }
}
