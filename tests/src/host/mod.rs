//! Workloads and agents on the machine that runs the tests.
