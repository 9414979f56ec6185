# A server with its monitoring, and ten minutes of load to look at. Nothing here asks who is
# calling, so ports are published on loopback only.
name: attnd

x-attnd: &attnd
  image: attnd:0.1.0
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  attnd:
    <<: *attnd
    build: ../..
    environment:
      ATTND_DRAIN_SECONDS: "5"
      # There are no tokens, so whoever reaches the port shares all saved contexts.
      ATTND_PUBLIC_CONTEXTS: "1"
    volumes:
      - contexts:/data
      # For the pages that spill.
      - spill:/var/tmp
    # The drain, the hand-over, a full queue, the longest request, and time to read its reply.
    stop_grace_period: 120s
    # The server exits when its device fails.
    restart: unless-stopped
    ports: ["127.0.0.1:50051:50051"]

  load:
    <<: *attnd
    entrypoint: [attnd-load]
    command: [--preset=small, --rate=200, --seconds=600, --verify=0.1]
    environment:
      ATTND_ADDRESS: attnd:50051
    healthcheck:
      disable: true
    depends_on:
      attnd:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/attnd.yaml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]

volumes:
  contexts:
  spill:
