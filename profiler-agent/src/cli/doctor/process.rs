//! `doctor --pid`: what a process lacks for whole, named stacks.

mod runtime;

use std::io::Write;
use std::ops::Range;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::check::Check;
use crate::image::{Image, Images, Source};
use crate::jit::Runtime;
use crate::process::{Account, Processes};
use crate::record::TaskId;
use runtime::Language;

/// How many places of each file are tried.
const PROBES: u64 = 200;

/// A file of code that the process maps.
struct Mapped {
    image: Rc<Image>,
    /// The file offsets of its code.
    code: Range<u64>,
}

/// Exits with a failure only if the process cannot be looked at.
pub fn execute(pid: u32) -> Result<ExitCode> {
    let account = Account::read(pid).with_context(|| format!("there is no process {pid}"))?;
    let (tid, comm) = thread_with_memory(pid)?;
    let (mut processes, mut images) = (Processes::new(true), Images::new(Source::Live));
    let process = processes.sampled(TaskId { pid, tid }, 0, Some(&comm));
    ensure!(!process.space.is_empty(), "process {pid} has just ended");

    let (mut files, mut generates_code) = (Vec::<Mapped>::new(), false);
    for mapping in process.space.iter() {
        let image = mapping.image(tid, &mut images);
        let path = &*image.module.path;
        if mapping.may_be_generated(&image) {
            generates_code |= !matches!(path, "[vsyscall]" | "[uprobes]" | "[stack]");
        } else if path.starts_with('/') && files.iter().all(|file| file.image.id != image.id) {
            let text = image.elf().and_then(|elf| elf.section(b".text"));
            let whole = mapping.offset..mapping.offset_of(mapping.end);
            let code = text.map_or(whole, |text| text.offsets.clone());
            files.push(Mapped { image, code });
        }
    }
    let language = Language::of(files.iter().map(|file| &*file.image));
    let mut checks = vec![
        found(&files),
        word_size(&files),
        rules(&files),
        names(&files),
    ];
    let mut jit = Runtime::running(pid, process, account);
    jit.read(&mut images);
    checks.extend(language.checks(tid, &jit, generates_code));

    let mut out = std::io::stdout().lock();
    let name = process.name.as_deref().unwrap_or_default();
    writeln!(out, "Process {pid}, {name}: {language}\n")?;
    checks.iter().try_for_each(|check| write!(out, "{check}"))?;
    Ok(ExitCode::SUCCESS)
}

/// A thread and its name. The main one has no memory once it has exited.
fn thread_with_memory(pid: u32) -> Result<(u32, Vec<u8>)> {
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten() {
        match std::fs::read(thread.path().join("maps")) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                bail!("process {pid} is another user's: run as root, or with CAP_SYS_PTRACE")
            }
            Ok(maps) if !maps.is_empty() => {
                let mut comm = std::fs::read(thread.path().join("comm"))?;
                comm.pop();
                return Ok((thread.file_name().to_string_lossy().parse()?, comm));
            }
            _ => {}
        }
    }
    bail!("process {pid} has no user code: it is a kernel thread, or it has exited")
}

impl Mapped {
    /// The percentage of its code of which `holds` is true.
    fn percent(&self, holds: impl Fn(u64) -> bool) -> u64 {
        let len = (self.code.end - self.code.start).min(u32::MAX.into());
        let probes = (0..PROBES).map(|index| self.code.start.saturating_add(len * index / PROBES));
        100 * probes.filter(|&offset| holds(offset)).count() as u64 / PROBES
    }
}

/// Says `all`, or which files are at fault.
fn of_files(
    files: &[Mapped],
    all: &str,
    fault: &str,
    is_at_fault: impl Fn(&Mapped) -> bool,
) -> Result<String> {
    const SHOWN: usize = 6;
    let mut faulty: Vec<_> = files.iter().filter(|file| is_at_fault(file)).collect();
    faulty.sort_by_key(|file| std::cmp::Reverse(file.code.end - file.code.start));
    let shown = faulty.iter().take(SHOWN);
    let mut list: Vec<_> = shown
        .map(|file| file.image.module.file_name().to_owned())
        .collect();
    list.extend((faulty.len() > SHOWN).then(|| format!("{} more", faulty.len() - SHOWN)));
    ensure!(list.is_empty(), "{fault}: {}", list.join(", "));
    Ok(all.into())
}

fn found(files: &[Mapped]) -> Check {
    Check {
        name: "files",
        finding: of_files(
            files,
            "every file of code can be read",
            "cannot be read",
            |file| !file.image.is_readable(),
        ),
        remedy: "Run as root. A library that was deleted or replaced takes CAP_SYS_ADMIN, or a restart of the process.",
    }
}

fn word_size(files: &[Mapped]) -> Check {
    let is_32_bit = |file: &Mapped| file.image.elf().is_some_and(|elf| !elf.is_64_bit);
    Check {
        name: "64-bit",
        finding: (!files.iter().any(is_32_bit))
            .then(|| "its stacks are unwound by rules".into())
            .context("it is 32-bit, so its stacks count as truncated"),
        remedy: "Build it with -fno-omit-frame-pointer to see callers.",
    }
}

fn rules(files: &[Mapped]) -> Check {
    let lacks_rules = |file: &Mapped| {
        let has_rule = |offset: u64| {
            let mut is_covered = false;
            file.image
                .visit_frames(offset..offset.saturating_add(1), |function| {
                    is_covered |= function.range.contains(&offset)
                });
            is_covered
        };
        // Go keeps frame pointers. A small library is mostly the linker's stubs, which have no rules.
        let elf = file.image.elf().filter(|elf| elf.is_64_bit && !elf.is_go());
        elf.is_some() && file.code.end - file.code.start >= 512 && file.percent(has_rule) < 40
    };
    Check {
        name: "unwind rules",
        finding: of_files(
            files,
            "no file lacks them",
            "most code has none in",
            lacks_rules,
        ),
        remedy: "Build with -fasynchronous-unwind-tables (Rust: -C force-unwind-tables), or with frame pointers.",
    }
}

fn names(files: &[Mapped]) -> Check {
    let lacks_names = |file: &Mapped| {
        let unnamed = format!("{}+0x", file.image.module.file_name());
        let is_named = |offset| !file.image.function(offset).name.starts_with(&unnamed);
        file.image.is_readable() && file.percent(is_named) < 70
    };
    Check {
        name: "symbols",
        finding: of_files(
            files,
            "the functions of every file have names",
            "much code shows as file+0xoffset in",
            lacks_names,
        ),
        remedy: "They are stripped. Keep their symbols, or install their -dbgsym or -debuginfo packages.",
    }
}
