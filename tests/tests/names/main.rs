//! Names for the code of real files.

mod debug_files;
mod debuginfod;
mod go;
mod inline;
mod pprof;
mod symbols;

use std::path::Path;
use std::process::Command;
use std::rc::Rc;

use anyhow::Result;
use profiler_agent::image::{FileKey, Image, Images, MappedAt, Source};
use tempfile::TempDir;
use tests::rig::{output, workspace};

/// A new folder in which `script` has run.
fn shell(script: &str) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let mut shell = Command::new("sh");
    shell.env("WORKLOADS", workspace().join("tests/workloads"));
    output(shell.args(["-ec", script]).current_dir(&folder))?;
    Ok(folder)
}

/// The image at `path`, which is under `symfs` if there is one.
fn open(symfs: Option<&Path>, path: &Path) -> Rc<Image> {
    let mut images = Images::new(Source::Recording {
        symfs: symfs.map(Path::to_owned),
        kcore: None,
        build_ids: Default::default(),
    });
    let key = FileKey {
        path: path.as_os_str().as_encoded_bytes().into(),
        device: (0, 0),
        inode: 0,
        generation: 0,
        build_id: Box::default(),
    };
    images.resolve(
        &key,
        &MappedAt {
            tid: 0,
            range: 0..0,
        },
    )
}

/// The name of the code at an ELF address.
fn name_at(image: &Image, address: u64) -> String {
    let offset = image.elf().and_then(|elf| elf.offset(address));
    let offset = offset.expect("the address is in the file");
    image.function(offset).name.to_string()
}
