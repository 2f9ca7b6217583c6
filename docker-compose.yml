# Redis, the coordinator, three sites with the demo's data, and the site `local` for files in ./data.
#
#   docker compose up -d
#   docker compose exec -T coordinator plait token
#
# It works with docker-compose 1.29 too. docs/deployment.md lists the variables.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *confined
  image: ${PLAIT_IMAGE:-plait}
  init: true
  restart: unless-stopped
  tmpfs: [/tmp]

x-worker: &worker
  <<: *service
  environment:
    PLAIT_URL: http://coordinator:8470
    PLAIT_TOKEN_FILE: /run/token/admin-token
  depends_on: [coordinator]
  # Time for tasks to checkpoint and hand over.
  stop_grace_period: 30s

services:
  # Makes the admin token and Redis's password on the first start, and keeps them in volumes.
  secrets:
    <<: *confined
    image: ${PLAIT_IMAGE:-plait}
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        PYTHON_IMAGE: ${PLAIT_PYTHON_IMAGE:-python:3.11-slim-bookworm}
    user: root
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        random() { python -c 'import secrets; print(secrets.token_hex(24))'; }
        test -s /run/token/admin-token || random > /run/token/admin-token
        test -s /run/redis/password || random > /run/redis/password
        password=$$(cat /run/redis/password)
        echo "requirepass $$password" > /run/redis/redis.conf
        echo "redis://:$$password@redis:6379" > /run/redis/url
    volumes:
      - token:/run/token
      - redis-password:/run/redis

  # Nothing in Redis needs to last, so it writes no file.
  redis:
    <<: *service
    image: ${PLAIT_REDIS_IMAGE:-redis:7.2-bookworm}
    user: redis
    command: [redis-server, /run/redis/redis.conf, --save, "", --maxmemory-policy, noeviction]
    volumes:
      - redis-password:/run/redis:ro
    depends_on:
      secrets: {condition: service_completed_successfully}

  coordinator:
    <<: *service
    command: [coordinator]
    environment:
      PLAIT_ADMIN_TOKEN_FILE: /run/token/admin-token
      PLAIT_REDIS_URL_FILE: /run/redis/url
      PLAIT_LEASE: ${PLAIT_LEASE:-10}
      # For `docker compose exec coordinator plait jobs` and the like.
      PLAIT_TOKEN_FILE: /run/token/admin-token
    ports:
      - "${PLAIT_BIND:-127.0.0.1}:${PLAIT_PORT:-8470}:8470"
    volumes:
      - state:/state
      - token:/run/token:ro
      - redis-password:/run/redis:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:8470/readyz")
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      secrets: {condition: service_completed_successfully}
      redis: {condition: service_started}

  # Each island sees its own file alone, under the default policy, `guarded`.
  biscoe:
    <<: *worker
    command: [worker, --site, biscoe]
    volumes:
      - ./examples/penguins/biscoe.csv:/data/biscoe.csv:ro
      - token:/run/token:ro

  dream:
    <<: *worker
    command: [worker, --site, dream]
    volumes:
      - ./examples/penguins/dream.csv:/data/dream.csv:ro
      - token:/run/token:ro

  torgersen:
    <<: *worker
    command: [worker, --site, torgersen]
    volumes:
      - ./examples/penguins/torgersen.csv:/data/torgersen.csv:ro
      - token:/run/token:ro

  # Your own files. `--scale local=4` gives the site four workers.
  local:
    <<: *worker
    command: [worker, --site, local, --policy, open]
    volumes:
      - ${PLAIT_DATA:-./data}:/data:ro
      - token:/run/token:ro

volumes:
  redis-password:
  state:
  token:
