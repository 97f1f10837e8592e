//! Turns the executed instructions of a program into Intel PT and perf.data.
