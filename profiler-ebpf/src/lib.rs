//! What the eBPF programs and the agent share.

#![no_std]
