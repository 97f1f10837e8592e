//! Each kind of trigger, on each kind of program.

use std::process::{Command, Stdio};

use anyhow::Result;
use tests::host::{Running, compile, go_workload, require_sampling};
use tests::rig::require_programs;

use crate::{catch, json, server, start, when};

/// A test for each mode of the server: its rule, and the row that must name the cause.
macro_rules! servers {
    ($($name:ident: $mode:literal, $rule:literal, $flags:literal, $state:literal, $cause:literal;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            if require_sampling() {
                catch(concat!($rule, " > 2ms"), $flags, &server()?, $mode)?.blames($state, $cause);
            }
            Ok(())
        }
    )*};
}

servers! {
    computing: "compute", "handle_request", "--unwind kernel", "on CPU", "rebuild_index < handle_request";
    waiting_on_a_lock: "lock", "handle_request", "--unwind kernel", "blocked", "take_lock < handle_request";
    with_stacks_unwound_by_the_agent: "lock", "handle_request", "--unwind agent", "blocked", "futex, in";
    under_seccomp: "seccomp", "handle_request", "", "on CPU", "rebuild_index";
    after_longjmp: "jump", "handle_request", "", "on CPU", "rebuild_index";
    after_threads_died_inside: "die", "handle_request", "", "on CPU", "rebuild_index";
    through_an_indirect_tail_call: "tail", "dispatch", "", "on CPU", "rebuild_index";
    after_the_main_thread_has_ended: "headless", "handle_request", "", "on CPU", "rebuild_index";
    a_system_call: "compute", "syscall:clock_nanosleep", "", "blocked", "clock_nanosleep, in";
    a_pair_by_thread: "compute", "parse..parse", "", "blocked", "clock_nanosleep, in";
    a_pair_by_argument: "async", "request_begins@1..request_ends@2", "", "on CPU", "rebuild_index";
    usdt_probes: "async", "usdt:server:start@1..usdt:server:done@1", "", "on CPU", "rebuild_index";
}

#[test]
fn a_call_that_was_jumped_out_of_is_not_counted() -> Result<()> {
    if require_sampling() {
        // Between its calls the server sleeps, and no call that returns does.
        let caught = catch("handle_request > 2ms", "", &server()?, "jump")?;
        assert_eq!(
            caught.stacks.with("[blocked: clock_nanosleep]"),
            0,
            "{}",
            caught.report
        );
    }
    Ok(())
}

#[test]
fn exceptions_pass_through_a_probed_function() -> Result<()> {
    if require_sampling() && require_programs(&["g++"]) {
        let program = compile("thrower.cpp", |source, program| {
            let mut compiler = Command::new("g++");
            compiler.arg("-O2").arg(source).arg("-o").arg(program);
            compiler
        })?;
        let caught = catch("shop::Cart::total > 2ms", "", &program, "")?;
        caught.blames("on CPU", "shop::reprice < shop::Cart::total");
        assert_eq!(
            caught.stacks.with("[blocked: clock_nanosleep]"),
            0,
            "{}",
            caught.report
        );
    }
    Ok(())
}

#[test]
fn a_goroutine_is_followed_to_another_thread_and_stack() -> Result<()> {
    if require_sampling() && require_programs(&["go"]) {
        let program = go_workload("mover", &["-ldflags=-s -w"])?;
        // Its slow calls compute for 3 ms and sleep for 5.
        let caught = catch("main.handle > 8ms", "", &program, "")?;
        caught.blames("on CPU", "main.crunch < main.handle");
        caught.blames("blocked", "goroutine parked");
    }
    Ok(())
}

#[test]
fn the_first_call_of_a_command_is_caught_with_its_duration() -> Result<()> {
    if require_sampling() {
        let summary = json(
            when("handle_request > 2ms", "--format summary --")
                .arg(server()?)
                .arg("once"),
        )?;
        let (call, times) = (&summary["slow_calls"][0], &summary["nanoseconds_by_state"]);
        let time = |state: &str| times[state].as_f64().unwrap_or(0.0);
        // It computes for 3 ms of its thread's clock.
        assert!((2.8e6..6e6).contains(&time("running")), "{summary}");
        let rest = call["duration_ns"].as_f64().unwrap_or(0.0)
            - time("running")
            - time("runnable")
            - time("blocked");
        assert!(
            rest.abs() < 1e3 && call["samples"].as_u64() >= Some(4),
            "{summary}"
        );
    }
    Ok(())
}

#[test]
fn a_process_that_starts_later_is_probed_and_a_bystander_is_not() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let bystander = start(&server()?, "compute")?;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "echo; read line; \"$0\" compute; :"])
        .arg(server()?);
    let mut shell = Running::ready(&mut shell)?;
    let arguments = format!("--pid {} --format summary --count 5", shell.pid());
    let snapshot = Running::start(
        when("server:handle_request > 2ms", &arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::null()),
    )?;
    snapshot.wait_for_sampling()?;
    shell.proceed()?;
    let summary: serde_json::Value = serde_json::from_str(&snapshot.finish()?)?;
    let pids = summary["slow_calls"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|call| &call["pid"]);
    assert_eq!(
        pids.filter(|pid| **pid != bystander.pid()).count(),
        5,
        "{summary}"
    );
    // The kernel maps this into a process at its first breakpoint.
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", bystander.pid()))?;
    assert!(!maps.contains("[uprobes"), "{maps}");
    Ok(())
}

#[test]
fn of_a_recursion_only_the_outermost_call_is_captured() -> Result<()> {
    if require_sampling() {
        let caught = catch("descend > 2ms", "", &server()?, "recurse")?;
        caught.blames("on CPU", "rebuild_index < descend");
        assert!(
            caught.report.contains("  in descend < main <"),
            "{}",
            caught.report
        );
    }
    Ok(())
}
