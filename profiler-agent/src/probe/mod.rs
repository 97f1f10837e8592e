//! What a trigger's rule means, and where in a file to probe for it. Nothing here calls the kernel.
//!
//! There are no return probes. They replace a return address, which crashes Go programs, breaks C++
//! exceptions and hides the caller from the unwinder. Instead a function is decoded, and its return
//! instructions are probed. `docs/trigger-rules.md` has the rules' syntax and what is refused.

mod a64;
mod body;
mod callers;
mod code;
mod entry;
mod exits;
mod function;
mod instruction;
mod lookup;
mod missing;
mod near;
mod pattern;
mod rule;
mod site;
mod tables;
#[cfg(test)]
mod tests;
mod usdt;
mod x86;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use missing::{explain_missing, explain_missing_target};
pub use rule::{Name, Point, Rule, Subject, Target};
pub use site::{Found, Key, MAX_SITES, Operand, Role, Site};

use crate::image::Image;
use body::Body;
use code::Code;
use instruction::Flow;
use lookup::Lookup;

/// Where to probe `file` for `rule`. An error says why it has the name but cannot be probed.
pub fn sites(rule: &Rule, file: &File, path: &Path) -> Result<Found> {
    sites_in(rule, &Image::of_file(file.try_clone()?, path))
}

/// The same for an image, whose debug file is also looked for under its own root.
pub fn sites_in(rule: &Rule, image: &Image) -> Result<Found> {
    let refusal =
        |what: &dyn std::fmt::Display| format!("cannot probe `{what}` in {}", image.module.path);
    match &rule.subject {
        Subject::Syscall { .. } => Ok(Found::default()),
        Subject::Function(name) => {
            named(image, name, function::calls).with_context(|| refusal(&name.function))
        }
        Subject::Pair { begin, end } => {
            let mut both = Found::default();
            for (point, role) in [(begin, Role::Begin), (end, Role::End)] {
                let found = points(image, point, role).with_context(|| refusal(point))?;
                both.sites.extend(found.sites);
                both.near.extend(found.near);
            }
            both.finish().with_context(|| refusal(&rule.subject))
        }
    }
}

/// The site at a return address that a [`Role::TailCall`] has shown, given as a file offset.
///
/// A program can put anything on its stack, so the address must follow a call in proven code.
pub fn after_call(image: &Image, offset: u64, key: Key) -> Result<Site> {
    let mut code = Code::new(image, Vec::new())?;
    let address = code.elf.address(offset).context("it is not in the file")?;
    if code.piece(address).is_err() {
        let mut sized = Vec::new();
        image.list_functions(|symbol| {
            sized.extend(
                Some(&symbol.addresses)
                    .filter(|own| own.contains(&address))
                    .cloned(),
            )
        });
        code = Code::new(image, sized)?;
    }
    let body = Body::around(&code, address)?;
    let before = body.holding(address.wrapping_sub(1));
    ensure!(
        before.is_some_and(|call| matches!(call.flow, Flow::Call(_)) && call.end() == address),
        "{address:#x} follows no call"
    );
    code.site(
        body.at(address).context("it is data")?,
        Role::AfterCall,
        key,
    )
}

fn points(image: &Image, point: &Point, role: Role) -> Result<Found> {
    match &point.target {
        Target::Usdt { provider, name } => {
            usdt::points(image, (provider, name), role, point.argument)
        }
        Target::Function(name) => named(image, name, |code, lookup| {
            Ok(Found {
                sites: function::points(code, lookup, role, point.argument)?,
                ..Found::default()
            })
        }),
    }
}

/// What `find` makes of the functions called `name`, if there are any.
fn named(
    image: &Image,
    name: &Name,
    find: impl Fn(&Code<'_>, &Lookup) -> Result<Found>,
) -> Result<Found> {
    if !name.admits(Path::new(&*image.module.path)) {
        return Ok(Found::default());
    }
    let mut lookup = Lookup::new(image, &name.function);
    if lookup.instances.is_empty() {
        return Ok(Found {
            near: lookup.near,
            ..Found::default()
        });
    }
    find(
        &Code::new(image, std::mem::take(&mut lookup.sized))?,
        &lookup,
    )
}
