use std::fs::File;
use std::io::{Seek, Write};

use super::*;

const ANY: Trust = Trust {
    owner: None,
    since: UNIX_EPOCH,
};

/// A file, and a listing that follows it.
struct Followed(File, Listing);

impl Followed {
    fn new(format: Format) -> Self {
        Self(tempfile::tempfile().unwrap(), Listing::new(format))
    }

    fn append(&mut self, bytes: &[u8], trust: Trust) {
        self.0.write_all(bytes).unwrap();
        self.1.update(self.0.try_clone().ok(), trust);
    }

    fn names<const N: usize>(&mut self, addresses: [u64; N]) -> [String; N] {
        addresses.map(|at| {
            self.1
                .function(at)
                .map_or("-".into(), |found| found.0.to_string())
        })
    }
}

fn record(kind: u32, words: [u64; 3], rest: &[u8]) -> Vec<u8> {
    let head = u64::from(kind) | (56 + rest.len() as u64) << 32;
    let words = [head, 0, 0, 0, words[0], words[1], words[2]];
    [bytemuck::cast_slice(&words), rest].concat()
}

fn dump() -> Vec<u8> {
    [
        bytemuck::cast_slice(&[0x4a69_5444u32, 1, 40, 62, 0, 1, 0, 0, 0, 0]).to_vec(),
        record(0, [0x100, 0x10, 0], b"gone\0code"),
        record(2, [0; 3], b"lines"),
        record(
            0,
            [0x200, 0x10, 1],
            &[&b"a b\0"[..], &[0x90; 3000]].concat(),
        ),
        record(0, [0x108, 0x10, 2], b"moved\0"),
        record(1, [0x108, 0x300, 0x10], &[0; 8]),
    ]
    .concat()
}

const MAP: &[u8] =
    b"100 10 gone\nnonsense\n0x0200 0x00010 a b\r\n108 1 x\n 300\t10  moved\n400 10 cut";

#[test]
fn a_file_reads_the_same_in_any_pieces() {
    for (format, whole) in [(Format::Map, MAP), (Format::Dump, &dump())] {
        for size in [1, 7, 50, 4096] {
            let mut file = Followed::new(format);
            whole.chunks(size).for_each(|piece| file.append(piece, ANY));
            let names = file.names([0x100, 0x20f, 0x210, 0x300, 0x400]);
            assert_eq!(names, ["-", "a b", "-", "moved", "-"], "{format:?} {size}");
        }
    }
}

#[test]
fn damage_does_no_harm() {
    let mut random = fastrand::Rng::with_seed(3);
    for (format, whole) in [(Format::Map, MAP), (Format::Dump, &dump())] {
        for _ in 0..300 {
            let (mut file, mut bytes) = (Followed::new(format), whole.to_vec());
            for _ in 0..4 {
                bytes[random.usize(..whole.len().min(250))] =
                    [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            file.append(&bytes, ANY);
            let names = file.names([0, 0x100, 0x200, 0x300, u64::MAX]);
            assert!(!names.concat().contains(char::is_control));
        }
    }
}

#[test]
fn a_rewritten_map_is_read_again() {
    let mut file = Followed::new(Format::Map);
    file.append(b"100 10 old\n", ANY);
    file.0.rewind().unwrap();
    file.0.write_all(b"200 10 new\n").unwrap();
    assert_eq!(file.names([0x100]), ["-"]);
    file.append(b"300 10 more\n", ANY);
    assert_eq!(file.names([0x100, 0x200, 0x300]), ["-", "new", "more"]);
}

#[test]
fn what_an_earlier_process_wrote_is_skipped() {
    let since = SystemTime::now() - Duration::from_secs(60);
    let (mut file, trust) = (Followed::new(Format::Map), Trust { since, ..ANY });
    file.0.write_all(b"100 10 stale\n").unwrap();
    file.0.set_modified(UNIX_EPOCH).unwrap();
    file.append(b"", trust);
    file.append(b"200 10 own\n", trust);
    assert_eq!(file.names([0x100, 0x200]), ["-", "own"]);
}
