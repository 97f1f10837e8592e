//! The flags that a language's runtime needs. `docs/languages.md` has the same list.

use std::fmt;

use anyhow::{Context, Result};

use crate::cli::doctor::check::Check;
use crate::image::Image;
use crate::jit::Runtime;
use crate::runtime::{Interpreter, check_kernel};
use crate::text::printable;

#[derive(Debug, PartialEq, Eq)]
pub enum Language {
    Native,
    Go,
    Java,
    Node,
    DotNet,
    /// One whose frames eBPF reads: its name and version, and why it cannot.
    Interpreted(String, Option<&'static str>),
}

impl fmt::Display for Language {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native => write!(out, "native code"),
            Self::Go => write!(out, "Go"),
            Self::Java => write!(out, "the JVM"),
            Self::Node => write!(out, "Node.js"),
            Self::DotNet => write!(out, ".NET"),
            Self::Interpreted(title, _) => write!(out, "{title}"),
        }
    }
}

impl Language {
    /// By the files that a process maps.
    pub fn of<'a>(mut images: impl Iterator<Item = &'a Image>) -> Self {
        let language = images.find_map(|image| {
            let is_go = image.elf().is_some_and(|elf| elf.is_go());
            let interpreted = Interpreter::of(image)
                .map(|found| Self::Interpreted(found.title, found.support.err()));
            interpreted
                .or(Self::of_file(image.module.file_name()))
                .or(is_go.then_some(Self::Go))
        });
        language.unwrap_or(Self::Native)
    }

    fn of_file(name: &str) -> Option<Self> {
        let (stem, _) = name
            .trim_start_matches("lib")
            .split_once('.')
            .unwrap_or((name, ""));
        Some(match stem {
            "jvm" => Self::Java,
            "node" | "nodejs" => Self::Node,
            "coreclr" => Self::DotNet,
            _ => return None,
        })
    }

    /// What the runtime of the thread `tid` lacks.
    pub fn checks(&self, tid: u32, jit: &Runtime, generates_code: bool) -> Vec<Check> {
        let has = |flag: &str| -> Result<String> {
            has_flag(tid, flag)
                .then(|| format!("it has {flag}"))
                .with_context(|| format!("it was started without {flag}"))
        };
        let listed = jit.files().next().map(|(path, functions)| {
            let path = printable(path.as_os_str().as_encoded_bytes());
            format!("{path} names {functions} functions")
        });
        let names = |remedy| Check {
            name: "JIT names",
            finding: listed.clone().context("it has no perf map or jitdump file"),
            remedy,
        };
        match self {
            Self::Java => {
                let mut names = names(
                    "Run `jcmd PID Compiler.perfmap` while sampling, or start it with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit.",
                );
                if listed.is_none() && has_flag(tid, "-XX:+DumpPerfMapAtExit") {
                    names.finding = Err(anyhow::anyhow!("it writes its perf map only as it exits"));
                    names.remedy =
                        "Sample it until then, or run `jcmd PID Compiler.perfmap` while sampling.";
                }
                let frames = Check {
                    name: "frame pointers",
                    finding: has("-XX:+PreserveFramePointer"),
                    remedy: "Add that flag. Without it, stacks end in compiled Java code.",
                };
                vec![frames, names]
            }
            Self::Node => vec![
                names("Start it with --perf-basic-prof."),
                Check {
                    name: "interpreter",
                    finding: has("--interpreted-frames-native-stack"),
                    remedy: "Add that flag. Without it, all functions that are not compiled yet share one name.",
                },
            ],
            Self::DotNet => vec![names("Start it with DOTNET_PerfMapEnabled=1.")],
            Self::Interpreted(title, refusal) => vec![
                Check {
                    name: "interpreter",
                    finding: match refusal {
                        Some(reason) => Err(anyhow::anyhow!(
                            "{title} shows only native frames: {reason}"
                        )),
                        None => Ok(format!("the frames of {title} are read, with no flags")),
                    },
                    remedy: "Use an ordinary build of CPython 3.9 to 3.15. From 3.12 on, -X perf names the functions of any build.",
                },
                Check {
                    name: "kernel",
                    finding: check_kernel().map(|()| "eBPF can read them on this one".into()),
                    remedy: "That takes Linux 5.17 or later, with BTF. Until then, Python 3.12 and later name their functions with -X perf.",
                },
            ],
            Self::Native | Self::Go if generates_code || listed.is_some() => vec![names(
                "It has code outside any file, which shows as [anon]. Have it write /tmp/perf-PID.map.",
            )],
            Self::Native | Self::Go => Vec::new(),
        }
    }
}

/// Whether `flag` is on the command line, or in a variable that runtimes take flags from.
fn has_flag(tid: u32, flag: &str) -> bool {
    const VARIABLES: [&str; 4] = [
        "JAVA_TOOL_OPTIONS",
        "JDK_JAVA_OPTIONS",
        "_JAVA_OPTIONS",
        "NODE_OPTIONS",
    ];
    let text = |name| {
        let bytes = std::fs::read(format!("/proc/{tid}/{name}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let (arguments, environment) = (text("cmdline"), text("environ"));
    let from_variables = environment
        .split('\0')
        .filter_map(|entry| entry.split_once('='))
        .filter(|(name, _)| VARIABLES.contains(name))
        .flat_map(|(_, flags)| flags.split_whitespace());
    // V8 takes `_` for `-`.
    let mut words = arguments.split('\0').chain(from_variables);
    words.any(|word| word.replace('_', "-") == flag)
}

#[cfg(test)]
mod tests {
    use super::Language;

    #[test]
    fn runtimes_are_known_by_their_files() {
        for (name, language) in [
            ("libjvm.so", Some(Language::Java)),
            ("node", Some(Language::Node)),
            ("libnode.so.108", Some(Language::Node)),
            ("libcoreclr.so", Some(Language::DotNet)),
            ("node_exporter", None),
        ] {
            assert_eq!(Language::of_file(name), language, "{name}");
        }
    }
}
