use super::*;

/// Above the kernel's highest ID, so that no live process has it.
const FIRST_PID: u32 = 1 << 23;

fn task(pid: u32, tid: u32) -> TaskId {
    TaskId { pid, tid }
}

fn begin(processes: &mut Processes, pid: u32, time: u64) {
    processes.fork(task(pid, pid), task(1, 1), time, true);
    processes.rename(task(pid, pid), time, time.to_string().as_bytes(), true);
}

/// Threads end in any order, by exit or by another's exec.
fn churn(processes: &mut Processes, count: u32) {
    let mut random = fastrand::Rng::with_seed(count.into());
    for pid in (FIRST_PID..).step_by(2).take(count as usize) {
        begin(processes, pid, 1000);
        let mut threads = vec![task(pid, pid), task(pid, pid + 1)];
        processes.fork(threads[1], threads[0], 1000, true);
        if random.bool() {
            processes.exit(threads[0]);
            processes.rename(threads[0], 1000, b"next", true);
            threads.pop();
        }
        random.shuffle(&mut threads);
        threads.into_iter().for_each(|task| processes.exit(task));
    }
}

#[test]
fn memory_does_not_grow_with_exited_processes() {
    for is_live in [false, true] {
        let mut processes = Processes::new(is_live);
        churn(&mut processes, 20_000);
        assert!(processes.processes.len() <= EXITED_FOR_SAMPLES);
        assert!(processes.threads.len() <= EXITED_FOR_SAMPLES);
    }
}

#[test]
fn what_still_runs_outlasts_any_number_of_exits() {
    let mut processes = Processes::new(false);
    // One whose main thread has exited, and one that has the ID of an exited one.
    begin(&mut processes, 10, 1);
    processes.fork(task(10, 11), task(10, 10), 2, true);
    processes.exit(task(10, 10));
    begin(&mut processes, 20, 3);
    processes.exit(task(20, 20));
    begin(&mut processes, 20, 4);
    churn(&mut processes, 3000);
    let name = |pid| processes.at(pid, 5).and_then(|found| found.name.clone());
    assert_eq!((name(10), name(20)), (Some("1".into()), Some("4".into())));
    assert_eq!(processes.task(11), task(10, 11));
    assert_eq!(processes.thread_name(20), Some("4".into()));
}

#[test]
fn late_trace_finds_the_process_of_its_time() {
    let mut processes = Processes::new(false);
    processes.expect_trace();
    for time in [10, 20] {
        begin(&mut processes, 7, time);
        processes.exit(task(7, 7));
    }
    churn(&mut processes, 5000);
    let name = |time| processes.at(7, time).and_then(|found| found.name.clone());
    assert_eq!((name(15), name(25)), (Some("10".into()), Some("20".into())));
}

#[test]
fn a_live_process_that_ends_without_a_record_is_forgotten() {
    let mut processes = Processes::new(true);
    let pids = [FIRST_PID, std::process::id()];
    pids.iter().for_each(|&pid| begin(&mut processes, pid, 1));
    (0..2 * AUDIT_SWEEPS).for_each(|_| processes.sweep());
    assert!(processes.processes.keys().eq(&pids[1..]));
}
