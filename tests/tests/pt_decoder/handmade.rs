//! Packets and code that a test writes out.

use anyhow::{Context, Result};
use profiler_agent::trace::{CodeMapping, CodeMemory, ImageId, Location};
use tempfile::NamedTempFile;
use tests::generator::layout::{self, Sampling, Spacing};
use tests::generator::programs::GZIP;
use tests::generator::pt::Options;
use tests::generator::{Log, Mapping};
use tests::rig;

/// Where [`Code::new`] maps its image.
pub const BASE: u64 = 0x1000;

/// One image of one page.
#[derive(Clone)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub mappings: Vec<CodeMapping>,
    /// The addresses that are traced.
    pub filter: std::ops::Range<u64>,
}

impl Code {
    /// A page of NOPs at [`BASE`], with these instructions at these addresses.
    pub fn new(instructions: &[(u64, &[u8])]) -> Self {
        let mut bytes = vec![0x90; 0x1000];
        for (address, instruction) in instructions {
            bytes[(address - BASE) as usize..][..instruction.len()].copy_from_slice(instruction);
        }
        let mappings = vec![Self::mapped_at(BASE)];
        Self {
            bytes,
            mappings,
            filter: 0..u64::MAX,
        }
    }

    pub fn mapped_at(start: u64) -> CodeMapping {
        CodeMapping {
            start,
            end: start + 0x1000,
            image: ImageId(0),
            offset: 0,
        }
    }
}

impl CodeMemory for Code {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let holds = |mapping: &&CodeMapping| mapping.start <= address && address < mapping.end;
        self.mappings.iter().find(holds).copied()
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        let mut rest = self.bytes.get(at.offset as usize..).unwrap_or_default();
        std::io::Read::read(&mut rest, into).expect("a slice can be read")
    }

    fn is_traced(&mut self, address: u64) -> bool {
        self.filter.contains(&address)
    }
}

/// Assembles packets that are separated by commas. Numbers are hexadecimal.
///
/// `sync ADDRESS [TSC]` is a whole PSB+ in 64-bit mode. An address of four digits is sent in two
/// bytes, and any other in six.
pub fn assemble(text: &str) -> Vec<u8> {
    text.split(',').flat_map(packet).collect()
}

fn packet(text: &str) -> Vec<u8> {
    let words: Vec<_> = text.split_whitespace().collect();
    let number = |word| u64::from_str_radix(word, 16).expect("a hexadecimal number");
    let with =
        |header: &[u8], value: u64, length| [header, &value.to_le_bytes()[..length]].concat();
    let ip = |header: u8| match words.get(1) {
        None => vec![header],
        Some(word) if word.len() == 4 => with(&[header | 1 << 5], number(word), 2),
        Some(word) => with(&[header | 3 << 5], number(word), 6),
    };
    match words[..] {
        ["sync", address] => assemble(&format!("psb, mode 64, fup 0{address}, psbend")),
        ["sync", address, tsc] => {
            assemble(&format!("psb, tsc {tsc}, mode 64, fup 0{address}, psbend"))
        }
        ["psb"] => [0x02, 0x82].repeat(8),
        ["psbend"] => vec![0x02, 0x23],
        ["ovf"] => vec![0x02, 0xf3],
        ["tsc", tsc] => with(&[0x19], number(tsc), 7),
        ["tma", ctc, fast] => with(&[0x02, 0x73], number(ctc) | number(fast) << 24, 5),
        ["mtc", ctc] => with(&[0x59], number(ctc), 1),
        ["cbr", ratio] => with(&[0x02, 0x03], number(ratio), 2),
        ["cyc", cycles] if number(cycles) < 32 => with(&[], number(cycles) << 3 | 3, 1),
        ["mode", "16"] => vec![0x99, 0x00],
        ["mode", "64"] => vec![0x99, 0x01],
        ["mode", "32"] => vec![0x99, 0x02],
        ["tsx", "commit"] => vec![0x99, 0x20],
        ["tsx", "begin"] => vec![0x99, 0x21],
        ["tsx", "abort"] => vec![0x99, 0x22],
        ["tnt", outcomes] => {
            let taken = outcomes.bytes().map(|outcome| u64::from(outcome == b'T'));
            match taken.fold(1, |bits, taken| bits << 1 | taken) {
                bits @ ..0x80 => with(&[], bits << 1, 1),
                bits => with(&[0x02, 0xa3], bits, 6),
            }
        }
        ["tip", ..] => ip(0x0d),
        ["pge", ..] => ip(0x11),
        ["pgd", ..] => ip(0x01),
        ["fup", ..] => ip(0x1d),
        ["raw", ref bytes @ ..] => bytes.iter().map(|byte| number(byte) as u8).collect(),
        _ => panic!("`{text}` is no packet"),
    }
}

/// A perf.data file whose one AUX sample is `trace`, and the file of `code` that it names.
///
/// Without the tools to make and read it, the test is skipped as by [`rig::require`].
pub fn perf_file(code: &Code, trace: &[u8]) -> Result<Option<[NamedTempFile; 2]>> {
    if !rig::require_programs(&["perf", "qemu-x86_64"]) {
        return Ok(None);
    }
    let (data, image) = (NamedTempFile::new()?, NamedTempFile::new()?);
    std::fs::write(&image, &code.bytes)?;
    // The file of any short run serves, once its mapping and its sample are replaced.
    let mut log = Log::record(GZIP, Some(1))?;
    log.mappings = vec![Mapping {
        path: image.path().into(),
        start: BASE,
        length: code.bytes.len() as u64,
        offset: 0,
    }];
    let options = Options {
        tsc: false,
        ..Options::default()
    };
    let sampling = Sampling {
        size: 1024,
        spacing: Spacing::Gaps,
    };
    let mut capture = layout::thread_samples(&log, &options, sampling);
    let at = memchr::memmem::find(&capture.file, &capture.samples[0]).context("no sample")?;
    let sample = &mut capture.file[at..][..sampling.size];
    sample.fill(0);
    sample[sampling.size - trace.len()..].copy_from_slice(trace);
    std::fs::write(&data, &capture.file)?;
    Ok(Some([data, image]))
}
