//! Names from profiled programs are untrusted bytes. They become text here, once.

use std::sync::Arc;

/// Returns `name` as one line of text that is safe on a terminal, in XML and in a label.
pub fn printable(name: &[u8]) -> Arc<str> {
    let mut text = String::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        for character in chunk.valid().chars() {
            // Line separators, direction overrides, and the two characters that XML forbids.
            let disrupts = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
            if character.is_control() || disrupts {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_only_what_is_not_text() {
        assert_eq!(&*printable("café <b>\"a;b\"".as_bytes()), "café <b>\"a;b\"");
        assert_eq!(&*printable(b"a\nb\x1b[2J\xff"), r"a\nb\u{1b}[2J\xff");
    }
}
