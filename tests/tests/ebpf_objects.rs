//! The committed eBPF objects are current, and fit to publish.

use std::fs;
use std::path::Path;

use anyhow::Result;
use object::{Object, ObjectSection};
use tests::rig::workspace;
use xtask::ebpf;

#[test]
fn objects_are_built_from_the_current_sources() -> Result<()> {
    assert_eq!(
        fs::read_to_string(ebpf::digest_file())?.trim(),
        ebpf::digest(workspace())?,
        "the eBPF objects are older than their sources: run `cargo xtask ebpf`"
    );
    Ok(())
}

#[test]
fn any_change_to_a_source_makes_the_objects_stale() -> Result<()> {
    let copy = tempfile::tempdir()?;
    let mut sources = ebpf::files(&workspace().join("profiler-ebpf/src"))?;
    sources.extend(["profiler-ebpf/Cargo.toml", "Cargo.toml"].map(|name| workspace().join(name)));
    let mut copies = Vec::new();
    for source in sources {
        let to = copy.path().join(source.strip_prefix(workspace())?);
        fs::create_dir_all(to.parent().unwrap_or(copy.path()))?;
        fs::copy(source, &to)?;
        copies.push(to);
    }
    let mut before = ebpf::digest(copy.path())?;
    assert_eq!(before, ebpf::digest(workspace())?, "the folder matters");

    for file in copies {
        let text = fs::read_to_string(&file)?;
        let edited = match file == copy.path().join("Cargo.toml") {
            true => text.replace("[profile.ebpf]", "[profile.ebpf]\nopt-level = 1"),
            false => text + "\n",
        };
        fs::write(&file, edited)?;
        let after = ebpf::digest(copy.path())?;
        assert_ne!(before, after, "{} does not matter", file.display());
        before = after;
    }
    Ok(())
}

#[test]
fn objects_have_btf_but_no_dwarf_or_local_path() -> Result<()> {
    let mut objects = ebpf::files(&ebpf::objects())?;
    objects.retain(|file| *file != ebpf::digest_file());
    assert!(!objects.is_empty());
    for path in objects {
        let bytes = fs::read(&path)?;
        let object = object::read::elf::ElfFile64::<object::Endianness>::parse(&*bytes)?;
        let sections: Vec<_> = object.sections().flat_map(|it| it.name()).collect();
        assert!(sections.contains(&".BTF"), "{path:?}: {sections:?}");
        assert!(
            !sections.iter().any(|name| name.starts_with(".debug")),
            "{path:?}: {sections:?}"
        );

        let strings = bytes.split(|&byte| byte == 0).flat_map(str::from_utf8);
        let files: Vec<_> = strings.filter(|text| text.ends_with(".rs")).collect();
        assert!(!files.is_empty(), "{path:?} has no line information");
        for file in files {
            let local = Path::new(file).is_absolute() || file.contains("registry/");
            assert!(!local, "{path:?} names {file}");
        }
    }
    Ok(())
}
