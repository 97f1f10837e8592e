//! The sites of the functions that have a name.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::body::Body;
use super::callers::return_places;
use super::code::Code;
use super::entry::{Entry, argument};
use super::exits::{Exits, ordinary};
use super::instruction::Flow;
use super::lookup::{Instance, Lookup};
use super::{Found, Key, MAX_SITES, Role, Site};

/// Through how many tail calls a function's exits are followed.
const MAX_DEPTH: u8 = 8;

/// The sites that time calls.
pub fn calls(code: &Code<'_>, lookup: &Lookup) -> Result<Found> {
    let mut functions = Vec::new();
    for instance in instances(code, lookup)? {
        let body = ordinary(Body::from(code, instance.start)?)?;
        let entry = Entry::find(&body, instance.start, false)?;
        functions.push((instance, body, entry));
    }
    let entries = (functions.iter())
        .filter(|(.., entry)| !entry.is_past_check)
        .map(|(instance, ..)| instance.start)
        .collect();
    let through = |depth| -> Result<(Found, Result<Vec<Site>>)> {
        let (mut found, mut ends) = (Found::default(), Vec::new());
        for (instance, body, entry) in &functions {
            let exits = Exits::find(code, body, &instance.cold, &entries, depth)?;
            // Of several instances, one may be for the case that fails.
            if exits.returns.is_empty() && exits.tail_calls.is_empty() {
                continue;
            }
            let site = |instruction, role| code.site(instruction, role, key(body.piece.is_go));
            found.sites.push(site(&entry.instruction, Role::Entry)?);
            for jump in &exits.reentries {
                found.sites.push(site(jump, Role::Reentry)?);
            }
            ends.extend(exits.returns.iter().map(|one| site(one, Role::Return)));
            for (jump, target) in &exits.tail_calls {
                ends.push(site(jump, Role::TailCall));
                let name = target.map_or("a function pointer".into(), |target| code.name(target));
                found.tail_calls.push(name);
            }
        }
        ensure!(!found.sites.is_empty(), NeverReturns);
        Ok((found, ends.into_iter().collect()))
    };
    let complete = |(mut found, ends): (Found, Result<Vec<Site>>)| {
        found.sites.extend(ends?);
        found.finish()
    };
    let at_callers = || {
        let (mut found, _) = through(MAX_DEPTH).or_else(|_| through(0)).ok()?;
        let starts: BTreeSet<u64> = functions.iter().map(|(one, ..)| one.start).collect();
        // Go's tables have the address of every function, in a form that is not searched for.
        let is_go = functions.iter().any(|(_, body, _)| body.piece.is_go);
        let places = (!is_go).then(|| return_places(code, &starts))??;
        let ends = (places.iter()).map(|place| code.site(place, Role::AfterCall, Key::Thread));
        found.tail_calls.clear();
        complete((found, ends.collect())).ok()
    };
    match through(MAX_DEPTH).and_then(complete) {
        Ok(found) if found.tail_calls.is_empty() => Ok(found),
        Ok(found) => Ok(at_callers().unwrap_or(found)),
        Err(error) if error.is::<NeverReturns>() => Err(error),
        // The trouble may be in a function that this one jumps to.
        Err(error) => {
            let shallow = |depth| through(depth).and_then(complete).ok();
            let shallow = || [2, 1, 0].into_iter().find_map(shallow);
            at_callers().or_else(shallow).ok_or(error)
        }
    }
}

#[derive(Debug)]
struct NeverReturns;

impl std::fmt::Display for NeverReturns {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("it never returns; a pair such as 'begin..end > 2ms' can time a part of it")
    }
}

/// The sites of one point of a pair.
pub fn points(
    code: &Code<'_>,
    lookup: &Lookup,
    role: Role,
    number: Option<u8>,
) -> Result<Vec<Site>> {
    let site = |instance: &Instance| {
        let is_go = code.go_function(instance.start).is_some();
        let key = match number {
            Some(_) if instance.has_other_arguments => bail!(
                "the compiler has changed its arguments, in {}",
                code.name(instance.start)
            ),
            Some(number) => Key::Argument(argument(&code.arch, is_go, number)?),
            None => key(is_go),
        };
        let body = match Body::from(code, instance.start) {
            Ok(body) => body,
            Err(error) if is_go => return Err(error),
            // Its symbol is proof enough of its first instruction.
            Err(_) => return code.site(&code.instruction(instance.start)?, role, key),
        };
        let entry = Entry::find(&body, instance.start, number.is_some())?;
        let loops = body.iter().any(|one| one.target() == Some(instance.start));
        ensure!(
            role == Role::End || entry.is_past_check || !loops,
            "its first instruction is in a loop, so each round would begin anew"
        );
        code.site(&entry.instruction, role, key)
    };
    instances(code, lookup)?.into_iter().map(site).collect()
}

fn key(is_go: bool) -> Key {
    if is_go { Key::Goroutine } else { Key::Thread }
}

/// Those that calls go to, unless one cannot be probed.
fn instances<'a>(code: &Code<'_>, lookup: &'a Lookup) -> Result<Vec<&'a Instance>> {
    let all = &lookup.instances;
    ensure!(
        all.len() <= MAX_SITES,
        "more than {MAX_SITES} functions have that name; add its template arguments or parameters"
    );
    ensure!(
        !all.iter().any(|instance| instance.is_indirect),
        "it is an IFUNC, which only chooses among functions for each kind of CPU; name the one that a profile shows"
    );
    ensure!(
        !all.iter().any(|instance| instance.is_cold),
        "it is a part of a function; name that function, without `.cold`"
    );
    let mut kept = Vec::new();
    for instance in all {
        let Some(function) = code.go_function(instance.start) else {
            ensure!(
                !code.elf.is_go() || code.image.go().is_some(),
                "Go before 1.17 keeps the goroutine in no register"
            );
            kept.push(instance);
            continue;
        };
        // A wrapper for the other calling convention, or for one type, has its function's name.
        let is_other = |to| to != instance.start && all.iter().any(|other| other.start == to);
        let body = Body::from(code, instance.start).ok();
        let mut flows = body.iter().flat_map(Body::iter).map(|one| one.flow);
        if flows.any(|flow| matches!(flow, Flow::Call(Some(to)) | Flow::Jump(to) if is_other(to))) {
            continue;
        }
        ensure!(
            lookup.has_go_registers,
            "Go before 1.17 (1.18 on arm64) does not keep its goroutine and arguments in registers"
        );
        ensure!(
            !function.is_assembly && !instance.is_abi0,
            "it is Go assembly (ABI0), which need not keep the goroutine in a register; name its caller"
        );
        kept.push(instance);
    }
    Some(kept)
        .filter(|kept| !kept.is_empty())
        .context("the functions of that name only call each other")
}
