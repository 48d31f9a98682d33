# docker compose -f docker/compose.yaml up          (for a GPU, add -f docker/compose.gpu.yaml)
name: lorakeet

services:
  lorakeet:
    image: lorakeet:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        DEVICE: cpu
    # On loopback, since generating needs no key unless LORAKEET_API_KEY is set.
    ports: ["127.0.0.1:8000:8000"]
    environment: [LORAKEET_API_KEY, LORAKEET_ADMIN_KEY, HF_TOKEN]
    volumes: ["lorakeet:/data"]
    restart: unless-stopped
    stop_grace_period: 1m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

volumes:
  lorakeet:
    name: lorakeet
  prometheus:
