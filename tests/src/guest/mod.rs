//! QEMU guests with the test PMU.
