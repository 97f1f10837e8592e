//! The secret that opens the HTTP API.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use subtle::ConstantTimeEq;

const MIN_LENGTH: usize = 16;
/// With the rest of a request's head, a longer one might not fit.
const MAX_LENGTH: usize = 4096;

/// A token. It has no `Debug` and no `Display`, so that it cannot end up in a log.
pub struct Token(String);

impl Token {
    /// Reads the one word in the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = super::read_secret(path)?;
        let text = String::from_utf8_lossy(&bytes);
        let word = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            (MIN_LENGTH..=MAX_LENGTH).contains(&word.len())
                && word.bytes().all(|byte| byte.is_ascii_graphic()),
            "{} must hold one word of {MIN_LENGTH} to {MAX_LENGTH} ASCII characters, such as `openssl rand -hex 32` prints",
            path.display()
        );
        Ok(Self(word.to_owned()))
    }

    /// Whether `offered` is the token. The time that it takes tells only whether the length is right.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }

    /// Writes a random one, whole or not at all. Hex needs no escaping in a URL.
    pub(super) fn create(path: &Path) -> Result<()> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(|error| anyhow::anyhow!("{error}"))?;
        let word: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is no file")?)?;
        writeln!(file, "{word}")?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    }
}
