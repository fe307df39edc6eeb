# Two shards of two workers: docker compose -f compose.yaml -f compose.shards.yaml up --detach
x-shards: &shards
  ADLOOM_WORKER_SHARDS: "2"

services:
  intake:
    environment: *shards # so that the commands that are run in it know too

  worker:
    command: [run, --role, worker, --shard, "0"]
    environment: *shards

  worker-1:
    extends: { file: compose.yaml, service: worker }
    command: [run, --role, worker, --shard, "1"]
    environment: *shards
    networks: { default: { aliases: [worker] } } # the name under which Prometheus and callers find all workers
