//! Names that are hard to come by.

use std::fs;

use anyhow::Result;
use tests::host::{folded, snapshot};

const SPIN: &str = "import time
def spin():
    end = time.process_time() + 0.03
    while time.process_time() < end: pass
    return [1]
for _ in range(5): spin()
";

#[test]
fn an_odd_frame_keeps_the_stack() -> Result<()> {
    const ODD: &str = "class Path(str): pass
exec(compile('spin()', Path('/sub.py'), 'exec'))
def f(): spin()
names = {name: '' for name in ('co_name', 'co_qualname') if hasattr(f.__code__, name)}
type(f)(f.__code__.replace(**names), globals())()";
    for python in [crate::oldest(), crate::newest()].into_iter().flatten() {
        let profile = folded(
            snapshot("--")
                .arg(python)
                .arg("-c")
                .arg([SPIN, ODD].concat()),
        )?;
        for (caller, odd) in [
            (";<module> (<string>:8);", ";<module> (<unknown>:1);"),
            (";<module> (<string>:11);", ";<unknown> (<string>:9);"),
        ] {
            let is_whole =
                |stack: &str| [caller, odd, ";spin ("].iter().all(|it| stack.contains(it));
            assert!(profile.count(is_whole) > 0, "{odd}{profile}");
        }
    }
    Ok(())
}

#[test]
fn scopes_within_a_line_before_3_11() -> Result<()> {
    const SCOPES: &str = "class A:
    def m(self): return [spin() for _ in [1]]
    def n(self):
        return list(map(lambda _: [spin() for _ in [1]], [1]))
    def o(self, a={spin()[0] for _ in [1]}): return {k: (lambda: spin())() for k in a}
    def p(self):
        return [list(spin() for _ in [1]) for _ in {1 for _ in spin() if spin()}]
A().m(); A().n(); A().o(); A().p()
time.sleep(1)
";
    let Some(python) = crate::oldest() else {
        return Ok(());
    };
    let script = tempfile::NamedTempFile::new()?;
    fs::write(&script, [SPIN, SCOPES].concat())?;
    // A file that is written within a few clock ticks of the start may be newer than the process.
    std::thread::sleep(std::time::Duration::from_millis(200));
    let profile = folded(snapshot("--").arg(python).arg(script.path()))?;
    for name in [
        "A.m.<locals>.<listcomp>",
        "A.n.<locals>.<lambda>.<locals>.<listcomp>",
        "A.<setcomp>",
        "A.o.<locals>.<dictcomp>.<lambda>",
        "A.p.<locals>.<listcomp>.<genexpr>",
        "A.p.<locals>.<setcomp>",
    ] {
        assert!(profile.with(&format!(";{name} (")) > 0, "{name}{profile}");
    }
    Ok(())
}
