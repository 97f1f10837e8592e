//! Where decoding goes on after code that cannot be followed.

use anyhow::{Result, ensure};
use profiler_agent::trace::Skip;
use profiler_agent::trace::TraceError::{self, MissingCode};
use tests::bench::code::FileCode;
use tests::generator::programs::check_each;
use tests::generator::pt::{self, Options};

use crate::Decoding;
use crate::flow::{check, program};

#[test]
fn decoding_goes_on_at_the_first_address_that_is_certain() {
    for (lost, branches) in [
        ("tip 1000, tnt T", "0>1000 1002>1000"),
        (
            "tnt TN, tip 6000, tnt T, tip 1000, tnt T",
            "0>1000 1002>1000",
        ),
        ("tnt T, fup 5010, tip 1310, tip 1000", "0>1310 1310>1000"),
        ("tnt T, pgd, pge 1310, tip 1000", "0>1310 1310>1000"),
        // These TIPs may have been deferred, so some of the atoms before may be for code after.
        (
            "tnt TTTTTT, tip 1000, tnt T, tip 1700, tnt T",
            "0>1700 1700>1707",
        ),
        ("tnt T, tip 1310, tip 1000, tnt T", "0>1000 1002>1000"),
        // The call of this compressed return was not seen.
        (
            "tip 1100, tnt T, tip 1000, tnt T",
            "0>1100 0>1000 1002>1000",
        ),
    ] {
        let packets = format!("sync 1310, tip 5000, {lost}");
        let branches = format!("1310>5000 {branches}");
        check(&program(), &packets, &branches, &[MissingCode]);
    }
}

#[test]
fn a_program_without_its_c_library_gives_no_false_branch() -> Result<()> {
    check_each(|log, options| {
        let options = Options {
            psb_period: 1 << 20,
            ..options
        };
        let trace = pt::encode(log, &options);
        let mut mappings = log.mappings.clone();
        mappings.retain(|mapping| !mapping.path.ends_with("libc.so.6"));
        let decoding = Decoding::of(FileCode::open(&mappings)?, &trace.bytes);
        ensure!(decoding.total.errors(TraceError::Mismatch) == 0);
        ensure!(decoding.total.skipped_bytes(Skip::AfterError) > 0);

        let mut truth = trace.branches.iter();
        let found = Vec::from_iter(decoding.branches.iter().filter(|(from, _)| *from != 0));
        ensure!(
            found
                .iter()
                .all(|found| truth.any(|branch| branch == *found))
        );
        // The trace has one PSB, so all that follows the first error is owed to addresses.
        let has_code = |at: u64| {
            mappings
                .iter()
                .any(|map| at.wrapping_sub(map.start) < map.length)
        };
        let possible = trace
            .branches
            .iter()
            .filter(|(from, _)| has_code(*from))
            .count();
        println!("{} of {possible}", found.len());
        ensure!(found.len() > possible / 50);
        Ok(())
    })
}
