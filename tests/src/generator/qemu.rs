//! Runs a program under qemu-user and reads its debug log.
//!
//! `in_asm` gives the extent of each block when it is translated, `exec` with `nochain` names every
//! block that runs, `page` says where the program and its interpreter are, and `strace` shows the
//! libraries being mapped.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use object::Endianness;
use object::elf::{FileHeader32, FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

use super::x86::{Code, bitness};
use super::{Block, Exit, Log, Mapping};

pub const QEMU: &str = "qemu-x86_64";
const PAGE: u64 = 4096;
const PIPE_BYTES: usize = 1 << 20;

/// Logs `program` until it exits, or to the end of the block that reaches `limit` instructions.
pub fn record(program: &Path, arguments: &[&str], limit: u64, must_succeed: bool) -> Result<Log> {
    // QEMU refuses other files without a word.
    let file = std::fs::read(program)?;
    let emulator = match bitness(&file).context("it is not an ELF program")? {
        _ if super::a64::is_a64(&file) => "qemu-aarch64",
        32 => "qemu-i386",
        _ => QEMU,
    };
    let (reader, writer) = std::io::pipe()?;
    rustix::pipe::fcntl_setpipe_size(&reader, PIPE_BYTES)?;
    let errors = tempfile::NamedTempFile::new()?;
    // The shell gives the log a descriptor of its own, apart from what the program prints.
    let mut qemu = Command::new("/bin/sh")
        .args(["-c", r#"exec "$@" 9>&1 >/dev/null"#, "sh"])
        .arg(super::recording::find(emulator)?)
        .args(["-d", "in_asm,exec,nochain,page,strace", "-D", "/dev/fd/9"])
        .args(["-seed", "1", "-U", "PWD"])
        .arg(program)
        .args(arguments)
        .env_clear()
        .env("PYTHONHASHSEED", "0")
        .env("PERL_HASH_SEED", "0")
        .stdin(Stdio::null())
        .stdout(writer)
        .stderr(errors.reopen()?)
        .spawn()
        .context("starting qemu-user")?;
    let mut lines = BufReader::with_capacity(PIPE_BYTES, Batched(reader));
    let log = Parser::new(program, limit).parse(&mut lines);
    if !matches!(log, Ok((_, End::Exited))) {
        qemu.kill()?;
    }
    let status = qemu.wait()?;
    let (log, end) = log?;
    let errors = std::io::read_to_string(File::open(errors.path())?).unwrap_or_default();
    ensure!(
        end == End::Limit || status.success() || !must_succeed,
        "it ended with {status}\n{}",
        errors.trim()
    );
    Ok(log)
}

/// QEMU writes a line at a time. Letting the pipe fill saves a wake-up for each.
struct Batched(std::io::PipeReader);

impl Read for Batched {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        std::thread::sleep(Duration::from_millis(2));
        self.0.read(buffer)
    }
}

#[derive(PartialEq)]
enum End {
    Exited,
    Limit,
}

#[derive(Default)]
struct Parser {
    program: PathBuf,
    interpreter: Option<PathBuf>,
    code: Code,
    open_files: HashMap<u64, PathBuf>,
    /// An executable `mmap` whose result is still to come.
    mapping: Option<Mapping>,
    /// The extent so far of the block being translated.
    translated: Option<Range<u64>>,
    by_start: HashMap<u64, u32>,
    blocks: Vec<Block>,
    /// For each block, whether it ends in a `rep` instruction.
    repeats: Vec<bool>,
    path: Vec<u32>,
    remaining: u64,
}

impl Parser {
    fn new(program: &Path, limit: u64) -> Self {
        Self {
            program: program.into(),
            remaining: limit,
            ..Self::default()
        }
    }

    fn parse(mut self, lines: &mut impl BufRead) -> Result<(Log, End)> {
        let mut line = Vec::new();
        let (next, end) = loop {
            line.clear();
            if lines.read_until(b'\n', &mut line)? == 0 {
                break (self.previous().map_or(0, |block| block.end), End::Exited);
            }
            if !line.starts_with(b"Trace ") {
                self.note(String::from_utf8_lossy(&line).trim_end())?;
                continue;
            }
            // Trace CPU: HOST_CODE [CS_BASE/PC/FLAGS/CFLAGS] SYMBOL
            ensure!(
                line.starts_with(b"Trace 0:"),
                "the program started a second thread"
            );
            let start = line.split(|&byte| byte == b'/').nth(1);
            let start = hex(str::from_utf8(start.context("a short Trace line")?)?)?;
            if !self.execute(start)? {
                break (start, End::Limit);
            }
        };
        let Self {
            code, blocks, path, ..
        } = self;
        Ok((
            Log {
                bitness: code.bitness,
                mappings: code.mappings,
                blocks,
                path,
                next,
            },
            end,
        ))
    }

    fn previous(&self) -> Option<&Block> {
        self.path.last().map(|index| &self.blocks[*index as usize])
    }

    /// Appends the block at `start`, unless the log is full.
    fn execute(&mut self, start: u64) -> Result<bool> {
        if let Some(range) = self.translated.take() {
            self.by_start.insert(range.start, self.blocks.len() as u32);
            let (block, repeats) = self.code.block(range)?;
            self.blocks.push(block);
            self.repeats.push(repeats);
        }
        if let Some(&index) = self.path.last() {
            let previous = &self.blocks[index as usize];
            // QEMU runs `rep` as a loop; the hardware retires it once.
            if self.repeats[index as usize] && start == previous.last() {
                return Ok(true);
            }
            ensure!(
                previous.leads_to(start),
                "control went from {:#x} to {start:#x}: asynchronous signals cannot be logged",
                previous.last()
            );
        }
        if self.remaining == 0 {
            return Ok(false);
        }
        let index = self.by_start.get(&start);
        let index = *index.with_context(|| format!("no translation of {start:#x} was logged"))?;
        let length = self.blocks[index as usize].addresses.len();
        self.remaining = self.remaining.saturating_sub(length as u64);
        self.path.push(index);
        Ok(true)
    }

    /// Takes in any line but an executed block.
    fn note(&mut self, line: &str) -> Result<()> {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        if let Some(address) = first
            .strip_prefix("0x")
            .and_then(|word| word.strip_suffix(':'))
        {
            let is_byte = |word: &&str| word.len() == 2 && hex(word).is_ok();
            let address = hex(address)?;
            let end = match self.code.is_a64() {
                true => address + 4,
                false => address + rest.split_whitespace().take_while(is_byte).count() as u64,
            };
            self.translated.get_or_insert(address..end).end = end;
        } else if first == "start_code" {
            let elf = Elf::read(&self.program)?;
            let lowest = elf.code.iter().map(|segment| segment.start).min();
            let bias = hex(rest)? - lowest.context("the program has no code")?;
            self.interpreter = elf.load(bias, &mut self.code)?;
        } else if first == "entry" {
            if let Some(interpreter) = &self.interpreter {
                let elf = Elf::read(interpreter)?;
                let bias = hex(rest)? - elf.entry;
                elf.load(bias, &mut self.code)?;
            }
        } else if self
            .previous()
            .is_some_and(|block| block.exit == Exit::Syscall)
        {
            self.system_call(rest)?;
        }
        Ok(())
    }

    fn system_call(&mut self, call: &str) -> Result<()> {
        let result = call.rsplit_once("= ").map(|(_, result)| result);
        match call.split_once('(') {
            Some(("open" | "openat", arguments)) => {
                let descriptor = result.and_then(|result| result.parse().ok());
                if let (Some(descriptor), Some(path)) = (descriptor, arguments.split('"').nth(1)) {
                    self.open_files.insert(descriptor, path.into());
                }
            }
            Some(("mmap", arguments)) if arguments.contains("PROT_EXEC") => {
                let arguments: Vec<_> = arguments.split([',', ')']).collect();
                let [_, length, _, _, descriptor, offset, ..] = arguments[..] else {
                    bail!("cannot read `{call}`");
                };
                if let Some(path) = descriptor
                    .parse()
                    .ok()
                    .and_then(|fd| self.open_files.get(&fd))
                {
                    self.mapping = Some(Mapping {
                        path: path.canonicalize()?,
                        start: 0,
                        length: length.parse::<u64>()?.next_multiple_of(PAGE),
                        offset: hex(offset)?,
                    });
                }
            }
            Some(("execve" | "fork" | "vfork" | "clone", _)) => {
                bail!("the program started another thread or program");
            }
            _ => {}
        }
        // A table of pages comes between an `mmap` and its result.
        if let Some(result) = result
            && let Some(mapping) = self.mapping.take()
            && let Ok(start) = hex(result)
        {
            self.code.map(Mapping { start, ..mapping })?;
        }
        Ok(())
    }
}

fn hex(text: &str) -> Result<u64> {
    u64::from_str_radix(text.trim_start().trim_start_matches("0x"), 16)
        .with_context(|| format!("`{text}` in QEMU's log is not a hexadecimal number"))
}

/// A file that QEMU loads itself, with no system call in the log.
struct Elf {
    entry: u64,
    /// The executable segments, as linked.
    code: Vec<Mapping>,
    interpreter: Option<PathBuf>,
}

impl Elf {
    fn read(path: &Path) -> Result<Self> {
        let (path, data) = (path.canonicalize()?, std::fs::read(path)?);
        match bitness(&data) {
            Some(32) => Self::parse::<FileHeader32<_>>(path, &data),
            _ => Self::parse::<FileHeader64<_>>(path, &data),
        }
    }

    fn parse<Header: FileHeader<Endian = Endianness>>(path: PathBuf, data: &[u8]) -> Result<Self> {
        let (header, endian) = (Header::parse(data)?, Endianness::Little);
        let mut elf = Self {
            entry: header.e_entry(endian).into(),
            code: Vec::new(),
            interpreter: None,
        };
        for segment in header.program_headers(endian, data)? {
            if let Some(interpreter) = segment.interpreter(endian, data)? {
                elf.interpreter = Some(str::from_utf8(interpreter)?.into());
            }
            if segment.p_type(endian) == PT_LOAD && segment.p_flags(endian) & PF_X != 0 {
                elf.code.push(Mapping {
                    path: path.clone(),
                    start: segment.p_vaddr(endian).into(),
                    length: segment.p_filesz(endian).into(),
                    offset: segment.p_offset(endian).into(),
                });
            }
        }
        Ok(elf)
    }

    /// Maps the segments `bias` above their linked addresses, and returns the interpreter.
    fn load(self, bias: u64, code: &mut Code) -> Result<Option<PathBuf>> {
        for segment in self.code {
            let slack = segment.start % PAGE;
            code.map(Mapping {
                start: segment.start + bias - slack,
                length: (segment.length + slack).next_multiple_of(PAGE),
                offset: segment.offset - slack,
                ..segment
            })?;
        }
        Ok(self.interpreter)
    }
}
