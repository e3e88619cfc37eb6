global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: replaysvc
    # The servers' admin ports, as in: [{targets: ["server:8001"]}]
    file_sd_configs:
      - files: [targets.yaml]
