//! The packet layer alone, against `perf report -D`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use profiler_agent::trace::pt::{Packet, packets};
use tests::reference::same;
use tests::rig;

use crate::handmade::{Code, assemble, perf_file};

/// A buffer of trace, and perf's line for each packet from the first PSB on, by offset.
#[derive(Default)]
struct Dump {
    bytes: Vec<u8>,
    lines: Vec<(usize, String)>,
}

fn dump(file: &Path) -> Result<Vec<Dump>> {
    let mut perf = Command::new("perf");
    let text = rig::output(perf.args(["report", "-D", "--force", "-i"]).arg(file))?;
    let buffers = text.split("Intel Processor Trace data").skip(1);
    let parse = |buffer: &str| {
        let mut dump = Dump::default();
        let lines = buffer.lines().skip(1);
        for line in lines.take_while(|line| line.starts_with(".  ")) {
            let (bytes, text) = line[13..].split_at_checked(49).context("a short line")?;
            if text != "PAD" && (text == "PSB" || !dump.lines.is_empty()) {
                dump.lines.push((dump.bytes.len(), text.to_owned()));
            }
            for byte in bytes.split_whitespace() {
                dump.bytes.push(u8::from_str_radix(byte, 16)?);
            }
        }
        Ok(dump)
    };
    buffers.map(parse).collect()
}

/// How perf's line for `packet` begins.
fn describe(packet: Packet) -> String {
    use Packet::*;
    match packet {
        Tnt { bits, count } => {
            let outcome = |bit: u8| ['N', 'T'][(bits >> bit) as usize & 1];
            let outcomes: String = (0..count).rev().map(outcome).collect();
            format!("TNT {outcomes} ({count})")
        }
        Tip(ip) | TipPge(ip) | TipPgd(ip) | Fup(ip) => {
            let name = match packet {
                Tip(_) => "TIP",
                TipPge(_) => "TIP.PGE",
                TipPgd(_) => "TIP.PGD",
                _ => "FUP",
            };
            match ip.map(|ip| ip.expand(0) & 0xffff_ffff_ffff) {
                Some(payload) => format!("{name} {payload:#x}"),
                None => format!("{name} no ip"),
            }
        }
        ModeExec(bits) => format!("MODE.Exec IF:0 {bits}"),
        ModeTsx {
            in_transaction,
            aborted,
        } => {
            let [aborted, open] = [aborted, in_transaction].map(u8::from);
            format!("MODE.TSX TXAbort:{aborted} InTX:{open}")
        }
        Pad | Psb | PsbEnd | Ovf => format!("{packet:?}").to_uppercase(),
        TraceStop => "TraceSTOP".into(),
        Tsc(tsc) => format!("TSC {tsc:#x}"),
        Mtc(ctc) => format!("MTC {ctc:#x}"),
        Tma { ctc, fast_counter } => format!("TMA CTC {ctc:#x} FC {fast_counter:#x}"),
        CorruptTma => "corrupt TMA".into(),
        Cyc(cycles) => format!("CYC {cycles:#x}"),
        Cbr(ratio) => format!("CBR {ratio:#x}"),
        Pip { cr3, non_root } => format!("PIP {:#x} (NR={})", cr3 >> 5, u8::from(non_root)),
        Vmcs(address) => format!("VMCS {:#x}", address >> 12),
        Mnt(payload) => format!("MNT {payload:#x}"),
        Ptw { payload, fup } => format!("PTWRITE {payload:#x} IP:{}", u8::from(fup)),
        ExStop { fup } => format!("EXSTOP IP:{}", u8::from(fup)),
        Mwait(payload) => format!("MWAIT {payload:#x}"),
        Pwre(payload) => format!("PWRE {payload:#x}"),
        Pwrx(payload) => format!("PWRX {payload:#x}"),
        Bbp { kind, item_bytes } => format!("BBP SZ {item_bytes}-byte Type {kind:#x}"),
        Bip { id, payload } => format!("BIP ID {id:#04x} Value {payload:#x}"),
        Bep { fup } => format!("BEP IP:{}", u8::from(fup)),
        Cfe { kind, vector, fup } => {
            format!(
                "CFE IP:{} Type {kind:#04x} Vector {vector:#x}",
                u8::from(fup)
            )
        }
        Evd { kind, payload } => format!("EVD Type {kind:#04x} Payload {payload:#x}"),
    }
}

/// Requires that we list each packet of `file` as perf does, and returns the packets.
fn as_perf(file: &Path) -> Result<Vec<Packet>> {
    let mut all = Vec::new();
    for Dump { bytes, mut lines } in dump(file)? {
        let mut ours = Vec::new();
        let outcome = packets(&bytes, |offset, packet| {
            if packet != Packet::Pad {
                ours.push((offset, describe(packet)));
                all.push(packet);
            }
        });
        assert_eq!(outcome.total_errors(), 0);
        for ((_, line), (_, start)) in lines.iter_mut().zip(&ours) {
            if line.starts_with(&format!("{start} ")) {
                line.truncate(start.len());
            }
        }
        same(&ours, &lines)?;
    }
    Ok(all)
}

#[test]
fn real_captures_parse_as_in_perf() -> Result<()> {
    let (Some(file), Some(piped), true) = (
        rig::corpus("intel-pt/quipper-intel_pt-4.14/perf.data.intel_pt-4.14"),
        rig::corpus("intel-pt/quipper-piped.intel_pt-4.14/perf.data.piped.intel_pt-4.14"),
        rig::require_programs(&["perf"]),
    ) else {
        return Ok(());
    };
    let found = as_perf(&file)?;
    let count = |name| {
        found
            .iter()
            .filter(|packet| describe(**packet).split(' ').next() == Some(name))
            .count()
    };
    let counts = ["PSB", "TNT", "TIP", "MTC"].map(count);
    assert_eq!(counts, [10, 69_516, 12_039, 2_802]);
    assert!(as_perf(&piped)?.len() > 50_000);
    Ok(())
}

#[test]
fn a_raw_capture_has_no_bad_packet() -> Result<()> {
    if let Some(file) = rig::corpus("intel-pt/keeper-raw/traced_data.bin") {
        let bytes = std::fs::read(file)?;
        let outcome = packets(&bytes, |_, _| {});
        assert_eq!(outcome.total_errors(), 0);
        assert_eq!(outcome.decoded_bytes, bytes.len() as u64);
    }
    Ok(())
}

#[test]
fn every_kind_of_packet_parses_as_in_perf() -> Result<()> {
    let text = "psb, tsc 123456789abcde, raw 02 73 34 12 0 ff 1, raw 02 03 1d 0, mode 32,
        raw 02 43 1 2 3 4 5 6, raw 02 c8 1 2 3 4 5, raw 02 c3 88 1 2 3 4 5 6 7 8, psbend,
        raw 59 33, raw 0b, raw ff ff 02, tsx begin, tsx abort, mode 16, ovf, raw 02 83,
        tnt TNNTTN, tnt TNTTNNTTTNNNTTTTNNNNTTTTTNNNNNTTTTTTNNNNNNTNTNT,
        tip, pge 1234, pgd 800000001234, raw 5d 1 2 3 4, raw 8d 1 2 3 4 5 6, raw cd 1 2 3 4 5 6 0 0,
        raw 02 12 1 2 3 4, raw 02 b2 1 2 3 4 5 6 7 8, raw 02 c2 1 0 0 0 1 0 0 0, raw 02 22 80 21,
        raw 02 62, raw 02 e2, raw 02 a2 1 2 3 4 5, raw 02 63 81, raw 0c 1 2 3 4, raw 02 63 04,
        raw 59 34, raw 14 1 2 3 4 5 6 7 8, raw 02 b3, raw 0c, raw 02 33, raw 02 13 81 0e,
        raw 02 53 1 1 2 3 4 5 6 7 8";
    if let Some([data, _image]) = perf_file(&Code::new(&[]), &assemble(text))? {
        assert_eq!(as_perf(data.path())?.len(), text.split(',').count());
    }
    Ok(())
}

#[test]
fn each_form_of_address_keeps_its_share_of_the_last() {
    let text = "psb, tip 1234, raw 4d 1 2 3 4, tip 800000001234, tip 700000001234,
        raw 8d 1 2 3 4 5 86, raw cd 1 2 3 4 5 6 7 8";
    let mut addresses = Vec::new();
    packets(&assemble(text), |_, packet| {
        if let Packet::Tip(Some(ip)) = packet {
            addresses.push(ip.expand(0xaaaa_bbbb_cccc_dddd));
        }
    });
    let expected = [
        0xaaaa_bbbb_cccc_1234,
        0xaaaa_bbbb_0403_0201,
        0xffff_8000_0000_1234,
        0x0000_7000_0000_1234,
        0xaaaa_8605_0403_0201,
        0x0807_0605_0403_0201,
    ];
    assert_eq!(addresses, expected);
}
