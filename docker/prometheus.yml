scrape_configs:
  - job_name: lorakeet
    scrape_interval: 5s
    static_configs:
      - targets: ["lorakeet:8000"]
