global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: latentwatch
    static_configs:
      - targets: ["latentwatch:8000"]
