//! The text of the configuration file, and errors that point into it.

use std::fmt::Display;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};

use crate::text::printable;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{} is over 1 MiB",
            path.display()
        );
        let source = Self {
            path: path.to_owned(),
            text: String::from_utf8_lossy(&bytes).into_owned(),
        };
        match str::from_utf8(&bytes).map_err(|error| error.valid_up_to()) {
            Ok(_) => Ok(source),
            Err(at) => Err(source.error(
                at..at,
                "this is not UTF-8, which TOML must be; save the file as UTF-8",
            )),
        }
    }

    /// `FILE:LINE: message`.
    pub fn error(&self, span: Range<usize>, message: impl Display) -> Error {
        let before = &self.text.as_bytes()[..span.start.min(self.text.len())];
        let line = 1 + memchr::memchr_iter(b'\n', before).count();
        let message = printable(message.to_string().as_bytes());
        anyhow!("{}:{line}: {message}", self.path.display())
    }

    /// For the errors of TOML's parser and of serde.
    pub fn explain(&self, error: &toml::de::Error) -> Error {
        let (message, span) = (error.message(), error.span().unwrap_or_default());
        // Serde's words are "unknown field `a`, expected one of `b`, `c`".
        let mut quoted = message.split('`').skip(1).step_by(2);
        let likely = match quoted.next() {
            Some(word) if message.starts_with("unknown ") => {
                closest(word, quoted.map(|name| (name, name)))
            }
            _ => None,
        };
        let rest = self.text.get(span.start..).unwrap_or_default();
        let line = rest.lines().next().unwrap_or_default();
        let hint = match likely {
            Some(name) => format!("; did you mean `{name}`?"),
            None if line.contains(['“', '”', '‘', '’']) => {
                "; use straight quotes".to_owned()
            }
            None if line.contains('\u{a0}') => "; the line has a no-break space".to_owned(),
            None => String::new(),
        };
        self.error(span, format_args!("{message}{hint}"))
    }

    /// A relative path in the file starts from the file's folder.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.path.parent().unwrap_or(&self.path).join(path)
    }
}

/// What goes with the name that is most like `word`, if any is like it.
pub fn closest<T>(word: &str, names: impl IntoIterator<Item = (impl AsRef<str>, T)>) -> Option<T> {
    let word = word.to_lowercase();
    let scored = names
        .into_iter()
        .map(|(name, value)| (strsim::jaro_winkler(&word, name.as_ref()), value));
    let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.filter(|(score, _)| *score > 0.8)
        .map(|(_, value)| value)
}
