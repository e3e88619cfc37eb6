groups:
  - name: replaysvc
    rules:
      # The interval is the pause between saves, so a save's own length counts too.
      - alert: ReplayCheckpointStale
        expr: |
          replaysvc_checkpoint_age_seconds
            > 3 * (replaysvc_checkpoint_interval_seconds + replaysvc_checkpoint_duration_seconds)
          and replaysvc_checkpoint_interval_seconds > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no checkpoint from the last {{ humanizeDuration $value }}"
          description: A crash would lose all that came since. Look at the log and the free disk space.

      # The start time is 0 until an engine serves. It moves when the supervisor replaces the
      # engine and also when the whole container restarts, which resets every counter.
      - alert: ReplayRestarted
        expr: |
          replaysvc_engine_start_time_seconds
            > min_over_time((replaysvc_engine_start_time_seconds > 0)[1h:15s])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted in the last hour"
          description: "`replaysvc status` shows whether anything was lost."

      # A later crash that the journal recovers from sets the time back to 0.
      - alert: ReplayDataLost
        expr: time() - (max_over_time(replaysvc_last_loss_time_seconds[1h]) > 0) < 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} started without all of its data {{ humanizeDuration $value }} ago"
          description: What came after the checkpoint that it restored is gone.

      # Only a warning, since the count includes items that living adders have sent again.
      - alert: ReplayDataMaybeLost
        expr: |
          max_over_time(
            (replaysvc_unjournaled_items and time() - replaysvc_last_recovery_time_seconds < 600)[50m:15s]
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} crashed with up to {{ $value }} items that its journal lacked"
          description: Those of stock Reverb writers, and of actors that died too, are gone.

      - alert: ReplayMemoryNearLimit
        expr: replaysvc_memory_bytes / replaysvc_memory_limit_bytes > 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds {{ humanizePercentage $value }} of its memory limit"
          description: Raise the limit or lower a table's max_size, or the system will kill the engine.

      - alert: ReplayTableBlocked
        expr: replaysvc_table_blocked_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} on {{ $labels.instance }} has allowed no {{ $labels.operation }} for {{ humanizeDuration $value }}"
          description: Inserts wait for a learner, and samples for actors. A long warm-up looks the same.

      # An actor or a learner is forgotten after an hour of silence, or as soon as one of its name reports.
      - alert: ReplayActorSilent
        expr: replaysvc_actors{state="silent"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} actor(s) of {{ $labels.instance }} went silent without closing"
          description: They were killed, cut off or are stuck. `replaysvc status` names them.

      - alert: ReplayLearnerSilent
        expr: replaysvc_learners{state="silent"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} learner(s) of {{ $labels.instance }} went silent without closing"
          description: They were killed, frozen or cut off. `replaysvc status` names them.

      - alert: ReplayJournalFailing
        expr: replaysvc_journal_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its journal or a step table's log"
          description: Writers are held back. `replaysvc status` gives the error; look at the free disk space.

      - alert: ReplayJournalLagging
        expr: replaysvc_journal_lag_seconds > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The journal of {{ $labels.instance }} is {{ humanizeDuration $value }} behind"
          description: The disk does not keep up with the writers.

      # The rules above are silent about a server that is gone.
      - alert: ReplayDown
        expr: up{job="replaysvc"} == 0 or replaysvc_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not serving"
          description: /readyz gives the reason, if the process runs. A long restore looks the same.
