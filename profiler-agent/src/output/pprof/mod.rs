//! `pprof`: gzipped `perftools.profiles.Profile`, and the way back from it.

mod code;
mod labels;
mod notes;
mod read;
mod samples;
mod schema;
#[cfg(test)]
pub(crate) mod tests;
mod wire;

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use prost::Message;

use super::About;
use crate::profile::Profile;
pub use notes::sampled;
pub use read::{Selection, read};

#[cfg(test)]
pub(super) use schema::Profile as Encoded;

/// Writes `profile`, which holds the samples of one event.
pub fn write(profile: &Profile, about: &About, out: &mut impl Write) -> io::Result<()> {
    write_to(GzEncoder::new(out, Compression::fast()), profile, about)
}

/// The same, with a gzip header and level of the caller's.
pub fn write_to(
    mut gzip: GzEncoder<impl Write>,
    profile: &Profile,
    about: &About,
) -> io::Result<()> {
    let mut strings = Strings(IndexSet::from_iter(["".into()]));
    let (mut message, mut code) = (schema::Profile::default(), code::Code::new(profile));
    samples::encode(profile, &mut code, &mut strings, &mut message, &mut gzip)?;
    let kernel = code.write(&mut strings, &mut message);
    let notes = notes::Notes::new(profile, about, kernel).to_comment();
    message.comment.push(strings.add(notes.into()));
    if let Some((start, duration)) = about.time {
        message.time_nanos = start
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos() as i64;
        message.duration_nanos = duration.as_nanos() as i64;
    }
    message.string_table = strings.0.into_iter().map(Cow::into_owned).collect();
    gzip.write_all(&message.encode_to_vec())?;
    gzip.try_finish()
}

struct Strings<'a>(IndexSet<Cow<'a, str>, RandomState>);

impl<'a> Strings<'a> {
    fn index(&mut self, text: &'a str) -> i64 {
        self.add(text.into())
    }

    fn add(&mut self, text: Cow<'a, str>) -> i64 {
        self.0.insert_full(text).0 as i64
    }

    fn value_type(&mut self, (kind, unit): (&'a str, &'a str)) -> schema::ValueType {
        schema::ValueType {
            r#type: self.index(kind),
            unit: self.index(unit),
        }
    }
}

/// IDs are indices plus one, since 0 means none.
fn id(index: usize) -> u64 {
    index as u64 + 1
}
