//! Runs tasks on all cores, while the calling thread answers their questions.

use std::num::NonZero;
use std::sync::{LazyLock, Mutex, mpsc};

/// Less trace than this is not worth starting threads for.
const LEAST_BYTES: usize = 16 << 10;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// Calls `work` with each of `tasks`, which together hold `bytes` of trace, and with a function
/// that leads to `answer`.
pub fn for_each<Task: Send, Question: Send, Answer: Send>(
    tasks: &mut [Task],
    bytes: usize,
    work: impl Fn(&mut Task, &mut dyn FnMut(Question) -> Answer) + Sync,
    mut answer: impl FnMut(Question) -> Answer,
) {
    let threads = CORES.min(tasks.len());
    let tasks = Mutex::new(tasks.iter_mut());
    let next = || tasks.lock().ok()?.next();
    if threads > 1 && bytes >= LEAST_BYTES {
        let (questions, asked) = mpsc::channel();
        std::thread::scope(|scope| {
            for questions in std::iter::repeat_n(questions, threads) {
                let (next, work) = (&next, &work);
                // If there is no thread to be had, the others or the caller do its share.
                let thread = std::thread::Builder::new().name("decoder".into());
                let _ = thread.spawn_scoped(scope, move || {
                    let mut ask = |question| {
                        let (reply, replied) = mpsc::sync_channel(1);
                        let _ = questions.send((question, reply));
                        replied
                            .recv()
                            .expect("the caller answers until all threads end")
                    };
                    std::iter::from_fn(next).for_each(|task| work(task, &mut ask));
                });
            }
            for (question, reply) in asked {
                let _ = reply.send(answer(question));
            }
        });
    }
    std::iter::from_fn(next).for_each(|task| work(task, &mut answer));
}
