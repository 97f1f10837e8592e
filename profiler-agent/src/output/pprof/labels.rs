//! An owner and a state as the labels of a sample.

use std::sync::Arc;

use anyhow::{Context, Result};
use prost::Message;

use super::{Strings, schema, wire};
use crate::profile::{Owner, State};

/// The encoded label fields of a sample. pprof has no empty label, and no number 0.
pub fn encode<'a>(owner: &'a Owner, state: Option<State>, strings: &mut Strings<'a>) -> Vec<u8> {
    let uid = owner.uid.map(|uid| uid.to_string()).unwrap_or_default();
    let own = [
        ("comm", (&*owner.comm).into()),
        ("process", (&*owner.process).into()),
        ("workload", (&*owner.workload).into()),
        ("cgroup", owner.cgroup.as_deref().unwrap_or_default().into()),
        ("uid", std::borrow::Cow::from(uid)),
        ("state", state.map_or("", State::name).into()),
    ];
    let more = (owner.labels.iter()).map(|(key, text)| (&**key, (&**text).into()));
    let mut out = Vec::new();
    let mut put = |key, str, num| {
        let label = schema::Label { key, str, num };
        wire::put(wire::LABEL, &label.encode_to_vec(), &mut out);
    };
    for (key, text) in own.into_iter().chain(more) {
        if !text.is_empty() {
            put(strings.index(key), strings.add(text), 0);
        }
    }
    if owner.pid != 0 {
        put(strings.index("pid"), 0, owner.pid.into());
    }
    out
}

/// The way back. `string` looks in the string table.
pub fn decode(
    mut fields: &[u8],
    mut string: impl FnMut(i64) -> Result<Arc<str>>,
) -> Result<(Owner, State)> {
    let (mut owner, mut state, mut more) = (Owner::default(), State::Running, Vec::new());
    while !fields.is_empty() {
        let label = schema::Label::decode(wire::field(&mut fields)?.1)?;
        let (key, text) = (string(label.key)?, string(label.str)?);
        match &*key {
            "comm" => owner.comm = text,
            "process" => owner.process = text,
            "workload" => owner.workload = text,
            "cgroup" => owner.cgroup = Some(text),
            "uid" => owner.uid = Some(text.parse()?),
            "pid" => owner.pid = label.num.try_into()?,
            "state" => {
                let known = State::ALL.into_iter().find(|state| state.name() == &*text);
                state = known.context("a sample has an unknown state")?;
            }
            _ => more.push((key, text)),
        }
    }
    owner.labels = more.into();
    Ok((owner, state))
}
