//! The file of headers. They are secrets: no message shows any part of the file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ureq::http::{HeaderName, HeaderValue};

const MAX_BYTES: u64 = 64 << 10;
/// The agent sets these.
const RESERVED: [&str; 4] = [
    "content-type",
    "content-length",
    "content-encoding",
    "transfer-encoding",
];

#[derive(Clone, Default)]
pub struct Headers(pub Vec<(HeaderName, HeaderValue)>);

impl Headers {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            // Opening a FIFO would wait for ever.
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            let text = std::io::read_to_string(File::open(path)?.take(MAX_BYTES + 1))?;
            ensure!(text.len() as u64 <= MAX_BYTES, "it is over 64 KiB long");
            Self::parse(&text)
        };
        read().with_context(|| format!("cannot use the headers in {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let headers = lines.map(|(number, line)| {
            let header = line.split_once([':', '=']).and_then(|(name, value)| {
                let value = HeaderValue::from_str(value.trim()).ok()?;
                Some((name.trim().parse::<HeaderName>().ok()?, value))
            });
            let (name, mut value) = header
                .filter(|(_, value)| !value.is_empty() && value.to_str().is_ok())
                .with_context(|| format!("line {number} is not `Name: value` in ASCII"))?;
            ensure!(
                !RESERVED.contains(&name.as_str()),
                "line {number} has a header that the agent sets"
            );
            value.set_sensitive(true);
            Ok((name, value))
        });
        headers.collect::<Result<_>>().map(Self)
    }

    /// A receiver's message, which may quote what it was sent, without that.
    pub fn hide_in(&self, message: &str) -> String {
        let values = self.0.iter().flat_map(|(_, value)| value.to_str());
        let mut words: Vec<_> = values.flat_map(str::split_whitespace).collect();
        words.sort_unstable_by_key(|word| std::cmp::Reverse(word.len()));
        let words = words.into_iter();
        words.fold(message.into(), |text, word| text.replace(word, "…"))
    }
}

#[cfg(test)]
mod tests {
    use super::Headers;

    #[test]
    fn takes_files_as_people_save_them_and_quotes_nothing() {
        let text =
            "\u{feff}# tenant\r\nX-Scope-OrgID=team\r\n\r\n Authorization : Basic YTpi==\r\n";
        let headers = Headers::parse(text).unwrap();
        assert_eq!(headers.0[0].1, "team");
        assert_eq!(headers.0[1].1, "Basic YTpi==");
        assert_eq!(headers.hide_in("no YTpi== in team"), "no … in …");
        for line in [
            "secret",
            "Bearer secret=",
            "secret==é",
            "Content-Type: secret",
        ] {
            let error = Headers::parse(&format!("A: b\n{line}")).err().unwrap();
            let error = format!("{error:#}");
            assert!(error.contains("line 2") && !error.contains("secret"));
        }
    }
}
