//! Names as people write them, in real files.

use std::process::Command;

use anyhow::Result;
use profiler_agent::probe::{Key, Role};
use tests::rig::{output, require_programs};

use crate::{LIBC, LIBSTDCXX, find, go_program, open, refusal, rust_program};

#[test]
fn a_name_means_all_its_instances() -> Result<()> {
    let (libc, cpp, rust) = (open(LIBC)?, open(LIBSTDCXX)?, open(rust_program()?)?);
    for (image, name, entries) in [
        (&libc, "pthread_cond_signal", 2),
        (&libc, "pthread_cond_signal@GLIBC_2.3.2", 1),
        (&libc, "libc.so:fsync", 1),
        (&libc, "libm.so:fsync", 0),
        (&cpp, "std::thread::join", 1),
        (&cpp, "std::ostream::seekp", 2),
        (&cpp, "std::ostream::seekp(long, std::_Ios_Seekdir)", 1),
        (&cpp, "operator new(unsigned long)", 1),
        (&rust, "sorts::largest", 2),
        (&rust, "core::fmt::write", 1),
    ] {
        let sites = find(image, name)?.sites;
        let found = sites.iter().filter(|site| site.role == Role::Entry);
        assert_eq!(found.count(), entries, "{name}");
    }
    assert!(refusal(&libc, "memcpy").contains("IFUNC"));
    Ok(())
}

#[test]
fn an_unknown_name_has_near_ones() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    let (libc, cpp, rust) = (open(LIBC)?, open(LIBSTDCXX)?, open(rust_program()?)?);
    let go = open(go_program("amd64", "-s -w")?)?;
    for (image, name, meant) in [
        (&libc, "getadrinfo", "getaddrinfo"),
        (&libc, "get_addr_info", "getaddrinfo"),
        (&cpp, "thread::join", "std::thread::join"),
        (&cpp, "std::thread::jion", "std::thread::join"),
        (&cpp, "std::thread::join(int)", "std::thread::join"),
        (&rust, "largest", "sorts::largest"),
        (&rust, "core::fmt::wrote", "core::fmt::write"),
        (&go, "framed", "main.framed"),
        (&go, "runtime.rwmutex.rlock", "runtime.(*rwmutex).rlock"),
        (
            &cpp,
            "usdt:libstdcxx:trow..usdt:a:b",
            "usdt:libstdcxx:throw",
        ),
    ] {
        let found = find(image, name)?;
        assert_eq!(found.sites, [], "{name}");
        assert_eq!(
            found.near.first().map(|name| &**name),
            Some(meant),
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn usdt_probes_are_where_readelf_says() -> Result<()> {
    const PYTHON: &str = "/usr/bin/python3";
    if !require_programs(&["python3", "readelf"]) {
        return Ok(());
    }
    let (image, notes) = (
        open(PYTHON)?,
        output(Command::new("readelf").args(["-n", PYTHON]))?,
    );
    let found = find(&image, "usdt:python:gc__start@1..usdt:python:gc-done@1")?;
    assert_eq!(found.sites.len(), notes.matches("Name: gc__").count());
    assert!(found.sites.len() >= 2);
    for site in found.sites {
        let address = |offset| image.elf().unwrap().address(offset).unwrap();
        let name = if site.role == Role::Begin {
            "start"
        } else {
            "done"
        };
        let start = format!(
            "Name: gc__{name}\n    Location: {:#018x}",
            address(site.offset)
        );
        let mut note = notes.split_once(&start).expect(&start).1.lines();
        let semaphore = format!("Semaphore: {:#018x}", address(site.semaphore.unwrap()));
        assert!(note.next().unwrap().ends_with(&semaphore));
        let (Key::Argument(operand), text) = (site.key, note.next().unwrap()) else {
            panic!("{site:?}");
        };
        assert!(text.contains(&format!("{}@", operand.bytes)), "{text}");
        assert_eq!(operand.is_indirect, text.contains('('), "{text}");
    }
    let subject = "usdt:python:gc__start@2..usdt:python:gc__done@1";
    assert!(refusal(&image, subject).contains("no argument 2"));
    Ok(())
}
