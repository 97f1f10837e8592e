//! The text of a rule, such as `handle_request > 2ms`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use syscalls::Sysno;

use super::near::Nearest;

/// The most arguments that a USDT probe has.
const MAX_ARGUMENT: u8 = 12;
/// The most bytes in a rule.
const MAX_TEXT: usize = 4096;

/// What to time, and from how long on it is slow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// What is timed.
    pub subject: Subject,
    /// The shortest time that is slow.
    pub threshold: Duration,
}

/// What a rule times.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// Each call of a function.
    Function(Name),
    /// Each system call of one kind.
    Syscall {
        /// Its name.
        name: String,
        /// Its number on this machine.
        number: u32,
    },
    /// The time between two points. Both have an argument, or neither.
    Pair {
        /// Where it starts.
        begin: Point,
        /// Where it ends.
        end: Point,
    },
}

/// One end of a pair.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Point {
    /// Where it is.
    pub target: Target,
    /// The argument that it shares with the other end, counted from 1.
    pub argument: Option<u8>,
}

/// A place in a program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The entry of a function.
    Function(Name),
    /// A probe that the program defines.
    Usdt {
        /// Its provider.
        provider: String,
        /// Its name.
        name: String,
    },
}

/// A function, raw or demangled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    /// The name or path of the only file to look in.
    pub file: Option<String>,
    /// The function.
    pub function: String,
}

impl Rule {
    /// Its text without the threshold.
    pub fn name(&self) -> String {
        self.subject.to_string()
    }
}

impl Name {
    /// Whether the file at `path` is one to look in. `libssl`, `libssl.so` and `libssl.so.3` all
    /// mean `libssl.so.3.0.2`, because a process maps the file that its links lead to.
    pub fn admits(&self, path: &Path) -> bool {
        let Some(wanted) = self.file.as_deref().map(Path::new) else {
            return true;
        };
        let name = |path: &Path| Some(path.file_name()?.to_string_lossy().into_owned());
        let is_named = name(path).zip(name(wanted)).is_some_and(|(name, wanted)| {
            let rest = name.strip_prefix(&wanted);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        });
        let folder = wanted.parent().unwrap_or(wanted);
        let folder = folder.strip_prefix(".").unwrap_or(folder);
        // Most systems have moved `/lib` and `/bin` into `/usr`.
        let folder = folder.strip_prefix("/").unwrap_or(folder);
        is_named && path.parent().is_some_and(|own| own.ends_with(folder))
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_TEXT,
            "a rule has at most {MAX_TEXT} bytes"
        );
        let text = text.trim();
        ensure!(
            !text.contains(|next: char| next.is_control() && next != '\t'),
            "a rule is one line, such as 'handle_request > 2ms'"
        );
        // A C++ name may have `>` too, but no time follows that.
        let parts = text.rsplit_once('>').and_then(|(subject, time)| {
            let time = time.strip_prefix('=').unwrap_or(time).trim();
            let is_time = time.starts_with(|first: char| first.is_ascii_digit() || first == '.');
            is_time.then_some((subject.trim(), time))
        });
        let (subject, time) = parts.context(
            "a rule ends in `>` and a time, such as 'handle_request > 2ms' (in a shell, with the quotes)",
        )?;
        let subject: Subject = subject.parse()?;
        // Its name is written without spaces between the parts, and is read again from there.
        ensure!(
            subject.to_string().parse().ok().as_ref() == Some(&subject),
            "a rule has a stray `.` or `:`; an example is 'libssl.so.3:SSL_read > 2ms'"
        );
        Ok(Self {
            subject,
            threshold: threshold(time)?,
        })
    }
}

fn threshold(text: &str) -> Result<Duration> {
    // The micro sign and the Greek letter look alike.
    let plain = text.replace(['\u{b5}', '\u{3bc}'], "u");
    let plain = format!("{}{plain}", if text.starts_with('.') { "0" } else { "" });
    let time = humantime::parse_duration(&plain).ok().with_context(|| {
        format!("`{text}` is not a time with a unit, such as 500us, 1.5ms or 2s")
    })?;
    ensure!(
        i64::try_from(time.as_nanos()).is_ok(),
        "`{text}` is too long a time; a usual one is 2ms"
    );
    Ok(time)
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((begin, end)) = split_pair(text) {
            ensure!(
                split_pair(end).is_none(),
                "a pair has two points, such as 'begin..end > 2ms'"
            );
            let (begin, end): (Point, Point) = (begin.parse()?, end.parse()?);
            ensure!(
                begin.argument.is_some() == end.argument.is_some(),
                "both points name an argument or neither does, such as 'begin@1..end@2 > 2ms'"
            );
            return Ok(Self::Pair { begin, end });
        }
        if let Some(name) = prefixed(text, "syscall") {
            return syscall(name.trim());
        }
        match text.parse()? {
            Point {
                target: Target::Function(name),
                argument: None,
            } => Ok(Self::Function(name)),
            Point {
                target: Target::Function(_),
                ..
            } => bail!("an argument matches the points of a pair, such as 'begin@1..end@1 > 2ms'"),
            _ => bail!(
                "a USDT probe has no duration; name two, such as 'usdt:app:start..usdt:app:done > 2ms'"
            ),
        }
    }
}

/// What follows `kind:`, which is not the namespace `kind::`.
fn prefixed<'a>(text: &'a str, kind: &str) -> Option<&'a str> {
    let rest = text.strip_prefix(kind)?.strip_prefix(':')?;
    (!rest.starts_with(':')).then_some(rest)
}

/// Splits at two dots. Three belong to a name, as in C++'s `f(int, ...)` and Go's `F[...]`, and so
/// do those in a path or a raw Rust name.
fn split_pair(text: &str) -> Option<(&str, &str)> {
    let mut places = text
        .match_indices("..")
        .map(|(at, _)| (&text[..at], &text[at + 2..]));
    places.find(|(before, after)| {
        let word = before.rsplit([':', ' ']).next().unwrap_or_default();
        let is_in_raw = word.rsplit_once("_ZN").is_some_and(|(_, raw)| {
            let raw = raw.split('@').next().unwrap_or_default();
            raw.contains('$') && rustc_demangle::try_demangle(&format!("_ZN{raw}")).is_err()
        });
        !before.ends_with(['.', '/']) && !after.starts_with('.') && !is_in_raw
    })
}

fn syscall(name: &str) -> Result<Subject> {
    let Ok(call) = Sysno::from_str(name) else {
        let mut nearest = Nearest::new(name);
        Sysno::iter().for_each(|call| nearest.offer(call.name()));
        let hint = match nearest.names()[..] {
            [] => "an example is 'syscall:fsync > 10ms'".to_owned(),
            ref names => format!("did you mean {}?", names.join(", ")),
        };
        bail!("this machine has no system call `{name}`; {hint}");
    };
    ensure!(
        !matches!(call, Sysno::exit | Sysno::exit_group | Sysno::rt_sigreturn),
        "`{name}` never returns, so it has no duration"
    );
    Ok(Subject::Syscall {
        name: call.name().to_owned(),
        number: call.id() as u32,
    })
}

impl FromStr for Point {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (text, argument) = match text.trim().rsplit_once('@') {
            // Anything else is a symbol's version.
            Some((text, number)) if number.bytes().all(|byte| byte.is_ascii_digit()) => {
                let number = number.parse().ok();
                let number = number.filter(|number| (1..=MAX_ARGUMENT).contains(number));
                let number = number.with_context(|| {
                    format!(
                        "arguments count from 1 to {MAX_ARGUMENT}, as in 'begin@1..end@1 > 2ms'"
                    )
                })?;
                (text.trim(), Some(number))
            }
            _ => (text.trim(), None),
        };
        ensure!(
            prefixed(text, "syscall").is_none(),
            "a system call is timed by itself, such as 'syscall:fsync > 10ms'"
        );
        let target = match prefixed(text, "usdt").map(|rest| rest.split(':').collect::<Vec<_>>()) {
            None => Target::Function(text.parse()?),
            Some(parts) => match parts[..] {
                [provider, name] if !name.is_empty() => Target::Usdt {
                    provider: provider.to_owned(),
                    name: name.to_owned(),
                },
                _ => bail!("a USDT probe has a provider and a name, such as usdt:app:start"),
            },
        };
        Ok(Self { target, argument })
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // A colon in brackets is part of a name, as in `f[abi:cxx11]` and `{shim:vtable#0}`.
        let parts = text.split_once(':').filter(|(file, function)| {
            !function.starts_with(':') && !file.contains(['[', '{', '(', '<'])
        });
        let (file, function) = match parts {
            Some((file, function)) => (Some(file.trim()), function.trim()),
            None => (None, text),
        };
        ensure!(
            !function.is_empty() && file != Some(""),
            "a name is missing; examples are 'handle_request > 2ms' and 'libssl.so.3:SSL_read > 2ms'"
        );
        Ok(Self {
            file: file.map(str::to_owned),
            function: function.to_owned(),
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // As `2ms` or `1.5s`, exactly.
        let time = format!("{:?}", self.threshold).replace('\u{b5}', "u");
        write!(out, "{} > {time}", self.subject)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) => write!(out, "{name}"),
            Self::Syscall { name, .. } => write!(out, "syscall:{name}"),
            Self::Pair { begin, end } => write!(out, "{begin}..{end}"),
        }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.target)?;
        self.argument
            .map_or(Ok(()), |number| write!(out, "@{number}"))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) => write!(out, "{name}"),
            Self::Usdt { provider, name } => write!(out, "usdt:{provider}:{name}"),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(out, "{file}:")?;
        }
        write!(out, "{}", self.function)
    }
}
