# What the scripts of the guest tests share.

# perf record, without the steps that take seconds on an emulated CPU.
record() { perf record --quiet --no-buildid --no-buildid-cache --no-bpf-event "$@"; }

# Starts the two workloads on one CPU, so that its trace ring holds both.
share_a_cpu() {
    taskset 2 alpha & alpha=$!
    taskset 2 beta & beta=$!
}

# Repeats a command until it succeeds. After a minute, shows the logs and fails.
await() {
    local deadline=$(($(date +%s) + 60))
    until "$@"; do
        [ "$(date +%s)" -lt $deadline ] || { echo "never true: $*"; tail -n 60 ./*.agent ./*.prom; exit 1; }
        sleep 0.2
    done
}

# serve NAME FLAGS: starts `run`, with its log in NAME.agent.
serve() {
    local name=$1; shift
    profiler-agent run --listen 127.0.0.1:0 --state-dir "/tmp/$name.state" "$@" 2> "$name.agent" & agent=$!
    await serving_or_dead "$name.agent"
    url=$(grep -o 'http://.*/metrics' "$name.agent") || { cat "$name.agent"; exit 1; }
}

serving_or_dead() { grep -qs 'serving metrics at' "$1" || ! kill -0 $agent; }

stop() { kill $agent; wait $agent; }

# scrape NAME SERIES TEST: saves NAME.prom, and tests the sum of the series that begin with SERIES.
scrape() {
    wget -q -O "$1.prom" "$url" &&
        awk -v series="$2" "index(\$0, series) == 1 { sum += \$NF } END { exit !(sum $3) }" "$1.prom"
}

# fails NAME COMMAND: runs a command that must fail, with its errors in NAME.
fails() { local name=$1; shift; if "$@" 2> "$name"; then echo "succeeded: $*"; exit 1; fi; }

