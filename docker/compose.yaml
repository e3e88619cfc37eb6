# A server, its volume and Prometheus, published to this machine alone. That needs Docker Engine 28
# or later: before it, the local network can reach these ports. From the repository's root:
#   REPLAY_YAML=$PWD/replay.yaml docker compose -f docker/compose.yaml up --build
name: replaysvc

services:
  server:
    image: replaysvc
    build: {context: .., dockerfile: docker/Dockerfile}
    platform: linux/amd64
    restart: unless-stopped
    # Docker's 10 s would cut the final checkpoint short.
    stop_grace_period: 30m
    mem_limit: ${MEMORY_LIMIT:-8g}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      REPLAYSVC_JOURNAL: ${REPLAYSVC_JOURNAL:-true}
      REPLAYSVC_CHECKPOINT_EVERY: ${REPLAYSVC_CHECKPOINT_EVERY:-600}
    volumes:
      - data:/data
      - type: bind
        source: ${REPLAY_YAML:-../examples/replay.yaml}
        target: /etc/replaysvc/replay.yaml
        read_only: true
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]

  prometheus:
    image: prom/prometheus:v2.53.4
    restart: unless-stopped
    configs:
      - {source: targets, target: /etc/prometheus/targets.yaml}
    volumes:
      - metrics:/prometheus
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

configs:
  targets:
    content: '[{targets: ["server:8001"]}]'

volumes:
  data:
  metrics:
