//! The folders of `perf record --threads` and `--kcore`. Their header is in the file `data`.

use std::io;
use std::path::{Path, PathBuf};

/// The file with the header.
pub const HEADER: &str = "data";

/// The numbers of the files `data.N`, each of which has the records of one ring, in ascending order.
pub fn parts(folder: &Path) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in folder.read_dir()? {
        let name = entry?.file_name();
        let number = name
            .to_str()
            .and_then(|name| name.strip_prefix("data.")?.parse::<u32>().ok());
        numbers.extend(number.filter(|&number| name == *part_name(number)));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn part_name(number: u32) -> String {
    format!("{HEADER}.{number}")
}

/// The copy of the kernel's code, if one was made.
pub fn kcore(folder: &Path) -> Option<PathBuf> {
    Some(folder.join("kcore_dir/kcore")).filter(|kcore| kcore.is_file())
}
