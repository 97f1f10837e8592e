//! Lets other threads borrow the trace PMU from the thread that drains the rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use rustix::event::{EventfdFlags, eventfd};

enum Request {
    /// Dropping the sender says that the PMU is free.
    Lend(mpsc::Sender<()>),
    Return,
}

/// A handle to the thread of a capture. It may outlive the capture, and then does nothing.
#[derive(Clone)]
pub struct Control {
    requests: mpsc::Sender<Request>,
    bell: Arc<OwnedFd>,
}

impl Control {
    /// Blocks until the capture has closed its trace events. It opens none until every loan is dropped.
    ///
    /// A capture answers once it [streams](super::Capture::stream).
    pub fn lend_trace(&self) -> TraceLoan {
        let (freed, is_free) = mpsc::channel();
        self.send(Request::Lend(freed));
        let _ = is_free.recv();
        TraceLoan(self.clone())
    }

    fn send(&self, request: Request) {
        if self.requests.send(request).is_ok() {
            // It fails only if it has been rung and not heard.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

/// Keeps a capture off the trace PMU.
#[must_use = "dropping it gives the PMU back"]
pub struct TraceLoan(Control);

impl Drop for TraceLoan {
    fn drop(&mut self) {
        self.0.send(Request::Return);
    }
}

/// The capture's end of its [`Control`]s. Its descriptor is readable while requests wait.
pub struct Loans {
    control: Control,
    requests: mpsc::Receiver<Request>,
    count: usize,
}

impl Loans {
    pub fn new() -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            control: Control {
                requests: sender,
                bell: Arc::new(bell),
            },
            requests,
            count: 0,
        })
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub fn is_lent(&self) -> bool {
        self.count > 0
    }

    /// Takes the requests. The new borrowers wait until the result is dropped.
    pub fn receive(&mut self) -> Vec<mpsc::Sender<()>> {
        let mut waiting = Vec::new();
        if rustix::io::read(&self.control.bell, &mut [0; 8]).is_ok() {
            for request in self.requests.try_iter() {
                match request {
                    Request::Lend(freed) => {
                        self.count += 1;
                        waiting.push(freed);
                    }
                    Request::Return => self.count -= 1,
                }
            }
        }
        waiting
    }
}

impl AsFd for Loans {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.bell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrower_waits_for_the_capture_and_the_last_loan_gives_the_pmu_back() -> io::Result<()> {
        let mut loans = Loans::new()?;
        let mut borrow = || {
            let control = loans.control();
            let borrower = std::thread::spawn(move || control.lend_trace());
            let waiting = std::iter::repeat_with(|| loans.receive()).find(|it| !it.is_empty());
            assert!(!borrower.is_finished());
            drop(waiting);
            borrower.join().unwrap()
        };
        for (loan, is_lent) in [(borrow(), true), (borrow(), false)] {
            drop(loan);
            loans.receive();
            assert_eq!(loans.is_lent(), is_lent);
        }
        let control = loans.control();
        drop(loans);
        drop(control.lend_trace());
        Ok(())
    }
}
