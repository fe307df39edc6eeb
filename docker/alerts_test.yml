# promtool test rules docker/alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy pipeline raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="intake"}', values: 1x120 }
      - { series: adloom_worker_ready, values: 1x120 }
      - { series: 'adloom_shard_workers{shard="0",instance="a"}', values: 2x120 }
      - { series: 'adloom_shard_workers{shard="0",instance="cut-off"}', values: 0x120 }
      - { series: adloom_degraded_results_total, values: 0+1x120 }
      - { series: 'adloom_intake_turn_timestamp_seconds{step="log"}', values: 0+60x120 }
      - { series: 'adloom_results_total{status="ok"}', values: 0+1000x120 }
      - { series: 'adloom_results_total{status="expired"}', values: 0+1x120 }
      - { series: 'adloom_predicted_clicks_total{arm="control"}', values: 0+10x120 }
      - { series: 'adloom_observed_clicks_total{arm="control"}', values: 0+11x120 }
      - { series: 'adloom_predicted_clicks_total{arm="treatment"}', values: 0x120 }
      - { series: 'adloom_observed_clicks_total{arm="treatment"}', values: 0x120 }
      - { series: 'adloom_model_age_seconds{arm="control"}', values: 86400+60x120 }
      - { series: 'adloom_model_age_seconds{arm="treatment"}', values: 900000+60x120 }
      - { series: adloom_follow_refusals_in_a_row, values: 1x120 }
      - { series: 'adloom_shadow_requests_total{outcome="dropped"}', values: 0+100x120 }
      - { series: 'adloom_paced_campaigns{state="behind"}', values: 3x120 }
      - { series: 'adloom_paced_campaigns{state="on_plan"}', values: 7x120 }
      - { series: adloom_charged_today_micros, values: 1000x120 }
      - { series: adloom_over_delivery_micros, values: 10x120 }
      - { series: adloom_exploration_share, values: 0.02x120 }
      - { series: adloom_slots_explored_total, values: 0+20x120 }
      - { series: adloom_slots_filled_total, values: 0+1000x120 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 2h, exp_samples: [] }

  - name: a sick pipeline raises each fault
    interval: 1m
    input_series:
      - { series: 'up{job="intake"}', values: 0x120 }
      - { series: adloom_worker_ready, values: 0x120 }
      - { series: 'adloom_shard_workers{shard="0"}', values: 2x120 }
      - { series: 'adloom_shard_workers{shard="1"}', values: 0x120 }
      - { series: adloom_degraded_results_total, values: 0+50x120 }
      - { series: 'adloom_results_total{status="expired"}', values: 0+100x120 }
      - { series: 'adloom_request_seconds_bucket{le="0.5"}', values: 0x120 }
      - { series: 'adloom_request_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'adloom_event_to_feature_seconds_bucket{le="10"}', values: 0x120 }
      - { series: 'adloom_event_to_feature_seconds_bucket{le="+Inf"}', values: 0+100x120 }
      - { series: 'adloom_intake_lag_messages{step="stage"}', values: 500000x120 }
      - { series: 'adloom_intake_retries_total{step="log"}', values: 0+10x120 }
      - { series: 'adloom_intake_turn_timestamp_seconds{step="log"}', values: 0x120 }
      - { series: adloom_log_lag_records, values: 5000x120 }
      - { series: adloom_delivery_failures_total, values: 0+10x120 }
      - { series: 'adloom_intake_decisions_total{status="forged"}', values: 0+10x120 }
      - { series: adloom_intake_messages_total, values: 0+100x120 }
      - { series: adloom_dead_letters_total, values: 0+5x120 }
      - { series: adloom_archive_failures_total, values: 0+1x120 }
      - { series: 'adloom_feature_failures_total{feature="f"}', values: 0+1x120 }
      - { series: 'adloom_release_failures_total{kind="model"}', values: 0+1x120 }
      - { series: 'adloom_release{kind="model",instance="a"}', values: 1x120 }
      - { series: 'adloom_release{kind="model",instance="b"}', values: 2x120 }
      - { series: adloom_slots_requested_total, values: 0+100x120 }
      - { series: adloom_slots_filled_total, values: 0+10x120 }
      # The control's traffic would hide the treatment's fault in a sum.
      - { series: 'adloom_predicted_clicks_total{arm="control"}', values: 0+90x120 }
      - { series: 'adloom_observed_clicks_total{arm="control"}', values: 0+90x120 }
      - { series: 'adloom_predicted_clicks_total{arm="treatment"}', values: 0+10x120 }
      - { series: 'adloom_observed_clicks_total{arm="treatment"}', values: 0+3x120 }
      - { series: 'adloom_model_age_seconds{arm="control"}', values: 900000+60x120 }
      - { series: adloom_follow_refusals_in_a_row, values: 3x120 }
      - { series: adloom_follow_failures_total, values: 0+1x120 }
      - { series: 'adloom_shadow_requests_total{outcome="failed"}', values: 0+1x120 }
      - { series: 'adloom_paced_campaigns{state="behind"}', values: 7x120 }
      - { series: 'adloom_paced_campaigns{state="on_plan"}', values: 3x120 }
      - { series: adloom_charged_today_micros, values: 1000x120 }
      - { series: adloom_over_delivery_micros, values: 100x120 }
      - { series: adloom_exploration_share, values: 0.02x120 }
      - { series: adloom_slots_explored_total, values: 0+5x120 }
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 2h
        exp_samples: [{ labels: "{}", value: 27 }]
