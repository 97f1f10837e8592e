//! Qualifies a name by the source around it, for the versions whose code objects have no class in
//! their names. The type of `self` would not do: it may be a subclass that only inherits the method.

/// The tokenizer allows no more levels of indentation.
const MAX_DEPTH: usize = 100;
const MAX_NAME_BYTES: usize = 1024;

/// The `__qualname__` of the code called `name` that begins on `first_line` of `source`. Returns
/// `None` if the source has no such thing there, as when it was edited.
pub fn qualify(source: &[u8], first_line: u32, name: &[u8]) -> Option<Vec<u8>> {
    let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
    // The indentation and the prefix of each definition that is open.
    let mut scopes: Vec<(usize, Vec<u8>)> = Vec::new();
    let mut statements = Statements {
        rest: source,
        line: 1,
    };
    loop {
        let line = statements.line;
        let statement = statements.next()?;
        let text = statement.trim_ascii_start();
        if text.is_empty() || text[0] == b'#' {
            continue;
        }
        let indentation = statement.len() - text.len();
        scopes.truncate(
            scopes
                .partition_point(|scope| scope.0 < indentation)
                .min(MAX_DEPTH),
        );
        let defined = definition(text);
        if statements.line > first_line {
            let within = match name {
                [b'<', ..] => {
                    let own = defined.map(|(name, separator)| [name, separator].concat());
                    let line = first_line.checked_sub(line)?;
                    super::expressions::prefix(text, &own.unwrap_or_default(), line, name)?
                }
                // Code begins with its first decorator.
                _ if text[0] == b'@' => continue,
                _ => defined
                    .filter(|defined| defined.0 == name)
                    .map(|_| Vec::new())?,
            };
            let outer = scopes.into_iter().flat_map(|scope| scope.1);
            let qualified: Vec<u8> = outer.chain(within).chain(name.iter().copied()).collect();
            return (qualified.len() <= MAX_NAME_BYTES).then_some(qualified);
        }
        if let Some((name, separator)) = defined {
            scopes.push((indentation, [name, separator].concat()));
        }
    }
}

/// The name that a statement defines, and what follows it in the names of what it holds.
fn definition(statement: &[u8]) -> Option<(&[u8], &'static [u8])> {
    fn after<'a>(keyword: &str, text: &'a [u8]) -> Option<&'a [u8]> {
        let rest = text.strip_prefix(keyword.as_bytes())?;
        rest.first()?
            .is_ascii_whitespace()
            .then(|| rest.trim_ascii_start())
    }
    let (rest, separator): (_, &[u8]) = match after("class", statement) {
        Some(rest) => (rest, b"."),
        None => (
            after("def", after("async", statement).unwrap_or(statement))?,
            b".<locals>.",
        ),
    };
    Some((rest.split(|byte| !is_in_name(byte)).next()?, separator))
}

pub fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii()
}

/// Logical lines, which go on through brackets, strings and backslashes.
struct Statements<'a> {
    rest: &'a [u8],
    /// The line on which the next begins.
    line: u32,
}

impl<'a> Iterator for Statements<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let text = Some(self.rest).filter(|text| !text.is_empty())?;
        let (mut at, mut brackets) = (0, 0u32);
        while let Some(&byte) = text.get(at) {
            at += match byte {
                b'\n' if brackets == 0 => break,
                b'#' => memchr::memchr(b'\n', &text[at..]).unwrap_or(text.len() - at),
                b'"' | b'\'' => string_len(&text[at..]),
                b'\\' => escape_len(&text[at..]),
                _ => 1,
            };
            match byte {
                b'(' | b'[' | b'{' => brackets += 1,
                b')' | b']' | b'}' => brackets = brackets.saturating_sub(1),
                _ => {}
            }
        }
        let statement = &text[..at.min(text.len())];
        self.line += 1 + memchr::memchr_iter(b'\n', statement).count() as u32;
        self.rest = text.get(at + 1..).unwrap_or_default();
        Some(statement)
    }
}

fn escape_len(text: &[u8]) -> usize {
    if text.starts_with(b"\\\r\n") { 3 } else { 2 }
}

/// That of the literal at the start of `text`. Even in a raw one, a backslash hides a quote.
pub fn string_len(text: &[u8]) -> usize {
    let quote = &text[..if text.starts_with(&[text[0]; 3]) {
        3
    } else {
        1
    }];
    let mut at = quote.len();
    while let Some(distance) = text
        .get(at..)
        .and_then(|rest| memchr::memchr2(quote[0], b'\\', rest))
    {
        at += distance;
        if text[at..].starts_with(quote) {
            return at + quote.len();
        }
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = r#"class Outer(Base,
metaclass=Meta):  # it's (
    '''
class Fake:
    '''
# class Comment:
    @decorated(
        "\")")
    async def method(self):
        def inner(): pass
        return [
            x for x in y]

    class Inner:
        key = lambda self: 1
def free(a=\
1): pass
"#;

    #[test]
    fn names_have_the_scopes_around_them() {
        for source in [
            SOURCE.to_owned(),
            format!("\u{feff}{}", SOURCE.replace('\n', "\r\n")),
        ] {
            for (line, name, expected) in [
                (1, "Outer", Some("Outer")),
                (7, "method", Some("Outer.method")),
                (10, "inner", Some("Outer.method.<locals>.inner")),
                (11, "<listcomp>", Some("Outer.method.<locals>.<listcomp>")),
                (15, "<lambda>", Some("Outer.Inner.<lambda>")),
                (16, "free", Some("free")),
                (10, "method", None),
                (13, "<lambda>", None),
                (99, "free", None),
            ] {
                let qualified = qualify(source.as_bytes(), line, name.as_bytes());
                assert_eq!(qualified.as_deref(), expected.map(str::as_bytes), "{line}");
            }
        }
    }

    #[test]
    fn a_damaged_source_never_changes_the_last_part() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let mut source = SOURCE.as_bytes()[..random.usize(1..SOURCE.len())].to_vec();
            let at = random.usize(..source.len());
            source[at] = *random.choice(b"\"'\\(#\n\t").unwrap();
            let qualified = qualify(&source, random.u32(..18), b"inner");
            assert!(qualified.is_none_or(|name| name.ends_with(b"inner")));
            let qualified = qualify(&source, random.u32(..18), b"<listcomp>");
            assert!(qualified.is_none_or(|name| name.ends_with(b"<listcomp>")));
        }
    }
}
