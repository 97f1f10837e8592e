//! `/proc/PID/maps`, as the records that would have announced its mappings.

use super::Mmap;

/// The executable mappings in the content of a maps file. They have no process and no time.
pub fn mappings(maps: &[u8]) -> impl Iterator<Item = Mmap<'_>> {
    maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        field().filter(|permissions| permissions.contains('x'))?;
        let (offset, (major, minor), inode) = (
            hex(field()?)?,
            field()?.split_once(':')?,
            field()?.parse().ok()?,
        );
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Mmap {
            pid: None,
            time: 0,
            start: hex(start)?,
            len: hex(end)?.checked_sub(hex(start)?)?,
            offset,
            path: if path.is_empty() { b"//anon" } else { path },
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode,
            generation: 0,
            build_id: &[],
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_executable_mappings_with_any_path() {
        let maps = b"1000-3000 r--p 00000000 fe:01 77      /bin/a\n\
                     3000-5000 r-xp 00002000 fe:01 77      /bin/a b\xff (deleted)\n\
                     7000-8000 rwxp 00000000 00:00 0 \n";
        let found: Vec<_> = mappings(maps)
            .map(|map| {
                (
                    map.start, map.len, map.offset, map.device, map.inode, map.path,
                )
            })
            .collect();
        let file = (
            0x3000,
            0x2000,
            0x2000,
            (0xfe, 1),
            77,
            &b"/bin/a b\xff (deleted)"[..],
        );
        assert_eq!(found, [file, (0x7000, 0x1000, 0, (0, 0), 0, b"//anon")]);
    }
}
