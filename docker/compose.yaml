# adloom on one machine. docs/operations.md says how to start and scale it.
name: adloom

x-adloom: &adloom
  image: adloom
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 60s # time to drain and write a snapshot
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  depends_on:
    kafka: { condition: service_healthy }
  environment:
    ADLOOM_KAFKA_BROKERS: kafka:19092
    ADLOOM_HTTP_HOST: 0.0.0.0
    ADLOOM_HTTP_PORT: "8080"
    ADLOOM_HTTP_TOKEN: ${ADLOOM_HTTP_TOKEN:?export a long random token}
    # The project's key file is private to its owner, so the container's user cannot read it.
    ADLOOM_AUCTION_KEY: ${ADLOOM_AUCTION_KEY:?export the text of decision.key}
  volumes:
    - ${PROJECT:?export the absolute path of the folder with adloom.toml}:/project:ro
    - data:/data
    - cache:/cache

services:
  kafka:
    image: apache/kafka:4.1.2 # docs/faults.md says why not a later one
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_RETENTION_MINUTES: 5256000
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "localhost:19092"]
      interval: 1m
      start_period: 1m
      start_interval: 3s

  intake:
    <<: *adloom
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [run, --role, intake]

  worker:
    <<: *adloom
    command: [run, --role, worker]
    deploy: { replicas: 2 }
    ports: ["127.0.0.1::8080"] # `docker compose port worker 8080` prints each one's

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [http_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

secrets:
  http_token: { environment: ADLOOM_HTTP_TOKEN }

volumes:
  cache:
  data:
  kafka:
  prometheus:
