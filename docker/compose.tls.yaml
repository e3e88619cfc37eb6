# Closes the server of compose.yaml: it listens on loopback, behind a proxy that requires mutual TLS.
#   docker/tls/make-certificates docker/certificates server localhost
#   docker/tls/make-certificates docker/certificates client actor
#   docker compose -f docker/compose.yaml -f docker/compose.tls.yaml up --build

services:
  # Holds the loopback that the others share, so that any of them can restart without the rest.
  network:
    image: &haproxy haproxy:2.6
    command: [sleep, infinity]
    init: true
    stop_signal: SIGTERM
    restart: unless-stopped
    ports: ["${TLS_PUBLISH:-127.0.0.1}:8443:8443", "127.0.0.1:9090:9090"]

  server:
    network_mode: service:network
    environment:
      REPLAYSVC_LISTEN: loopback
    ports: !reset []

  prometheus:
    network_mode: service:network
    ports: !reset []

  proxy:
    image: *haproxy
    network_mode: service:network
    # The image's own signal waits for the streams to end, which they never do.
    stop_signal: SIGTERM
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - ./tls/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      # One by one, to keep the authority's key out.
      - type: bind
        source: ${CERTIFICATES:-./certificates}/server.pem
        target: /etc/replaysvc/tls/server.pem
        read_only: true
      - type: bind
        source: ${CERTIFICATES:-./certificates}/ca.pem
        target: /etc/replaysvc/tls/ca.pem
        read_only: true

configs:
  targets:
    content: '[{targets: ["127.0.0.1:8001"]}]'
