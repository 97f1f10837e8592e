//! Each way in which a function starts and ends.

use std::process::Command;

use anyhow::Result;
use profiler_agent::probe::{Key, Operand, Role, after_call};
use tests::host::compile;
use tests::rig::require_programs;

use crate::listing::{Listing, is};
use crate::{find, go_program, open, refusal};

const ARM_GCC: &str = "aarch64-linux-gnu-gcc";

fn build(compiler: &str, flags: &[&str]) -> Result<Listing> {
    Listing::of(compile("exits.c", |source, program| {
        let mut gcc = Command::new(compiler);
        gcc.arg("-O2")
            .args(flags)
            .arg(source)
            .arg("-o")
            .arg(program);
        gcc
    })?)
}

#[test]
fn every_way_out_is_found() -> Result<()> {
    if !require_programs(&["gcc", ARM_GCC]) {
        return Ok(());
    }
    for (compiler, flags) in [
        ("gcc", &[][..]),
        ("gcc", &["-no-pie", "-fno-pic"]),
        ("gcc", &["-fcf-protection", "-fno-plt"]),
        ("gcc", &["-fno-asynchronous-unwind-tables"]),
        (ARM_GCC, &[]),
        (ARM_GCC, &["-mbranch-protection=standard"]),
    ] {
        println!("{compiler} {flags:?}");
        let listing = build(compiler, flags)?;
        let (image, roles) = (
            &listing.image,
            [Role::AfterCall, Role::TailCall, Role::Reentry],
        );
        for (name, ends_in, counts) in [
            ("plain", &["plain"][..], [0, 0, 0]),
            ("jumps", &["plain"], [0, 0, 0]),
            ("chooses", &["chooses"], [0, 0, 0]),
            ("splits", &["splits"], [0, 0, 0]),
            ("ping", &["ping", "pong"], [0, 0, 1]),
            ("hidden", &[], [2, 0, 0]),
            ("taken", &[], [0, 1, 0]),
            ("through", &[], [0, 1, 0]),
        ] {
            let found = find(image, name)?;
            listing.check(name, &found);
            let places = |role| listing.places(&found, role);
            assert_eq!(places(Role::Entry).len(), 1, "{name}");
            assert_eq!(places(Role::Return), listing.returns(ends_in), "{name}");
            assert_eq!(roles.map(|role| places(role).len()), counts, "{name}");
        }
        for (subject, reason) in [
            ("forever", "never returns"),
            ("dies", "never returns"),
            ("indirect", "IFUNC"),
            ("cloned@1..plain@1", "changed its arguments"),
        ] {
            assert!(refusal(image, subject).contains(reason), "{subject}");
        }
        assert_eq!(find(image, "cloned")?.sites.len(), 2);

        // Of all the bytes of `main`, only those after a call are return addresses.
        for address in listing.functions["main"].clone().skip(1) {
            let offset = image.elf().unwrap().offset(address).unwrap();
            let before = listing.code.range(..address).next_back().unwrap().1;
            let expected = listing.code.contains_key(&address) && is(before, &["call", "bl"]);
            assert_eq!(
                after_call(image, offset, Key::Thread).is_ok(),
                expected,
                "{address:#x}"
            );
        }
    }
    Ok(())
}

#[test]
fn cold_parts_are_found_without_their_symbols() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    for flags in [&["-rdynamic"][..], &["-rdynamic", "-no-pie", "-fno-pic"]] {
        let (full, stripped) = (
            build("gcc", flags)?,
            build("gcc", &[flags, &["-s"]].concat())?,
        );
        for name in ["splits", "dispatches"] {
            let (found, cold) = (
                find(&stripped.image, name)?,
                &full.functions[&format!("{name}.cold")],
            );
            assert_eq!(found.sites, find(&full.image, name)?.sites, "{name}");
            assert!(
                found
                    .sites
                    .iter()
                    .any(|site| cold.contains(&full.address(site.offset))),
                "{name}"
            );
        }
    }
    Ok(())
}

#[test]
fn no_site_is_in_data_or_on_what_the_kernel_cannot_step() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    let listing = build("gcc", &[])?;
    for (name, entry, exit) in [
        ("has_table", 0, 7),
        ("starts_locked", 3, 8),
        ("starts_vector", 4, 6),
        ("runs_on", 0, 4),
    ] {
        let (found, start) = (find(&listing.image, name)?, listing.functions[name].start);
        let sites = found.sites.iter();
        let sites: Vec<_> = sites
            .map(|site| (listing.address(site.offset) - start, site.role))
            .collect();
        assert_eq!(
            sites,
            [(entry, Role::Entry), (exit, Role::Return)],
            "{name}"
        );
    }
    for (subject, reason) in [
        ("hides_table", "data among its instructions"),
        ("overlaps", "overlap"),
        ("splits.cold", "a part of a function"),
        ("starts_vector@1..plain@1", "cannot step"),
    ] {
        assert!(
            refusal(&listing.image, subject).contains(reason),
            "{subject}"
        );
    }
    find(&listing.image, "starts_calling")?;
    let shadowed = build("gcc", &["-Wl,-z,shstk"])?;
    assert!(refusal(&shadowed.image, "starts_calling").contains("cannot step"));
    Ok(())
}

#[test]
fn arguments_are_where_each_convention_has_them() -> Result<()> {
    if !require_programs(&["gcc", ARM_GCC, "go"]) {
        return Ok(());
    }
    let go = |arch| open(go_program(arch, "-s -w")?);
    for (image, subject, begin, end) in [
        (build("gcc", &[])?.image, "plain@2..jumps@8", 13, (19, 16)),
        (build(ARM_GCC, &[])?.image, "plain@2..jumps@10", 1, (31, 8)),
        (go("amd64")?, "main.leaf@2..main.framed@9", 5, (6, 0)),
        (go("arm64")?, "main.leaf@2..main.framed@9", 1, (8, 0)),
    ] {
        let key = |(base, displacement)| {
            Key::Argument(Operand {
                base: Some(base),
                displacement,
                is_indirect: displacement != 0,
                bytes: 8,
            })
        };
        let sites = find(&image, subject)?.sites;
        let mut keys: Vec<_> = sites.iter().map(|site| (site.role, site.key)).collect();
        keys.sort_unstable();
        assert_eq!(
            keys,
            [(Role::End, key(end)), (Role::Begin, key((begin, 0)))]
        );
    }
    Ok(())
}

#[test]
fn a_go_call_starts_once_though_its_stack_grows() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    for arch in ["amd64", "arm64"] {
        let listing = Listing::of(go_program(arch, "-w")?)?;
        let stripped = open(go_program(arch, "-s -w")?)?;
        for name in ["main.framed", "main.large", "main.calls"] {
            let found = find(&stripped, name)?;
            assert_eq!(found.sites, find(&listing.image, name)?.sites);
            assert!(found.sites.iter().all(|site| site.key == Key::Goroutine));
            let [entry] = listing.places(&found, Role::Entry)[..] else {
                panic!("{name}: {found:?}");
            };
            let mut before = listing.code.range(listing.functions[name].start..entry);
            assert!(
                is(before.next_back().unwrap().1, &["jbe", "b.ls"]),
                "{name}"
            );
            assert!(listing.places(&found, Role::Reentry).is_empty());
        }
        assert!(refusal(&stripped, "runtime.futex").contains("assembly"));
        // Assembly calls this one, through a wrapper of the same name.
        let found = find(&stripped, "runtime.newproc")?;
        assert_eq!(
            listing.places(&found, Role::Return),
            listing.returns(&["runtime.newproc"])
        );
    }
    Ok(())
}
