# For `promtool test rules`. In each case, only the instance "sick" must fire.
rule_files: [../../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="profiler-agent", instance="sick"}', values: 1x10 0x70 }
      - { series: 'up{job="profiler-agent", instance="well"}', values: 1x58 0 0 1x20 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentDown", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_samples_seen_total{job="profiler-agent", instance="sick"}', values: 0+600x10 6000x70 }
      - { series: 'profiler_cpu_seconds_total{job="profiler-agent", instance="sick", workload="other"}', values: 0x80 }
      - { series: 'profiler_samples_seen_total{job="profiler-agent", instance="well"}', values: 0+600x80 }
      - { series: 'profiler_cpu_seconds_total{job="profiler-agent", instance="well", workload="other"}', values: 0x80 }
      - { series: 'profiler_samples_seen_total{job="profiler-agent", instance="rare-event"}', values: 0x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentStalled", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_samples_kept_total{job="profiler-agent", instance="sick"}', values: 0+1000x80 }
      - { series: 'profiler_samples_lost_total{job="profiler-agent", instance="sick", cause="ring_full"}', values: 0+20x80 }
      - { series: 'profiler_samples_kept_total{job="profiler-agent", instance="well"}', values: 0+1000x80 }
      - { series: 'profiler_samples_lost_total{job="profiler-agent", instance="well", cause="ring_full"}', values: 0+5x80 }
      - { series: 'profiler_samples_lost_total{job="profiler-agent", instance="well", cause="not_delivered"}', values: 0+500x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentLosingSamples", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_samples_kept_total{job="profiler-agent", instance="sick"}', values: 0+1000x80 }
      - { series: 'profiler_stacks_truncated_total{job="profiler-agent", instance="sick", cause="no_rule"}', values: 0+300x80 }
      - { series: 'profiler_samples_kept_total{job="profiler-agent", instance="well"}', values: 0+1000x80 }
      - { series: 'profiler_stacks_truncated_total{job="profiler-agent", instance="well", cause="no_rule"}', values: 0+100x80 }
      - { series: 'profiler_samples_kept_total{job="profiler-agent", instance="idle"}', values: 0+2x80 }
      - { series: 'profiler_stacks_truncated_total{job="profiler-agent", instance="idle", cause="no_rule"}', values: 0+1x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentStacksTruncated", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_config_last_reload_successful{job="profiler-agent", instance="sick"}', values: 1x10 0x70 }
      - { series: 'profiler_config_last_reload_successful{job="profiler-agent", instance="well"}', values: 0x50 1x30 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentReloadRefused", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_history_dropped_total{job="profiler-agent", instance="sick", cause="write_failed"}', values: 0+4x80 }
      - { series: 'profiler_history_dropped_total{job="profiler-agent", instance="well", cause="write_failed"}', values: 3x80 }
      - { series: 'profiler_history_dropped_total{job="profiler-agent", instance="well", cause="size_limit"}', values: 0+4x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentLosingHistory", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_push_dropped_total{job="profiler-agent", instance="sick", cause="queue_full", exporter="otlp"}', values: 0+4x80 }
      - { series: 'profiler_push_dropped_total{job="profiler-agent", instance="well", cause="queue_full", exporter="otlp"}', values: 3x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentLosingPushes", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
  - interval: 1m
    input_series:
      - { series: 'profiler_trigger_disarmed_total{job="profiler-agent", instance="sick", trigger="f"}', values: 0x30 1x50 }
      - { series: 'profiler_trigger_disarmed_total{job="profiler-agent", instance="well", trigger="f"}', values: 2x80 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ProfilerAgentTriggerDisarmed", alertstate="firing"})
        eval_time: 1h
        exp_samples: [{ labels: '{instance="sick"}', value: 1 }]
