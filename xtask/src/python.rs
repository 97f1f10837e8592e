//! CPython's builds from conda-forge, and the offsets that are derived from their headers.

use std::fmt::Write;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{output, run, workspace};
use crate::setup;

/// The minor versions that the agent reads.
pub const MINORS: RangeInclusive<u32> = 9..=15;
/// From this one on, an interpreter publishes its offsets, and only their places are derived.
const FIRST_PUBLISHED: u32 = 13;

/// conda's name, and the compiler.
const PLATFORMS: [(&str, &str); 2] = [("linux-64", "gcc"), ("linux-aarch64", crate::arm64::GCC)];
const PY_SPY: &str = "py-spy==0.4.4";
const LAYOUTS: &str = "profiler-agent/src/runtime/python/layouts.rs";

const HEADERS: &str = "
#define Py_BUILD_CORE
#include <Python.h>
#include <stddef.h>
#include <frameobject.h>
#include <internal/pycore_runtime.h>
#include <internal/pycore_interp.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
";

/// Each field of `Layout`, as a C expression for an interpreter that publishes nothing.
fn derived(minor: u32) -> Vec<(&'static str, String)> {
    let at = |structure: &str, member: &str| format!("offsetof({structure}, {member})");
    let by_age = |old: String, new: String| if minor < 11 { old } else { new };
    let frame = |old, new| by_age(at("PyFrameObject", old), at("_PyInterpreterFrame", new));
    let both = |structure, old, new| by_age(at(structure, old), at(structure, new));
    let lines = if minor < 10 {
        "co_lnotab"
    } else {
        "co_linetable"
    };
    let entry = if minor < 12 { "is_entry" } else { "owner" };
    let (interpreter, thread, code) = ("PyInterpreterState", "PyThreadState", "PyCodeObject");
    vec![
        (
            "runtime_interpreters",
            at("_PyRuntimeState", "interpreters.head"),
        ),
        ("interpreter_next", at(interpreter, "next")),
        (
            "interpreter_threads",
            both(interpreter, "tstate_head", "threads.head"),
        ),
        ("thread_next", at(thread, "next")),
        ("thread_id", at(thread, "thread_id")),
        ("thread_frame", both(thread, "frame", "cframe")),
        (
            "cframe_frame",
            by_age("0".into(), at("_PyCFrame", "current_frame")),
        ),
        ("frame_previous", frame("f_back", "previous")),
        ("frame_code", frame("f_code", "f_code")),
        ("frame_instruction", frame("f_lasti", "prev_instr")),
        (
            "frame_entry",
            by_age("0".into(), at("_PyInterpreterFrame", entry)),
        ),
        ("code_name", both(code, "co_name", "co_qualname")),
        ("code_file", at(code, "co_filename")),
        ("code_lines", at(code, lines)),
        ("code_first_line", at(code, "co_firstlineno")),
        (
            "code_size",
            by_age(format!("sizeof({code})"), at(code, "co_code_adaptive")),
        ),
        ("object_type", at("PyObject", "ob_type")),
        ("type_name", at("PyTypeObject", "tp_name")),
        ("bytes_size", at("PyVarObject", "ob_size")),
        ("bytes_data", at("PyBytesObject", "ob_sval")),
        ("text_length", at("PyASCIIObject", "length")),
        ("text_state", at("PyASCIIObject", "state")),
        ("text_ascii_data", "sizeof(PyASCIIObject)".into()),
    ]
}

/// The member of `_Py_DebugOffsets` that has each of the same fields.
const PUBLISHED: [&str; 23] = [
    "runtime_state.interpreters_head",
    "interpreter_state.next",
    "interpreter_state.threads_head",
    "thread_state.next",
    "thread_state.thread_id",
    "thread_state.current_frame",
    "",
    "interpreter_frame.previous",
    "interpreter_frame.executable",
    "interpreter_frame.instr_ptr",
    "interpreter_frame.owner",
    "code_object.qualname",
    "code_object.filename",
    "code_object.linetable",
    "code_object.firstlineno",
    "code_object.co_code_adaptive",
    "pyobject.ob_type",
    "type_object.tp_name",
    "bytes_object.ob_size",
    "bytes_object.ob_sval",
    "unicode_object.length",
    "unicode_object.state",
    "unicode_object.asciiobject_size",
];

fn fields(minor: u32) -> Vec<(&'static str, String)> {
    let mut fields = derived(minor);
    for ((_, expression), member) in fields.iter_mut().zip(PUBLISHED) {
        match member {
            _ if minor < FIRST_PUBLISHED => {}
            "" => *expression = "0".into(),
            _ => *expression = format!("offsetof(_Py_DebugOffsets, {member})"),
        }
    }
    let gap = "sizeof(PyCompactUnicodeObject) - sizeof(PyASCIIObject)";
    fields.push(("text_wide_gap", gap.into()));
    fields.push(("minor", "PY_MINOR_VERSION".into()));
    fields
}

/// Writes the agent's table of layouts.
pub fn write_layouts() -> Result<()> {
    setup::install(&[("gcc", "gcc"), ("gcc-aarch64-linux-gnu", crate::arm64::GCC)])?;
    let mut text = format!(
        "//! Written by `cargo xtask python`, from the headers of each version. x86-64 and arm64 agree.\n\n\
        use profiler_ebpf::runtime::python::Layout;\n\n\
        /// From this version on, a layout says where in `_Py_DebugOffsets` each offset is, or has 0.\n\
        pub const FIRST_PUBLISHED: u16 = {FIRST_PUBLISHED};\n\n\
        pub const LAYOUTS: &[Layout] = &[\n"
    );
    for minor in MINORS {
        let [x86, arm] = PLATFORMS.map(|(platform, compiler)| {
            // `_Py_DebugOffsets` has only 64-bit numbers, so one build's headers do for both.
            let platform = if minor < FIRST_PUBLISHED {
                platform
            } else {
                PLATFORMS[0].0
            };
            let name = format!("headers-{platform}-3.{minor}");
            let package = format!("python=3.{minor}");
            let prefix = create(&name, &["--no-deps", "--platform", platform, &package])?;
            evaluate(minor, compiler, &prefix)
        });
        let (x86, arm) = (x86?, arm?);
        ensure!(
            x86 == arm,
            "3.{minor} has {x86:?} on x86-64 and {arm:?} on arm64"
        );
        text += "    Layout {\n";
        for ((name, _), value) in fields(minor).iter().zip(x86) {
            writeln!(text, "        {name}: {value},")?;
        }
        text += "        unused: [0; 3],\n    },\n";
    }
    eprintln!("xtask: wrote {LAYOUTS}");
    Ok(fs::write(workspace().join(LAYOUTS), text + "];\n")?)
}

/// The values of the [`fields`]. They are read from assembly, so that no program has to run.
fn evaluate(minor: u32, compiler: &str, prefix: &Path) -> Result<Vec<u16>> {
    let mut source = format!("{HEADERS}void values(void) {{\n");
    for (_, expression) in fields(minor) {
        writeln!(source, r#"__asm__("value %c0" :: "n"({expression}));"#)?;
    }
    let file = prefix.join("values.c");
    fs::write(&file, source + "}\n")?;
    let headers = prefix.join(format!("include/python3.{minor}"));
    let mut compile = Command::new(compiler);
    let assembly = output(compile.args(["-S", "-o-", "-I"]).arg(headers).arg(file))?;
    let values = assembly
        .lines()
        .filter_map(|line| line.trim().strip_prefix("value "));
    values
        .map(|value| value.parse().context("an offset is too large"))
        .collect()
}

/// Where [`install_for_tests`] puts the interpreter of `3.minor`.
pub fn interpreter(minor: u32) -> PathBuf {
    prefix(&format!("3.{minor}")).join("bin/python3")
}

/// Installs the oldest and the newest version, where there is a way to. Tests say what they lack.
pub fn install_for_tests() -> Result<()> {
    if setup::exists("micromamba") {
        for minor in [MINORS.start(), MINORS.end()] {
            create(&format!("3.{minor}"), &[&format!("python=3.{minor}")])?;
        }
    }
    Ok(())
}

/// py-spy, which is installed under `target/` if it is missing.
pub fn py_spy() -> Result<PathBuf> {
    let prefix = prefix("py-spy");
    let program = prefix.join("bin/py-spy");
    if !program.exists() {
        setup::install(&[("python3-venv", "/usr/share/doc/python3-venv")])?;
        eprintln!("xtask: installing with pip: {PY_SPY}");
        run(Command::new("/usr/bin/python3")
            .args(["-m", "venv"])
            .arg(&prefix))?;
        run(Command::new(prefix.join("bin/pip")).args(["install", "--quiet", PY_SPY]))?;
    }
    Ok(program)
}

fn prefix(name: &str) -> PathBuf {
    workspace().join("target/python").join(name)
}

fn create(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let prefix = prefix(name);
    let done = prefix.join("installed");
    if !done.exists() {
        eprintln!("xtask: installing with micromamba: Python {name}");
        // micromamba refuses what an attempt that failed has left.
        let _ = fs::remove_dir_all(&prefix);
        run(setup::micromamba(&prefix).args(arguments))?;
        fs::write(done, "")?;
    }
    Ok(prefix)
}
