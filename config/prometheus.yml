# Scrapes a runtime that was started with `--metrics 9464`, or with `[metrics] listen = "9464"`.
global:
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kernelyard
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:9464"]
