//! The scopes within one statement: lambdas, comprehensions, and a body on the line of its `def`.

use std::ops::Range;

use super::scopes::{is_in_name, string_len};

/// Beyond this many on one line, code of the same name is not told apart.
const MAX_NAMESAKES: usize = 64;

/// A lambda or a comprehension. Its places are offsets in the statement.
#[derive(Default)]
struct Scope {
    name: &'static [u8],
    /// Counted from the statement's first.
    line: u32,
    start: usize,
    body: Option<Range<usize>>,
    /// A comprehension's first iterable, which is evaluated outside it.
    iterable: Option<Range<usize>>,
}

impl Scope {
    fn holds(&self, at: usize) -> bool {
        let has = |range: &Option<Range<usize>>| range.as_ref().is_some_and(|it| it.contains(&at));
        has(&self.body) && !has(&self.iterable)
    }
}

const LAMBDA: &[u8] = b"<lambda>";

/// What `statement` adds before the name of the code called `name`, which begins `line` lines into
/// it. `own` is the prefix of what it defines. Returns `None` unless there is exactly one answer.
pub fn prefix(statement: &[u8], own: &[u8], line: u32, name: &[u8]) -> Option<Vec<u8>> {
    let (scopes, header_end) = scopes(statement);
    let prefix = |at: usize| {
        let mut prefix = if at > header_end { own } else { &[] }.to_vec();
        for scope in scopes.iter().filter(|scope| scope.holds(at)) {
            prefix.extend(scope.name);
            prefix.extend(match scope.name {
                LAMBDA => &b".<locals>."[..],
                _ => b".",
            });
        }
        prefix
    };
    let namesakes = scopes
        .iter()
        .filter(|scope| scope.name == name && scope.line == line);
    namesakes
        .clone()
        .nth(MAX_NAMESAKES)
        .is_none()
        .then_some(())?;
    let mut prefixes = namesakes.map(|scope| prefix(scope.start));
    let first = prefixes.next()?;
    prefixes.all(|other| other == first).then_some(first)
}

/// The scopes by their start, and where the colon of a compound statement is.
fn scopes(text: &[u8]) -> (Vec<Scope>, usize) {
    // Every bracket is open as the comprehension that it may turn out to be.
    let (mut open, mut closed) = (Vec::<Scope>::new(), Vec::new());
    let (mut at, mut line, mut header_end) = (0, 0, usize::MAX);
    while at < text.len() {
        let token = token(&text[at..]);
        let mut close = |mut scope: Scope| {
            if let Some(body) = &mut scope.body {
                body.end = at;
                closed.push(scope);
            }
        };
        if let b"," | b";" | b":" | b"for" | b")" | b"]" | b"}" = token {
            while let Some(lambda) = open.pop_if(|it| it.name == LAMBDA && it.body.is_some()) {
                close(lambda);
            }
        }
        let new = |name: &'static [u8]| Scope {
            name,
            line,
            start: at,
            ..Scope::default()
        };
        match (token, open.last_mut()) {
            (b"lambda", _) => open.push(new(LAMBDA)),
            (b"(", _) => open.push(new(b"<genexpr>")),
            (b"[", _) => open.push(new(b"<listcomp>")),
            (b"{", _) => open.push(new(b"<setcomp>")),
            (b")" | b"]" | b"}", _) => open.pop().into_iter().for_each(close),
            (b":", None) => header_end = header_end.min(at),
            (b":", Some(scope)) if scope.name == LAMBDA => scope.body = Some(at..usize::MAX),
            (b":", Some(scope)) if scope.name == b"<setcomp>" => scope.name = b"<dictcomp>",
            (_, Some(scope)) if scope.name != LAMBDA => match (token, &mut scope.iterable) {
                (b"for", None) => scope.body = Some(scope.start + 1..usize::MAX),
                (b"in", None) if scope.body.is_some() => scope.iterable = Some(at..usize::MAX),
                (b"for" | b"if", Some(iterable)) => iterable.end = iterable.end.min(at),
                _ => {}
            },
            _ => {}
        }
        line += memchr::memchr_iter(b'\n', token).count() as u32;
        at += token.len();
    }
    closed.extend(open.into_iter().filter(|scope| scope.name == LAMBDA));
    closed.sort_by_key(|scope| scope.start);
    (closed, header_end)
}

fn token(text: &[u8]) -> &[u8] {
    let len = match text {
        [b'#', ..] => memchr::memchr(b'\n', text).unwrap_or(text.len()),
        [b'"' | b'\'', ..] => string_len(text),
        [b':', b'=', ..] => 2,
        _ => text.iter().take_while(|byte| is_in_name(byte)).count(),
    };
    &text[..len.max(1)]
}
