# Prometheus alerts on the agent's own health. List this file under `rule_files`.
groups:
  - name: profiler-agent
    rules:
      - alert: ProfilerAgentDown
        expr: up{job=~".*profiler-agent.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: No metrics come from this machine. Read the agent's log.

      - alert: ProfilerAgentStalled
        expr: rate(profiler_samples_seen_total[10m]) == 0 and on (job, instance) profiler_cpu_seconds_total{workload="other"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answers, but takes no samples"
          description: Ask /healthz, and run `profiler-agent doctor` there.

      # not_delivered is left out: it counts the samples of idle CPUs and of other scopes too.
      - alert: ProfilerAgentLosingSamples
        expr: sum without (cause) (rate(profiler_samples_lost_total{cause!="not_delivered"}[10m])) > 0.01 * rate(profiler_samples_kept_total[10m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} loses over 1% of its samples"
          description: Give the agent more CPU, or lower its frequency.

      - alert: ProfilerAgentStacksTruncated
        expr: sum without (cause) (rate(profiler_stacks_truncated_total[30m])) > 0.2 * (rate(profiler_samples_kept_total[30m]) > 5)
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Over 20% of the stacks on {{ $labels.instance }} are cut short"
          description: Run `profiler-agent doctor --pid N` on the busiest process.

      - alert: ProfilerAgentTriggerDisarmed
        expr: increase(profiler_trigger_disarmed_total[1h]) > 0
        labels: { severity: info }
        annotations:
          summary: "The trigger {{ $labels.trigger }} on {{ $labels.instance }} was disarmed"
          description: Its probes cost more than probe_budget. Probe a function that is called less often.

      - alert: ProfilerAgentReloadRefused
        expr: profiler_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs on old settings"
          description: Its log has the line of the mistake. Until that is mended, a restart may fail.

      - alert: ProfilerAgentLosingHistory
        expr: increase(profiler_history_dropped_total{cause=~"queue_full|write_failed"}[15m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot store profiles: {{ $labels.cause }}"
          description: The disk of its state directory is full or slow.

      - alert: ProfilerAgentLosingPushes
        expr: increase(profiler_push_dropped_total[15m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops profiles for {{ $labels.exporter }}: {{ $labels.cause }}"
          description: The receiver is down or refuses them. The agent's log has its answer.
