//! Dynamically linked Debian programs to trace. Each runs for well over 16 million instructions.

/// Tight loops and conditional branches.
pub const GZIP: &[&str] = &["/usr/bin/gzip", "-c", "/usr/bin/bash"];

/// A large program with many calls and indirect branches.
pub const PYTHON: &[&str] = &[
    "/usr/bin/python3",
    "-S",
    "-c",
    "f = lambda n: n if n < 2 else f(n - 1) + f(n - 2); print(sorted(map(str, range(f(24)))))",
];

/// Calls into the C library, and many system calls.
pub const SORT: &[&str] = &[
    "/usr/bin/sort",
    "--parallel=1",
    "-f",
    "/usr/bin/bash",
    "/usr/bin/perl",
];
