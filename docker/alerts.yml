groups:
  - name: adloom
    rules:
      - alert: NoWorkerReady
        expr: absent(adloom_worker_ready == 1)
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No worker takes requests. Read their logs and run adloom status." }

      - alert: ShardWithoutWorker
        expr: max by (shard) (adloom_shard_workers) == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "Shard {{ $labels.shard }} has no worker, so its users get degraded results. Start one." }

      - alert: ResultsDegraded
        expr: sum(rate(adloom_degraded_results_total[5m])) > 0.01 * sum(rate(adloom_results_total[5m]))
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Over 1% of results lack their user's state. Workers' logs say whom they cannot reach; or a shard is overloaded." }

      - alert: NoIntake
        expr: absent(up{job="intake"} == 1)
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No intake runs, so features and budgets stand still. Start one." }

      - alert: RequestsFailing
        expr: |
          sum(rate(adloom_results_total{status=~"expired|error"}[5m]))
            > 0.01 * sum(rate(adloom_results_total[5m]))
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Over 1% of requests expire or fail. Add workers, or read the results' error." }

      - alert: RequestsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(adloom_request_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The p99 of requests is over 250 ms. Add workers." }

      - alert: FeaturesStale
        expr: histogram_quantile(0.99, sum by (le) (rate(adloom_event_to_feature_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Events take over 5 s to reach features. See which side lags." }

      - alert: IntakeBehind
        # One message of the log step is a whole batch.
        expr: sum by (step) (adloom_intake_lag_messages) > 100000 or sum(adloom_intake_lag_messages{step="log"}) > 1000
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Intake is far behind. Add intakes, up to one for each partition." }

      - alert: IntakeStalled
        expr: time() - min by (step) (adloom_intake_turn_timestamp_seconds) > 120
        for: 3m
        labels: { severity: page }
        annotations: { summary: "A step of intake stands still. Read its log and run adloom status." }

      - alert: WorkerBehind
        expr: max(adloom_log_lag_records) > 1000 or max(adloom_request_lag_messages) > 1000
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "A worker lags behind the log or its requests. Give it more cores, or add workers." }

      - alert: ResultsUndelivered
        expr: sum(increase(adloom_delivery_failures_total[2m])) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Workers cannot publish results. Run adloom status." }

      - alert: DecisionsUnverified
        expr: |
          sum(rate(adloom_intake_decisions_total{status=~"forged|unsigned"}[10m]))
            > 0.05 * sum(rate(adloom_intake_decisions_total[10m]))
        for: 10m
        labels: { severity: page }
        annotations: { summary: "Over 5% of decisions cannot be charged. Give every process the same key." }

      - alert: IntakeFailing
        expr: sum by (step) (increase(adloom_intake_retries_total[2m])) > 0
        for: 10m
        labels: { severity: page }
        annotations: { summary: "A step of intake keeps going back to its last commit. Its log says why." }

      - alert: DeadLetters
        expr: sum(rate(adloom_dead_letters_total[10m])) > 0.01 * sum(rate(adloom_intake_messages_total[10m]))
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Over 1% of messages are refused. Run adloom consume dead-letters." }

      - alert: DataDirFailing
        expr: increase(adloom_archive_failures_total[5m]) > 0 or increase(adloom_snapshot_failures_total[15m]) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Writes to data_dir fail. Mend it before Kafka's retention ends." }

      - alert: FeatureFailing
        expr: sum by (feature) (rate(adloom_feature_failures_total[5m])) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "A feature is served as null. Run adloom features list." }

      - alert: ReleaseFailing
        expr: sum by (kind) (increase(adloom_release_failures_total[5m])) > 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "A release cannot be taken in, so the one before serves. Read a worker's log." }

      - alert: WorkersDisagreeOnRelease
        expr: max by (kind) (adloom_release) != min by (kind) (adloom_release)
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "A worker has not taken in a release. Read its log." }

      - alert: TrackedEventsAtRisk
        expr: adloom_tracking_pending_events > 0 unless on (instance) rate(adloom_tracked_total{outcome="logged"}[2m]) > 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "Clicks and impressions wait in a worker's memory. Mend Kafka before restarting it." }

      - alert: SlotsUnfilled
        expr: sum(rate(adloom_slots_filled_total[15m])) < 0.5 * sum(rate(adloom_slots_requested_total[15m]))
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "Under half of the slots get an ad. Check budgets, floors and targeting." }

      - alert: UnderDelivery
        expr: |
          max(adloom_paced_campaigns{state="behind"}) > 0.5 * max(sum without (state) (adloom_paced_campaigns))
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "Most paced campaigns are behind their plans. Run adloom explain --ad on their ads." }

      - alert: OverDelivery
        expr: max(adloom_over_delivery_micros) > 0.05 * max(adloom_charged_today_micros)
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Over 5% of today's charges cannot be billed. Check intake's lag, and pace those campaigns." }

      - alert: ExplorationOffShare
        expr: |
          sum(rate(adloom_slots_explored_total[1h])) > 2 * max(adloom_exploration_share) * sum(rate(adloom_slots_filled_total[1h]))
            and sum(increase(adloom_slots_explored_total[1h])) > 100
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "Exploration has over twice its share of the ads shown. Too few others fill the slots." }

      - alert: ClicksMiscalibrated
        expr: |
          abs(ln(
            sum by (arm) (increase(adloom_observed_clicks_total[1h])) / sum by (arm) (increase(adloom_predicted_clicks_total[1h]))
          )) > scalar(ln(vector(1.5)))
            and sum by (arm) (increase(adloom_predicted_clicks_total[1h])) > 200
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "An arm's clicks differ from predictions by a factor over 1.5. Train a new model, or stop the treatment." }

      - alert: ModelStale
        expr: min(adloom_model_age_seconds{arm="control"}) > 7 * 86400
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "The live model was trained over a week ago. See why no newer one was released." }

      - alert: ModelsRefused
        expr: adloom_follow_refusals_in_a_row >= 3
        labels: { severity: ticket }
        annotations: { summary: "The last three models of train --follow failed the checks. Read its output, and check the events." }

      - alert: FollowingFails
        expr: increase(adloom_follow_failures_total[15m]) > 0
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "The updates of train --follow end in errors. Read its log." }

      - alert: ShadowFailing
        expr: |
          sum(increase(adloom_shadow_requests_total{outcome="failed"}[5m])) > 0
            or sum(increase(adloom_shadow_write_failures_total[5m])) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The model in shadow fails, or its scores cannot be written. Read a worker's log." }
