//! Reads one bucket of a bbolt database that another process has open, as containerd has its own.
//!
//! The writer holds the file's lock, so none is taken. A transaction writes only to pages that the
//! last committed one does not use. So what was read is whole if nothing was committed meanwhile.

use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: u32 = 0xed0c_daed;
const VERSION: u32 = 2;
/// The size of a page's header, of an element, and of a bucket's header.
const UNIT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const IS_BUCKET: u32 = 1;
/// The most that one attempt reads. It also ends any cycle.
const MAX_BYTES: usize = 16 << 20;
const ATTEMPTS: usize = 4;

type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

/// The keys and values in the bucket that `path` leads to.
pub fn bucket(file: &File, path: &[&str]) -> Option<Pairs> {
    for _ in 0..ATTEMPTS {
        let meta = Meta::newest(file)?;
        let mut reader = Reader {
            file,
            page_size: meta.page_size,
            budget: MAX_BYTES,
        };
        let pairs = reader.bucket(meta.root, path);
        if Meta::newest(file)? == meta {
            return pairs;
        }
    }
    None
}

#[derive(Clone, Copy, PartialEq)]
struct Meta {
    page_size: usize,
    root: u64,
    transaction: u64,
}

impl Meta {
    /// The first two pages take turns.
    fn newest(file: &File) -> Option<Self> {
        let first = Self::read(file, 0)?;
        let both = [Some(first), Self::read(file, first.page_size as u64)];
        let valid = both.into_iter().flatten();
        valid.max_by_key(|meta| meta.transaction)
    }

    fn read(file: &File, page: u64) -> Option<Self> {
        let mut meta = [0; 64];
        file.read_exact_at(&mut meta, page + UNIT as u64).ok()?;
        let fnv = meta[..56].iter().fold(0xcbf2_9ce4_8422_2325, |sum, &byte| {
            (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let found = Self {
            page_size: field::<u32>(&meta, 8)? as usize,
            root: field(&meta, 16)?,
            transaction: field(&meta, 48)?,
        };
        let is_valid = field::<[u32; 2]>(&meta, 0)? == [MAGIC, VERSION]
            && field::<u64>(&meta, 56)? == fnv
            && (512..=MAX_BYTES).contains(&found.page_size);
        is_valid.then_some(found)
    }
}

struct Reader<'a> {
    file: &'a File,
    page_size: usize,
    budget: usize,
}

impl Reader<'_> {
    fn bucket(&mut self, root: u64, path: &[&str]) -> Option<Pairs> {
        let mut page = self.page(root)?;
        for name in path {
            page = self.child(page, name.as_bytes())?;
        }
        let (mut pairs, mut pending) = (Vec::new(), vec![page]);
        while let Some(page) = pending.pop() {
            for index in elements(&page)? {
                if field::<u16>(&page, 8)? == BRANCH {
                    pending.push(self.page(branch(&page, index)?.1)?);
                } else if let (0, key, value) = leaf(&page, index)? {
                    self.budget = self.budget.checked_sub(key.len() + value.len())?;
                    pairs.push((key.into(), value.into()));
                }
            }
        }
        Some(pairs)
    }

    /// The top page of the bucket `name`, within the one whose top is `page`.
    fn child(&mut self, mut page: Vec<u8>, name: &[u8]) -> Option<Vec<u8>> {
        while field::<u16>(&page, 8)? == BRANCH {
            let children = elements(&page)?.map_while(|index| branch(&page, index));
            let (_, below) = children.take_while(|&(first, _)| first <= name).last()?;
            page = self.page(below)?;
        }
        let mut entries = elements(&page)?.map_while(|index| leaf(&page, index));
        let (_, _, value) = entries.find(|&(flags, key, _)| flags == IS_BUCKET && key == name)?;
        match field(value, 0)? {
            // A small bucket has its only page right after its header.
            0 => Some(value.get(UNIT..)?.into()),
            root => self.page(root),
        }
    }

    fn page(&mut self, id: u64) -> Option<Vec<u8>> {
        let (start, mut header) = (id.checked_mul(self.page_size as u64)?, [0; UNIT]);
        self.file.read_exact_at(&mut header, start).ok()?;
        let size = (field::<u32>(&header, 12)? as usize + 1).checked_mul(self.page_size)?;
        self.budget = self.budget.checked_sub(size)?;
        let mut page = vec![0; size];
        self.file.read_exact_at(&mut page, start).ok()?;
        (field::<u64>(&page, 0)? == id).then_some(page)
    }
}

/// Where the elements of a page are.
fn elements(page: &[u8]) -> Option<impl Iterator<Item = usize> + use<>> {
    let [kind, count] = field::<[u16; 2]>(page, 8)?;
    let places = (1..=usize::from(count)).map(|index| index * UNIT);
    [BRANCH, LEAF].contains(&kind).then_some(places)
}

/// A child's first key, and its page.
fn branch(page: &[u8], at: usize) -> Option<(&[u8], u64)> {
    let [offset, size] = field::<[u32; 2]>(page, at)?.map(|word| word as usize);
    Some((page.get(at + offset..)?.get(..size)?, field(page, at + 8)?))
}

/// An entry's flags, key and value.
fn leaf(page: &[u8], at: usize) -> Option<(u32, &[u8], &[u8])> {
    let [flags, offset, key_size, value_size] = field::<[u32; 4]>(page, at)?;
    let data = page.get(at + offset as usize..)?;
    let (key, rest) = data.split_at_checked(key_size as usize)?;
    Some((flags, key, rest.get(..value_size as usize)?))
}

/// The file is in the byte order of its machine.
fn field<T: bytemuck::Pod>(bytes: &[u8], at: usize) -> Option<T> {
    let bytes = bytes.get(at..)?.get(..size_of::<T>())?;
    Some(bytemuck::pod_read_unaligned(bytes))
}
