global:
  scrape_interval: 15s

scrape_configs:
  - job_name: latentwatch
    static_configs:
      - targets: ["latentwatch:8000"]
