//! Messages on standard error: plain for a person who waits, and logfmt for a service's log.

use std::fmt::{Display, Write as _};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use log::{Level, LevelFilter};

use crate::text::printable;

/// The targets of lines that are logfmt already.
const AUDIT: &str = "audit";
const EVENT: &str = "profiler_agent::event";

static IS_STRUCTURED: AtomicBool = AtomicBool::new(false);

/// Keys and their values.
pub type Fields<'a> = &'a [(&'a str, &'a dyn Display)];

/// Sets the logger up, as `PROFILER_LOG` says. Only `audit=off` there hides audit lines.
pub fn start() {
    env_logger::Builder::new()
        .filter_module(AUDIT, LevelFilter::Info)
        .parse_env(env_logger::Env::new().filter_or("PROFILER_LOG", "error,profiler_agent=info"))
        // At trace level these show request headers, which hold secrets.
        .filter_module("ureq", LevelFilter::Off)
        .format(|out, record| {
            let (level, text) = (record.level(), record.args());
            if !IS_STRUCTURED.load(Ordering::Relaxed) {
                return match level {
                    Level::Error => writeln!(out, "error: {text}"),
                    Level::Warn => writeln!(out, "warning: {text}"),
                    _ => writeln!(out, "{text}"),
                };
            }
            let time = humantime::format_rfc3339_millis(SystemTime::now());
            let level = level.as_str().to_ascii_lowercase();
            match record.target() {
                AUDIT | EVENT => writeln!(out, "time={time} level={level} {text}"),
                _ => writeln!(out, "time={time} level={level} {}", line(text, &[])),
            }
        })
        .init();
}

/// Chooses between logfmt and plain lines.
pub fn set_structured(is_structured: bool) {
    IS_STRUCTURED.store(is_structured, Ordering::Relaxed);
}

/// Logs `message` with fields.
pub fn event(level: Level, message: &str, fields: Fields) {
    log::log!(target: EVENT, level, "{}", line(&message, fields));
}

/// Records that a profile was asked for, a probe was set or a call was captured.
pub fn audit(action: &str, fields: Fields) {
    let fields = [&[("action", &action as &dyn Display)], fields].concat();
    log::info!(target: AUDIT, "{}", line(&"audit", &fields));
}

fn line(message: &dyn Display, fields: Fields) -> String {
    let mut line = String::new();
    for (key, value) in [("msg", message)].iter().chain(fields) {
        let value = printable(value.to_string().as_bytes());
        let is_bare = |byte: u8| byte.is_ascii_graphic() && !b"\"=\\".contains(&byte);
        let _ = if !value.is_empty() && value.bytes().all(is_bare) {
            write!(line, "{key}={value} ")
        } else {
            write!(line, "{key}={} ", serde_json::Value::from(&*value))
        };
    }
    line.pop();
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_cannot_forge_a_field_or_a_line() {
        assert_eq!(
            super::line(
                &"hi",
                &[("a", &"x\" b=1\nlevel=error"), ("n", &7), ("e", &"")]
            ),
            r#"msg=hi a="x\" b=1\\nlevel=error" n=7 e="""#
        );
    }
}
