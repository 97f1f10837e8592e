//! Last branch records from files: simulated call stacks, and the public captures.

mod branches;
mod stacks;
mod stitching;
