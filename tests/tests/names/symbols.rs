//! Symbol tables and PLTs, for each architecture.

use std::process::Command;

use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};
use tests::rig::{output, require_programs};

use crate::{name_at, open, shell};

/// The prefix of the binutils, and the flags of the assembler and the linker.
const TARGETS: [(&str, &str, &str); 5] = [
    ("", "--64", ""),
    ("", "--64", "-z ibtplt"),
    ("", "--32", "-m elf_i386"),
    ("aarch64-linux-gnu-", "", ""),
    ("aarch64-linux-gnu-", "", "-z pac-plt"),
];

#[test]
fn code_has_its_own_name_or_none() -> Result<()> {
    if !require_programs(&["as", "aarch64-linux-gnu-as"]) {
        return Ok(());
    }
    for (prefix, assembler, linker) in TARGETS {
        let folder = shell(&format!(
            "echo 'VERSION_1 {{ global: *; }};' > versions; {prefix}as {assembler} $WORKLOADS/shapes.s -o shapes.o
            {prefix}ld {linker} -shared --eh-frame-hdr --version-script versions shapes.o -o lib"
        ))?;
        let path = folder.path().join("lib");
        let (bytes, image) = (std::fs::read(&path)?, open(None, &path));
        let file = object::File::parse(&bytes[..])?;
        let at = |mark| {
            file.symbol_by_name(&format!("at_{mark}"))
                .map(|symbol| symbol.address())
        };
        // In a shared object these addresses are file offsets too.
        let unnamed = |mark| format!("lib+{:#x}", at(mark).unwrap_or(0));
        for (mark, name) in [
            ("whole", "whole"),
            ("part", "part"),
            ("after_part", "whole"),
            ("after_whole", &unnamed("after_whole")),
            ("within_described", &unnamed("described")),
            ("after_described", &unnamed("after_described")),
            ("untyped", "untyped"),
            ("after_untyped", &unnamed("after_untyped")),
            ("no_size", "no_size"),
            ("versioned", "versioned"),
        ] {
            let found = name_at(&image, at(mark).context(mark)?);
            assert_eq!(found, name, "at {mark} with {prefix}ld {linker}");
        }
    }
    Ok(())
}

#[test]
fn plt_entries_are_named_as_objdump_names_them() -> Result<()> {
    if !require_programs(&["as", "aarch64-linux-gnu-as"]) {
        return Ok(());
    }
    for (prefix, assembler, linker) in TARGETS {
        let calls = match (prefix, assembler) {
            ("", "--64") => {
                "call one@PLT; call two@PLT; call three@PLT; mov three@GOTPCREL(%rip), %rax"
            }
            ("", _) => "call one@PLT; call two@PLT; call three@PLT; mov three@GOT(%ebx), %eax",
            _ => "bl one; bl two; bl three",
        };
        let folder = shell(&format!(
            "echo '{calls}' | {prefix}as {assembler} -o calls.o; {prefix}ld {linker} -shared calls.o -o lib"
        ))?;
        let path = folder.path().join("lib");
        let listing = output(
            Command::new(format!("{prefix}objdump"))
                .arg("-d")
                .arg(&path),
        )?;
        let (image, mut entries) = (open(None, &path), 0);
        for line in listing.lines().filter(|line| line.ends_with("@plt>:")) {
            let (address, name) = line.split_once(" <").context("no name")?;
            let address = u64::from_str_radix(address, 16)?;
            for within in [0, 7] {
                assert_eq!(name_at(&image, address + within) + ">:", name, "{listing}");
            }
            entries += 1;
        }
        assert_eq!(entries, 3, "{listing}");
    }
    Ok(())
}

#[test]
fn no_name_in_the_cpp_library_or_in_this_program_stays_mangled() -> Result<()> {
    let library = output(Command::new("gcc").arg("-print-file-name=libstdc++.so.6"))?;
    for path in [library.trim().into(), std::env::current_exe()?] {
        let (bytes, image) = (std::fs::read(&path)?, open(None, &path));
        let file = object::File::parse(&bytes[..])?;
        let functions = file.symbols().chain(file.dynamic_symbols());
        let names: Vec<_> = functions
            .filter(|symbol| symbol.kind() == object::SymbolKind::Text && symbol.size() != 0)
            .map(|symbol| name_at(&image, symbol.address()))
            .collect();
        let is_raw = |name: &&String| {
            name.starts_with("_Z") || name.starts_with("_RN") || name.contains(".llvm.")
        };
        let raw: Vec<_> = names.iter().filter(is_raw).collect();
        assert!(names.len() > 1000 && raw.is_empty(), "{raw:#?}");
    }
    Ok(())
}

#[test]
fn damage_anywhere_is_survived() -> Result<()> {
    let folder = shell("gcc -O2 -g $WORKLOADS/named.c -o named")?;
    let (path, mut random) = (folder.path().join("named"), fastrand::Rng::with_seed(4));
    let whole = std::fs::read(&path)?;
    for _ in 0..300 {
        let mut bytes = whole.clone();
        for _ in 0..60 {
            let at = random.usize(..bytes.len() - 8);
            bytes[at..at + random.usize(1..=8)].fill([0, 0xff, random.u8(..)][random.usize(..3)]);
        }
        std::fs::write(&path, bytes)?;
        let image = open(None, &path);
        for offset in (0x1000..0x1200).step_by(13) {
            let function = image.function(offset);
            assert!(!function.name.is_empty() && function.start <= Some(offset));
        }
    }
    Ok(())
}
