# `promtool test rules tests/prometheus/alerts.yml`. Samples are a minute apart. Runtime 0 falls ill and recovers,
# and the runtimes beside it show what must, or must not, count as the same.
rule_files: [../../config/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a lost device
    interval: 1m
    input_series:
      - {series: 'kernelyard_device_up{instance="a", runtime="0", device="gpu0"}', values: 1x4 0x4 1x4}
      - {series: 'kernelyard_device_up{instance="a", runtime="0", device="cpu"}', values: 1x14}
      - {series: 'kernelyard_device_up{instance="a", runtime="1", device="gpu0"}', values: 1x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: KernelyardDeviceLost}
      - eval_time: 5m
        alertname: KernelyardDeviceLost
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, severity: critical}
            exp_annotations:
              summary: "gpu0 on a was lost."
              action: Find the cause in the process's log and the driver's. Tensors that only this device had must be made again.
      - {eval_time: 10m, alertname: KernelyardDeviceLost}

  - name: a device that is back before the next scrape
    interval: 1m
    input_series:
      - {series: 'kernelyard_device_up{instance="a", runtime="0", device="gpu0"}', values: 1x20}
      - {series: 'kernelyard_device_losses_total{instance="a", runtime="0", device="gpu0"}', values: 0x4 1x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: KernelyardDeviceLost}
      - eval_time: 5m
        alertname: KernelyardDeviceLost
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, severity: critical}
            exp_annotations:
              summary: "gpu0 on a was lost."
              action: Find the cause in the process's log and the driver's. Tensors that only this device had must be made again.
      - {eval_time: 16m, alertname: KernelyardDeviceLost}

  - name: quarantines in a process that has run for a while
    interval: 1m
    input_series:
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="0", device="gpu0", served="true"}', values: 0x69 1x140}
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="0", device="gpu0", served="false"}', values: 0x139 1x70}
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="1", device="gpu0", served="true"}', values: 0x210}
    alert_rule_test:
      - {eval_time: 69m, alertname: KernelyardWrongResultsServed}
      - eval_time: 70m
        alertname: KernelyardWrongResultsServed
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, served: "true", severity: critical}
            exp_annotations:
              summary: "A variant that served jobs on gpu0 of a was found wrong."
              action: Run again the jobs that the log or Runtime::quarantines() lists, and mend the kernel.
      - {eval_time: 70m, alertname: KernelyardVariantQuarantined}
      - {eval_time: 135m, alertname: KernelyardWrongResultsServed}
      - eval_time: 140m
        alertname: KernelyardVariantQuarantined
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, served: "false", severity: info}
            exp_annotations:
              summary: "A variant was found wrong on gpu0 of a before it served."
              action: Read the evidence in `kernelyard profile show`, and test the kernel with `kernelyard check`.
      - {eval_time: 140m, alertname: KernelyardWrongResultsServed}
      - {eval_time: 205m, alertname: KernelyardVariantQuarantined}

  - name: quarantines before the first scrape, and a scrape that fails later
    interval: 1m
    input_series:
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="0", device="gpu0", served="true"}', values: 1x19 stale 1x70}
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="0", device="gpu0", served="false"}', values: 1x19 stale 1x70}
    alert_rule_test:
      - eval_time: 0m
        alertname: KernelyardWrongResultsServed
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, served: "true", severity: critical}
            exp_annotations:
              summary: "A variant that served jobs on gpu0 of a was found wrong."
              action: Run again the jobs that the log or Runtime::quarantines() lists, and mend the kernel.
      - eval_time: 0m
        alertname: KernelyardVariantQuarantined
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, served: "false", severity: info}
            exp_annotations:
              summary: "A variant was found wrong on gpu0 of a before it served."
              action: Read the evidence in `kernelyard profile show`, and test the kernel with `kernelyard check`.
      - {eval_time: 61m, alertname: KernelyardWrongResultsServed}
      - {eval_time: 61m, alertname: KernelyardVariantQuarantined}
      - {eval_time: 80m, alertname: KernelyardWrongResultsServed}
      - {eval_time: 80m, alertname: KernelyardVariantQuarantined}

  - name: a process that exits after serving wrong results
    interval: 1m
    input_series:
      - {series: 'kernelyard_quarantines_total{instance="a", runtime="0", device="gpu0", served="true"}', values: 1 stale}
    alert_rule_test:
      - eval_time: 30m
        alertname: KernelyardWrongResultsServed
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, served: "true", severity: critical}
            exp_annotations:
              summary: "A variant that served jobs on gpu0 of a was found wrong."
              action: Run again the jobs that the log or Runtime::quarantines() lists, and mend the kernel.
      - {eval_time: 65m, alertname: KernelyardWrongResultsServed}

  - name: learning over its budget
    interval: 1m
    input_series:
      - {series: 'kernelyard_learning_budget_ratio{instance="a", runtime="0"}', values: 0.05x40}
      - {series: 'kernelyard_max_trial_seconds{instance="a", runtime="0"}', values: 1x40}
      # The allowance is 0.05 * 200 + 2 = 12. The net cost is 11.5, then 12.5, until more serving pays for it.
      - {series: 'kernelyard_serving_seconds{instance="a", runtime="0", operation="matmul", device="gpu0"}', values: 20x40}
      - {series: 'kernelyard_serving_seconds{instance="a", runtime="0", operation="add", device="cpu"}', values: 180x29 220x10}
      - {series: 'kernelyard_learning_seconds{instance="a", runtime="0", operation="matmul", device="gpu0"}', values: 30x9 31x30}
      - {series: 'kernelyard_learning_seconds{instance="a", runtime="0", operation="add", device="cpu"}', values: 1.5x40}
      - {series: 'kernelyard_saved_seconds{instance="a", runtime="0", operation="matmul", device="gpu0"}', values: 0x40}
      - {series: 'kernelyard_saved_seconds{instance="a", runtime="0", operation="add", device="cpu"}', values: 20x40}
      # Another runtime's savings pay for none of it.
      - {series: 'kernelyard_learning_budget_ratio{instance="a", runtime="1"}', values: 0.05x40}
      - {series: 'kernelyard_max_trial_seconds{instance="a", runtime="1"}', values: 1x40}
      - {series: 'kernelyard_serving_seconds{instance="a", runtime="1", operation="matmul", device="gpu0"}', values: 100x40}
      - {series: 'kernelyard_learning_seconds{instance="a", runtime="1", operation="matmul", device="gpu0"}', values: 50x40}
      - {series: 'kernelyard_saved_seconds{instance="a", runtime="1", operation="matmul", device="gpu0"}', values: 500x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: KernelyardLearningOverBudget}
      - {eval_time: 14m, alertname: KernelyardLearningOverBudget}
      - eval_time: 15m
        alertname: KernelyardLearningOverBudget
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", severity: warning}
            exp_annotations:
              summary: "Learning on a has cost 12.5s more than it saved, which is over its budget."
              action: Find the operation in the dashboard's last row, then lower selector.max_trial, or tune it and run frozen.
      - {eval_time: 30m, alertname: KernelyardLearningOverBudget}

  - name: a wait that grows
    interval: 1m
    input_series:
      # Ten jobs a minute. From the 6th minute to the 19th, the wait grows by 1 s a minute.
      - {series: 'kernelyard_job_wait_seconds_count{instance="a", runtime="0", operation="matmul", device="gpu0"}', values: 0+10x26}
      - {series: 'kernelyard_job_wait_seconds_sum{instance="a", runtime="0", operation="matmul", device="gpu0"}', values: 0 0 0 0 0 0 10 30 60 100 150 210 280 360 450 550 660 780 910 1050 1190 1330 1470 1610 1750 1890 2030}
      # A stream that starts, and stays at the admission limit.
      - {series: 'kernelyard_job_wait_seconds_count{instance="a", runtime="1", operation="matmul", device="gpu0"}', values: 0+10x26}
      - {series: 'kernelyard_job_wait_seconds_sum{instance="a", runtime="1", operation="matmul", device="gpu0"}', values: 0x8 400+400x17}
      # Growth too slow to matter.
      - {series: 'kernelyard_job_wait_seconds_count{instance="a", runtime="2", operation="matmul", device="gpu0"}', values: 0+10x26}
      - {series: 'kernelyard_job_wait_seconds_sum{instance="a", runtime="2", operation="matmul", device="gpu0"}', values: 10 20.5 31.5 43 55 67.5 80.5 94 108 122.5 137.5 153 169 185.5 202.5 220 238 256.5 275.5 295 315 335.5 356.5 378 400 422.5 445.5}
    alert_rule_test:
      - {eval_time: 5m, alertname: KernelyardQueueBackingUp}
      - {eval_time: 14m, alertname: KernelyardQueueBackingUp}
      - eval_time: 19m
        alertname: KernelyardQueueBackingUp
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, severity: warning}
            exp_annotations:
              summary: "The wait for gpu0 on a grows by 1s a minute."
              action: Look in the dashboard's second row for a kernel that got slower, or else submit less or add a device.
      - {eval_time: 26m, alertname: KernelyardQueueBackingUp}

  - name: a full queue that does not move
    interval: 1m
    input_series:
      - {series: 'kernelyard_admission_limit{instance="a", runtime="0"}', values: 1024x30}
      - {series: 'kernelyard_calls_in_flight{instance="a", runtime="0"}', values: 1024x30}
      - {series: 'kernelyard_jobs_total{instance="a", runtime="0", operation="matmul", device="gpu0", outcome="done"}', values: 0+100x10 1000x9 1100+100x9}
      # An idle runtime, and one under back-pressure.
      - {series: 'kernelyard_admission_limit{instance="a", runtime="1"}', values: 1024x30}
      - {series: 'kernelyard_calls_in_flight{instance="a", runtime="1"}', values: 0x30}
      - {series: 'kernelyard_jobs_total{instance="a", runtime="1", operation="matmul", device="gpu0", outcome="done"}', values: 7x30}
      - {series: 'kernelyard_admission_limit{instance="a", runtime="2"}', values: 1024x30}
      - {series: 'kernelyard_calls_in_flight{instance="a", runtime="2"}', values: 1024x30}
      - {series: 'kernelyard_jobs_total{instance="a", runtime="2", operation="matmul", device="gpu0", outcome="done"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: KernelyardQueueStalled}
      - {eval_time: 13m, alertname: KernelyardQueueStalled}
      - eval_time: 16m
        alertname: KernelyardQueueStalled
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", severity: critical}
            exp_annotations:
              summary: "The queue on a is full, and no job ends."
              action: Look for a kernel that never returns on the device with a queue, then restart the process.
      - {eval_time: 22m, alertname: KernelyardQueueStalled}

  - name: drift that goes on
    interval: 1m
    input_series:
      - {series: 'kernelyard_drifts_total{instance="a", runtime="0", device="gpu0", cause="device"}', values: 0x9 20+20x39 800x20}
      # A change every other minute.
      - {series: 'kernelyard_drifts_total{instance="a", runtime="1", device="gpu0", cause="device"}', values: 0+0.5x70}
      # One change, which 30 problems report.
      - {series: 'kernelyard_drifts_total{instance="a", runtime="2", device="gpu0", cause="device"}', values: 0x34 30x35}
    alert_rule_test:
      - {eval_time: 9m, alertname: KernelyardSpeedDrifting}
      - {eval_time: 39m, alertname: KernelyardSpeedDrifting}
      - eval_time: 40m
        alertname: KernelyardSpeedDrifting
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", device: gpu0, cause: device, severity: warning}
            exp_annotations:
              summary: "Speeds on gpu0 of a keep changing (cause: device)."
              action: For a device, check its cooling, its power limit and its other users; for a candidate, see `kernelyard explain`.
      - {eval_time: 65m, alertname: KernelyardSpeedDrifting}

  - name: saves that fail
    interval: 1m
    input_series:
      - {series: 'kernelyard_profile_saves_total{instance="a", runtime="0", outcome="failed"}', values: 0x19 1+1x14 15x10}
      - {series: 'kernelyard_profile_saves_total{instance="a", runtime="0", outcome="done"}', values: 3x34 4x10}
      # One failure, which the next save mends.
      - {series: 'kernelyard_profile_saves_total{instance="a", runtime="1", outcome="failed"}', values: 0x19 1x25}
      - {series: 'kernelyard_profile_saves_total{instance="a", runtime="1", outcome="done"}', values: 3x20 4x24}
    alert_rule_test:
      - {eval_time: 19m, alertname: KernelyardProfileSavesFailing}
      - {eval_time: 24m, alertname: KernelyardProfileSavesFailing}
      - eval_time: 30m
        alertname: KernelyardProfileSavesFailing
        exp_alerts:
          - exp_labels: {instance: a, runtime: "0", outcome: failed, severity: warning}
            exp_annotations:
              summary: "a cannot save its profile, so a restart loses what it has learned since the last save."
              action: Read the warning in the log, and check the free space and permissions of the profile's folder.
      - {eval_time: 35m, alertname: KernelyardProfileSavesFailing}
