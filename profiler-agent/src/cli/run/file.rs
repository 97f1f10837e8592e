//! The configuration file. Its keys are turned into flags, so both have one parser and one meaning.

use std::error::Error as _;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use anyhow::{Error, Result};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

use super::flags::Flags;
use super::source::{Source, closest};
use crate::{labels, push};

/// The sections that no flag stands for.
const OWN_SECTIONS: [&str; 2] = ["labels", "push"];
/// The section that is repeated for each `--when`.
const TRIGGER: &str = "trigger";

/// A flag that a key stands for.
struct Setting {
    long: String,
    word: OsString,
    span: Range<usize>,
}

/// A file whose keys are all known. The default is an empty one.
#[derive(Default)]
pub struct File {
    source: Source,
    settings: Vec<Setting>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let mut reader = Reader {
            source: &source,
            command: command(),
            settings: Vec::new(),
        };
        reader.table("", &parse(&source)?)?;
        let settings = reader.settings;
        Ok(Self { source, settings })
    }

    /// The flags of the command line, and of the file where the command line has none.
    pub fn under(&mut self, arguments: &[OsString]) -> Result<Flags> {
        let mut command = command();
        let given = command.try_get_matches_from_mut(arguments)?;
        for flag in command.get_arguments() {
            // An exclusion is a promise, so one more never lifts another.
            if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
                && flag.get_long() != Some("exclude")
            {
                self.settings
                    .retain(|setting| Some(&*setting.long) != flag.get_long());
            }
        }
        let words = self.settings.iter().map(|setting| &setting.word);
        let matches = command.try_get_matches_from(words.chain(arguments));
        let matches =
            matches.map_err(|error| self.locate(Error::msg(crate::cli::one_line(&error))))?;
        Ok(Flags::from_arg_matches(&matches)?)
    }

    pub fn labels(&self) -> Result<labels::Settings> {
        let labels: labels::Settings = self.section("labels")?;
        let Err((rule, error)) = labels.keys() else {
            return Ok(labels);
        };
        let table = parse(&self.source)?;
        let condition = || {
            let rules = table.get("labels")?.get_ref().get("rules")?;
            rules.get_ref().get(rule)?.get_ref().get("match")
        };
        let span = condition().map(Spanned::span).unwrap_or_default();
        Err(self.source.error(span, error))
    }

    pub fn push(&self) -> Result<push::Settings> {
        let mut push: push::Settings = self.section("push")?;
        let exporters = push.otlp.iter_mut().chain(&mut push.pyroscope);
        for path in exporters.filter_map(|exporter| exporter.headers_file.as_mut()) {
            *path = self.source.resolve(&path);
        }
        Ok(push)
    }

    fn section<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let value = parse(&self.source)?.remove(name);
        let section = value.map(|value| T::deserialize(ValueDeserializer::from(value)));
        (section.unwrap_or_else(|| Ok(T::default()))).map_err(|error| self.source.explain(&error))
    }

    /// Gives an error that names a flag, or else a value, the line of the key that it came from.
    pub fn locate(&self, error: Error) -> Error {
        let text = format!("{error:#}");
        let position = |phrase: &str| {
            let is_apart = |next: Option<char>| next.is_none_or(|next| " :;,'\"`".contains(next));
            let mut starts = text.match_indices(phrase).map(|(start, _)| start);
            starts.find(|&start| {
                is_apart(text[..start].chars().next_back())
                    && is_apart(text[start + phrase.len()..].chars().next())
            })
        };
        let mentioned = self.settings.iter().filter_map(|setting| {
            let word = setting.word.to_string_lossy();
            let (flag, value) = word.split_once('=').unwrap_or((&word, "0"));
            match (position(flag), position(value)) {
                (Some(flag), value) => Some(((flag, value.is_none()), setting)),
                // A number may be there by chance.
                (None, Some(_)) if value.parse::<f64>().is_err() => {
                    Some(((usize::MAX, false), setting))
                }
                _ => None,
            }
        });
        match mentioned.min_by_key(|&(rank, _)| rank) {
            Some((_, setting)) => self.source.error(setting.span.clone(), text),
            None => error,
        }
    }
}

fn command() -> Command {
    Flags::augment_args(
        Command::new("run")
            .no_binary_name(true)
            .disable_help_flag(true),
    )
}

fn parse(source: &Source) -> Result<DeTable<'_>> {
    let table = DeTable::parse(&source.text).map_err(|error| source.explain(&error))?;
    Ok(table.into_inner())
}

/// The section and the key of a flag.
fn place(flag: &Arg) -> Option<(String, String)> {
    let long = flag
        .get_long()
        .filter(|long| !["config", "check"].contains(long))?;
    let heading = flag
        .get_help_heading()
        .and_then(|text| text.split(' ').next());
    let section = if long == "when" {
        TRIGGER
    } else {
        heading.unwrap_or_default()
    };
    Some((section.to_lowercase(), long.replace('-', "_")))
}

struct Reader<'a> {
    source: &'a Source,
    command: Command,
    settings: Vec<Setting>,
}

impl Reader<'_> {
    fn table(&mut self, section: &str, table: &DeTable) -> Result<()> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        for (key, value) in entries {
            let name = key.get_ref().trim().replace('-', "_");
            let wanted = Some((section.to_owned(), name.clone()));
            let flag = self
                .command
                .get_arguments()
                .find(|flag| place(flag) == wanted)
                .cloned();
            if let Some(flag) = flag {
                self.flag(&flag, &name, value)?;
            } else if !section.is_empty() || !self.sections().contains(&name) {
                return Err(self.unknown(section, key, &name));
            } else if !OWN_SECTIONS.contains(&&*name) {
                let tables = match value.get_ref() {
                    DeValue::Array(tables) if name == TRIGGER => tables,
                    _ => std::slice::from_ref(value),
                };
                for table in tables {
                    let Some(keys) = table.get_ref().as_table() else {
                        let heading = heading(&name);
                        let message =
                            format!("`{name}` is a section; write {heading}, with its keys below");
                        return Err(self.source.error(table.span(), message));
                    };
                    if name == TRIGGER && keys.is_empty() {
                        let message = "a trigger needs a rule, such as when = \"parse > 2ms\"";
                        return Err(self.source.error(table.span(), message));
                    }
                    self.table(&name, keys)?;
                }
            }
        }
        Ok(())
    }

    fn flag(&mut self, flag: &Arg, key: &str, value: &Spanned<DeValue>) -> Result<()> {
        let long = flag.get_long().unwrap_or_default();
        let values = match value.get_ref() {
            DeValue::Array(values) if matches!(flag.get_action(), ArgAction::Append) => values,
            _ => std::slice::from_ref(value),
        };
        for value in values {
            let refuse = |reason: &str| {
                self.source.error(
                    value.span(),
                    format_args!("bad value for `{key}`: {reason}"),
                )
            };
            let text = match value.get_ref() {
                DeValue::Boolean(is_set) if !flag.get_action().takes_values() => {
                    self.settings.extend(is_set.then(|| Setting {
                        long: long.to_owned(),
                        word: format!("--{long}").into(),
                        span: value.span(),
                    }));
                    continue;
                }
                _ if !flag.get_action().takes_values() => {
                    return Err(refuse("expected true or false, without quotes"));
                }
                DeValue::String(text) => text.trim().to_owned(),
                DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                    .map_or_else(|_| number.to_string(), |number| number.to_string()),
                DeValue::Float(number) => number.to_string(),
                DeValue::Boolean(is_set) => is_set.to_string(),
                other => {
                    return Err(refuse(&format!(
                        "expected one value, and found {}",
                        other.type_str()
                    )));
                }
            };
            if text.is_empty() {
                return Err(refuse("it is empty; give a value, or leave the key out"));
            }
            let mut word = OsString::from(format!("--{long}="));
            match flag.get_value_names() {
                Some([name]) if name == "FILE" || name == "DIR" => {
                    word.push(self.source.resolve(&text))
                }
                _ => word.push(&text),
            }
            if let Err(error) = self.command.try_get_matches_from_mut([&word])
                && error.kind() != ErrorKind::MissingRequiredArgument
            {
                return Err(refuse(&reason(&text, &error)));
            }
            self.settings.push(Setting {
                long: long.to_owned(),
                word,
                span: value.span(),
            });
        }
        Ok(())
    }

    fn sections(&self) -> Vec<String> {
        let of_flags = self
            .command
            .get_arguments()
            .filter_map(place)
            .map(|(section, _)| section);
        let mut sections: Vec<_> = of_flags.chain(OWN_SECTIONS.map(str::to_owned)).collect();
        sections.retain(|section| !section.is_empty());
        sections.sort();
        sections.dedup();
        sections
    }

    fn unknown(&self, section: &str, key: &Spanned<DeString>, name: &str) -> Error {
        let mut places: Vec<_> = self.command.get_arguments().filter_map(place).collect();
        let advice = |(home, key): &(String, String)| match &**home {
            home if home == section => format!("`{key}`"),
            "" => format!("`{key}`, above the first section"),
            home => format!("`{key}` in {}", heading(home)),
        };
        places.sort_by_key(|(home, _)| home != section);
        let keys = places.iter().map(|place| (place.1.clone(), advice(place)));
        let sections = self
            .sections()
            .into_iter()
            .map(|name| (name.clone(), heading(&name)));
        let known: Vec<_> = keys.chain(sections).collect();
        let hint = match closest(name, known) {
            Some(advice) => format!("did you mean {advice}?"),
            None => {
                let here = places.iter().filter(|(home, _)| home == section);
                let mut names: Vec<_> = here.map(|(_, key)| key.clone()).collect();
                if section.is_empty() {
                    names.extend(self.sections().iter().map(|name| heading(name)));
                }
                format!("expected one of {}", names.join(", "))
            }
        };
        let within = match section {
            "" => String::new(),
            section => format!(" in {}", heading(section)),
        };
        (self.source).error(
            key.span(),
            format_args!("unknown key `{}`{within}; {hint}", key.get_ref()),
        )
    }
}

fn heading(section: &str) -> String {
    match section {
        TRIGGER => format!("[[{section}]]"),
        _ => format!("[{section}]"),
    }
}

/// Why the parser of a flag refused `text`.
fn reason(text: &str, error: &clap::Error) -> String {
    let (Some(ContextValue::Strings(valid)), None) =
        (error.get(ContextKind::ValidValue), error.source())
    else {
        return match error.source() {
            Some(cause) if cause.is::<std::num::ParseIntError>() => {
                format!("\"{text}\": expected a whole number")
            }
            Some(cause) => format!("\"{text}\": {cause}"),
            None => crate::cli::one_line(error),
        };
    };
    let likely = closest(text, valid.iter().map(|value| (value, value)));
    let hint = likely.map(|value| format!("; did you mean \"{value}\"?"));
    format!(
        "\"{text}\" is none of {}{}",
        valid.join(", "),
        hint.unwrap_or_default()
    )
}
