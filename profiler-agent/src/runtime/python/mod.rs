//! CPython.

mod expressions;
mod layouts;
mod lines;
mod recognize;
mod scopes;

use profiler_ebpf::runtime::TEXTS;
use profiler_ebpf::runtime::python::{FIRST_WITH_QUALIFIED_NAMES, Facts};

use super::{Function, Interpreter, Runtime};
use crate::image::Image;
use crate::text::printable;

pub struct Python;

impl Runtime for Python {
    fn file_stem(&self) -> &'static str {
        "python"
    }

    fn recognize(&self, image: &Image) -> Option<Interpreter> {
        recognize::interpreter(image)
    }

    fn function(
        &self,
        facts: u64,
        [name, file, _]: &[Vec<u8>; TEXTS],
        source: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Function {
        let facts: Facts = bytemuck::cast(facts);
        let (mut name, file) = (known(name, facts.name_width), known(file, facts.file_width));
        if facts.minor < FIRST_WITH_QUALIFIED_NAMES && name != b"<module>" {
            let qualified =
                source(&file).and_then(|text| scopes::qualify(&text, facts.first_line, &name));
            name = qualified.unwrap_or(name);
        }
        Function {
            // From 3.13 on, a frame of this code checks what an inlined `__init__` returns.
            is_hidden: file == b"__init__" && name == file,
            name: printable(&name),
            file: printable(&file),
        }
    }

    fn line(&self, facts: u64, [.., table]: &[Vec<u8>; TEXTS], position: u32) -> u32 {
        lines::line(bytemuck::cast(facts), table, position as i32).unwrap_or(0)
    }
}

/// A text may be empty or swapped out, and eBPF does not read that of a subclass of `str`.
fn known(characters: &[u8], width: u8) -> Vec<u8> {
    let text = utf8(characters, width).filter(|text| !text.is_empty());
    text.unwrap_or_else(|| b"<unknown>".into())
}

/// The characters of a `str`, each of `width` bytes, as `os.fsencode` would give them.
fn utf8(characters: &[u8], width: u8) -> Option<Vec<u8>> {
    matches!(width, 1 | 2 | 4).then_some(())?;
    let mut text = Vec::with_capacity(characters.len());
    for bytes in characters.chunks_exact(width.into()) {
        match bytes
            .iter()
            .rfold(0, |point, &byte| point << 8 | u32::from(byte))
        {
            escaped @ 0xdc80..=0xdcff => text.push(escaped as u8),
            point => {
                let character = char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER);
                text.extend(character.encode_utf8(&mut [0; 4]).bytes());
            }
        }
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::utf8;

    #[test]
    fn strings_of_every_width_become_utf8() {
        assert_eq!(utf8(b"caf\xe9", 1).unwrap(), "café".as_bytes());
        assert_eq!(utf8(b"\xbb\x03\xff\xdc", 2).unwrap(), b"\xce\xbb\xff");
        assert_eq!(
            utf8(b"\x0d\xf4\x01\0\xff\xff\xff\xff", 4).unwrap(),
            "🐍\u{fffd}".as_bytes()
        );
        assert_eq!(utf8(b"abc", 0), None);
    }
}
