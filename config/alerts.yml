# Alert rules, described in docs/dashboard.md. `promtool test rules tests/prometheus/alerts.yml` tests them.
# Sums use `without`, so that runtimes stay apart and your own target labels reach the alerts.
groups:
  - name: kernelyard
    rules:
      # A device is often back before the next scrape.
      - alert: KernelyardDeviceLost
        expr: kernelyard_device_up == 0 or increase(kernelyard_device_losses_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} was lost."
          action: Find the cause in the process's log and the driver's. Tensors that only this device had must be made again.

      # The first proofs may end before the first scrape, and `increase` cannot see a counter that
      # starts above 0. The second half of each quarantine rule covers that.
      - alert: KernelyardWrongResultsServed
        expr: |
          increase(kernelyard_quarantines_total{served="true"}[1h]) > 0
          or (
            max_over_time(kernelyard_quarantines_total{served="true"}[1h]) > 0
            unless last_over_time(kernelyard_quarantines_total[10m] offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "A variant that served jobs on {{ $labels.device }} of {{ $labels.instance }} was found wrong."
          action: Run again the jobs that the log or Runtime::quarantines() lists, and mend the kernel.

      - alert: KernelyardVariantQuarantined
        expr: |
          increase(kernelyard_quarantines_total{served="false"}[1h]) > 0
          or (
            max_over_time(kernelyard_quarantines_total{served="false"}[1h]) > 0
            unless last_over_time(kernelyard_quarantines_total[10m] offset 1h)
          )
        labels: {severity: info}
        annotations:
          summary: "A variant was found wrong on {{ $labels.device }} of {{ $labels.instance }} before it served."
          action: Read the evidence in `kernelyard profile show`, and test the kernel with `kernelyard check`.

      # One max_trial is for the credit that a profile carries over, and one for a trial's overshoot.
      - alert: KernelyardLearningOverBudget
        expr: |
          sum without (operation, device) (kernelyard_learning_seconds)
            - sum without (operation, device) (kernelyard_saved_seconds)
          > kernelyard_learning_budget_ratio * sum without (operation, device) (kernelyard_serving_seconds)
            + 2 * kernelyard_max_trial_seconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Learning on {{ $labels.instance }} has cost {{ $value | humanizeDuration }} more than it saved, which is over its budget."
          action: Find the operation in the dashboard's last row, then lower selector.max_trial, or tune it and run frozen.

      # The wait, unlike the backlog, holds the jobs that are queued behind other jobs. At the
      # admission limit it is level, and the step up to that leaves both windows before `for` ends.
      - alert: KernelyardQueueBackingUp
        expr: |
          60 * deriv((
            sum without (operation) (rate(kernelyard_job_wait_seconds_sum[2m]))
            / sum without (operation) (rate(kernelyard_job_wait_seconds_count[2m]))
          )[4m:30s]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The wait for {{ $labels.device }} on {{ $labels.instance }} grows by {{ $value | humanizeDuration }} a minute."
          action: Look in the dashboard's second row for a kernel that got slower, or else submit less or add a device.

      - alert: KernelyardQueueStalled
        expr: |
          kernelyard_calls_in_flight >= kernelyard_admission_limit
          unless sum without (operation, device, outcome) (increase(kernelyard_jobs_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The queue on {{ $labels.instance }} is full, and no job ends."
          action: Look for a kernel that never returns on the device with a queue, then restart the process.

      # An occasional change of speed is routine, and the selector deals with it. One burst, however
      # many problems report it, stays in the window for less than `for`.
      - alert: KernelyardSpeedDrifting
        expr: increase(kernelyard_drifts_total[10m]) > 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Speeds on {{ $labels.device }} of {{ $labels.instance }} keep changing (cause: {{ $labels.cause }})."
          action: For a device, check its cooling, its power limit and its other users; for a candidate, see `kernelyard explain`.

      - alert: KernelyardProfileSavesFailing
        expr: |
          increase(kernelyard_profile_saves_total{outcome="failed"}[15m]) > 0
          unless ignoring (outcome) increase(kernelyard_profile_saves_total{outcome="done"}[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save its profile, so a restart loses what it has learned since the last save."
          action: Read the warning in the log, and check the free space and permissions of the profile's folder.
