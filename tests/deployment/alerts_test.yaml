# For `promtool test rules`.
rule_files: [../../docker/prometheus/alerts.yaml]

tests:
  - name: a checkpoint is stale after three rounds, unless the timer is off
    interval: 1m
    input_series:
      - {series: 'replaysvc_checkpoint_age_seconds{instance="stuck"}', values: 0+60x60}
      - {series: 'replaysvc_checkpoint_interval_seconds{instance="stuck"}', values: 600x60}
      - {series: 'replaysvc_checkpoint_duration_seconds{instance="stuck"}', values: 0x60}
      - {series: 'replaysvc_checkpoint_age_seconds{instance="large"}', values: 0+60x60}
      - {series: 'replaysvc_checkpoint_interval_seconds{instance="large"}', values: 600x60}
      - {series: 'replaysvc_checkpoint_duration_seconds{instance="large"}', values: 900x60}
      - {series: 'replaysvc_checkpoint_age_seconds{instance="no timer"}', values: 0+60x60}
      - {series: 'replaysvc_checkpoint_interval_seconds{instance="no timer"}', values: 0x60}
      - {series: 'replaysvc_checkpoint_duration_seconds{instance="no timer"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 35m, alertname: ReplayCheckpointStale}
      - eval_time: 40m
        alertname: ReplayCheckpointStale
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations:
              summary: stuck has no checkpoint from the last 40m 0s
              description: A crash would lose all that came since. Look at the log and the free disk space.

  - name: a restart is reported for an hour, and a first start is not one
    interval: 1m
    input_series:
      - {series: 'replaysvc_engine_start_time_seconds{instance="first"}', values: 0 0 100x90}
      - {series: 'replaysvc_engine_start_time_seconds{instance="again"}', values: 100x9 stale _ 0 800x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: ReplayRestarted}
      - eval_time: 60m
        alertname: ReplayRestarted
        exp_alerts:
          - exp_labels: {instance: again, severity: warning}
            exp_annotations:
              summary: again restarted in the last hour
              description: "`replaysvc status` shows whether anything was lost."
      - {eval_time: 75m, alertname: ReplayRestarted}

  - name: a loss is reported for an hour
    interval: 1m
    input_series:
      - {series: 'replaysvc_last_loss_time_seconds{instance="whole"}', values: 0x80}
      - {series: 'replaysvc_last_loss_time_seconds{instance="killed"}', values: 0x9 600x2 0x67}
    alert_rule_test:
      - eval_time: 15m
        alertname: ReplayDataLost
        exp_alerts:
          - exp_labels: {instance: killed, severity: critical}
            exp_annotations:
              summary: killed started without all of its data 5m 0s ago
              description: What came after the checkpoint that it restored is gone.
      - {eval_time: 75m, alertname: ReplayDataLost}

  - name: a recovery lacked items, even if a later one lacked none
    interval: 1m
    input_series:
      - {series: 'replaysvc_unjournaled_items{instance="stock"}', values: 0x9 7x2 0x67}
      - {series: 'replaysvc_last_recovery_time_seconds{instance="stock"}', values: 0x9 600x2 780x67}
      - {series: 'replaysvc_unjournaled_items{instance="whole"}', values: 0x80}
      - {series: 'replaysvc_last_recovery_time_seconds{instance="whole"}', values: 0x9 600x70}
      - {series: 'replaysvc_unjournaled_items{instance="long ago"}', values: 7x80}
      - {series: 'replaysvc_last_recovery_time_seconds{instance="long ago"}', values: -9000x80}
    alert_rule_test:
      - eval_time: 15m
        alertname: ReplayDataMaybeLost
        exp_alerts:
          - exp_labels: {instance: stock, severity: warning}
            exp_annotations:
              summary: stock crashed with up to 7 items that its journal lacked
              description: Those of stock Reverb writers, and of actors that died too, are gone.
      - {eval_time: 75m, alertname: ReplayDataMaybeLost}

  - name: memory stays above nine tenths of the limit
    interval: 1m
    input_series:
      - {series: 'replaysvc_memory_bytes{instance="full"}', values: 95x5}
      - {series: 'replaysvc_memory_limit_bytes{instance="full"}', values: 100x5}
      - {series: 'replaysvc_memory_bytes{instance="spike"}', values: 89 89 89 89 99 99}
      - {series: 'replaysvc_memory_limit_bytes{instance="spike"}', values: 100x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: ReplayMemoryNearLimit
        exp_alerts:
          - exp_labels: {instance: full, severity: critical}
            exp_annotations:
              summary: full holds 95% of its memory limit
              description: Raise the limit or lower a table's max_size, or the system will kill the engine.

  - name: a table is blocked for over half an hour
    interval: 1m
    input_series:
      - {series: 'replaysvc_table_blocked_seconds{instance="a", table="queue", operation="insert"}', values: 0+60x40}
      - {series: 'replaysvc_table_blocked_seconds{instance="a", table="queue", operation="sample"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 30m, alertname: ReplayTableBlocked}
      - eval_time: 31m
        alertname: ReplayTableBlocked
        exp_alerts:
          - exp_labels: {instance: a, table: queue, operation: insert, severity: warning}
            exp_annotations:
              summary: queue on a has allowed no insert for 31m 0s
              description: Inserts wait for a learner, and samples for actors. A long warm-up looks the same.

  - name: an actor stays silent for longer than its restart takes
    interval: 1m
    input_series:
      - {series: 'replaysvc_actors{instance="killed", state="silent"}', values: 0 0 2x3}
      - {series: 'replaysvc_actors{instance="restarted", state="silent"}', values: 0 0 0 1 0 1}
      - {series: 'replaysvc_actors{instance="finished", state="closed"}', values: 8x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: ReplayActorSilent
        exp_alerts:
          - exp_labels: {instance: killed, state: silent, severity: warning}
            exp_annotations:
              summary: 2 actor(s) of killed went silent without closing
              description: They were killed, cut off or are stuck. `replaysvc status` names them.

  - name: a learner stays silent
    interval: 1m
    input_series:
      - {series: 'replaysvc_learners{instance="killed", state="silent"}', values: 0 0 1x3}
      - {series: 'replaysvc_learners{instance="evaluating", state="idle"}', values: 1x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: ReplayLearnerSilent
        exp_alerts:
          - exp_labels: {instance: killed, state: silent, severity: warning}
            exp_annotations:
              summary: 1 learner(s) of killed went silent without closing
              description: They were killed, frozen or cut off. `replaysvc status` names them.

  - name: a journal fails, or lags for longer than one slow sync
    interval: 1m
    input_series:
      - {series: 'replaysvc_journal_failing{instance="full"}', values: 0 0 1x3}
      - {series: 'replaysvc_journal_failing{instance="slow"}', values: 0x5}
      - {series: 'replaysvc_journal_lag_seconds{instance="slow"}', values: 0 0 20x3}
      - {series: 'replaysvc_journal_lag_seconds{instance="spike"}', values: 0 0 0 0 0 20}
    alert_rule_test:
      - eval_time: 5m
        alertname: ReplayJournalFailing
        exp_alerts:
          - exp_labels: {instance: full, severity: critical}
            exp_annotations:
              summary: full cannot write its journal or a step table's log
              description: Writers are held back. `replaysvc status` gives the error; look at the free disk space.
      - eval_time: 5m
        alertname: ReplayJournalLagging
        exp_alerts:
          - exp_labels: {instance: slow, severity: warning}
            exp_annotations:
              summary: The journal of slow is 20s behind
              description: The disk does not keep up with the writers.

  - name: a server is gone or not ready, for longer than a short restart
    interval: 1m
    input_series:
      - {series: 'up{job="replaysvc", instance="gone"}', values: 0x10}
      - {series: 'up{job="another", instance="not ours"}', values: 0x10}
      - {series: 'replaysvc_ready{instance="stuck"}', values: 0x10}
      - {series: 'replaysvc_ready{instance="restarting"}', values: 1x8 0 0}
    alert_rule_test:
      - eval_time: 10m
        alertname: ReplayDown
        exp_alerts:
          - exp_labels: {job: replaysvc, instance: gone, severity: critical}
            exp_annotations:
              summary: gone is not serving
              description: &down /readyz gives the reason, if the process runs. A long restore looks the same.
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations: {summary: stuck is not serving, description: *down}
