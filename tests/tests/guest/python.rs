//! Python's frames on older kernels, whose verifiers and `task_struct` differ.

use std::path::Path;

use anyhow::Result;
use tests::guest::Root;
use tests::rig::require_programs;

use crate::{kernels, on_kernel, scraped};

const SCRIPT: &str = r#"
cat > /busy.py <<END
import _thread
def spin():
    while True: sum(range(999))
def first(): spin()
def second(): spin()
_thread.start_new_thread(second, ())
first()
END
PYTHONHOME=/usr python3 -S /busy.py &
serve run --pid $! --unwind kernel --trace off --watch first --watch second
for function in first second; do
    await scrape run "profiler_watched_function_cpu_seconds_total{function=\"$function\"}" '> 0.1'
done
stop
"#;

/// Debian's interpreter, and what it needs of its library to start.
fn install(root: &Root) -> Result<()> {
    root.program("/usr/bin/python3")?;
    ["__init__", "aliases", "utf_8"]
        .iter()
        .try_for_each(|name| {
            let module = format!("/usr/lib/python3.11/encodings/{name}.py");
            root.copy(Path::new(&module), &module)
        })
}

#[test]
fn each_thread_has_its_frames() -> Result<()> {
    if !require_programs(&["/usr/bin/python3"]) {
        return Ok(());
    }
    kernels(0).iter().try_for_each(|&kernel| {
        on_kernel(kernel, install, SCRIPT, |outcome| {
            let scrape = scraped(outcome, "run")?;
            let count = |outcome| scrape.sum("stacks_interpreted_total", outcome);
            assert!(count("\"named\"") > 10.0, "{scrape}");
            assert_eq!(count("no_thread") + count("name_lost"), 0.0, "{scrape}");
            Ok(())
        })
    })
}
