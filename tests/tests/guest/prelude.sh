# What the scripts of the guest tests share.

# perf record, without the steps that take seconds on an emulated CPU.
record() { perf record --quiet --no-buildid --no-buildid-cache --no-bpf-event "$@"; }

# Starts the two workloads on one CPU, so that its trace ring holds both.
share_a_cpu() {
    taskset 2 alpha & alpha=$!
    taskset 2 beta & beta=$!
}

