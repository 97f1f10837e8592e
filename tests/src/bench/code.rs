//! The code of a logged program, as the agent's decoders ask for it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use profiler_agent::trace::{CodeMapping, CodeMemory, ImageId, Location};

use crate::generator::Mapping;

/// An address space that reads files with `pread`, as the agent does. Each mapping is one image.
pub struct FileCode {
    /// The mappings, in the order given. An image's ID is its index.
    pub mappings: Vec<CodeMapping>,
    files: Vec<File>,
}

impl FileCode {
    /// Opens the file of each mapping.
    pub fn open(mappings: &[Mapping]) -> Result<Self> {
        let open = |Mapping { path, .. }: &Mapping| {
            File::open(path).with_context(|| format!("opening {}", path.display()))
        };
        let describe = |(id, mapping): (u32, &Mapping)| CodeMapping {
            start: mapping.start,
            end: mapping.start + mapping.length,
            image: ImageId(id),
            offset: mapping.offset,
        };
        Ok(Self {
            mappings: (0..).zip(mappings).map(describe).collect(),
            files: mappings.iter().map(open).collect::<Result<_>>()?,
        })
    }
}

impl CodeMemory for FileCode {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let mut mappings = self.mappings.iter().copied();
        mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        let file = &self.files[at.image.0 as usize];
        file.read_at(into, at.offset).unwrap_or(0)
    }
}
