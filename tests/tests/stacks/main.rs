//! Whole stacks of programs without frame pointers.

mod known;
mod programs;
mod reference;
