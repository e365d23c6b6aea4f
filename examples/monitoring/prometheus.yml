# Scrapes `gpu-share metrics --serve 9835` on the same machine.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpu-share
    static_configs:
      - targets: ["127.0.0.1:9835"]
