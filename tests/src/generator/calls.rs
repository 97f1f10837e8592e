//! The true stacks of a log whose every return matches its call.

use super::{Exit, Log};

/// Follows the calls and returns of a log.
pub struct Calls<'a> {
    log: &'a Log,
    step: usize,
    executed: u64,
    returns: Vec<u64>,
}

impl<'a> Calls<'a> {
    /// Starts at the first instruction.
    pub fn new(log: &'a Log) -> Self {
        Self {
            log,
            step: 0,
            executed: 0,
            returns: Vec::new(),
        }
    }

    /// The return addresses, outermost first, at the instruction with this number. Numbers must
    /// not go back.
    pub fn at(&mut self, instruction: u64) -> &[u64] {
        while let Some((block, next)) = self.log.step(self.step)
            && self.executed + block.addresses.len() as u64 <= instruction
        {
            match block.exit {
                Exit::Call(target) if target == block.end => {}
                Exit::Call(_) | Exit::IndirectCall => self.returns.push(block.end),
                Exit::Return => assert_eq!(self.returns.pop(), Some(next), "a return has no call"),
                _ => {}
            }
            self.step += 1;
            self.executed += block.addresses.len() as u64;
        }
        &self.returns
    }
}
