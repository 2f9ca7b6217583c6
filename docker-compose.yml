# Redis, a reducer, the coordinator, three sites with the demo's data, and the site `local` for ./data.
#
#   docker compose up -d
#   docker compose exec -T coordinator plait token
#
# It works with docker-compose 1.29 too. docs/deployment.md lists the variables.

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Docker passes the user's HTTP_PROXY into containers. The services' own traffic must not go there.
x-no-proxy: &no-proxy
  no_proxy: coordinator,localhost,127.0.0.1,${NO_PROXY:-}
  NO_PROXY: coordinator,localhost,127.0.0.1,${NO_PROXY:-}

x-service: &service
  <<: *confined
  image: ${PLAIT_IMAGE:-plait}
  init: true
  restart: unless-stopped
  tmpfs: [/tmp]

x-worker: &worker
  <<: *service
  environment:
    <<: *no-proxy
    PLAIT_URL: http://coordinator:8470
    PLAIT_TOKEN_FILE: /run/site/token
  depends_on:
    enrol: {condition: service_completed_successfully}
  # Time for tasks to checkpoint and hand over.
  stop_grace_period: 30s

services:
  # Makes the admin token and Redis's passwords on the first start, and keeps them in volumes.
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
        test -s /run/admin/token || random > /run/admin/token
        test -s /run/redis/password || random > /run/redis/password
        password=$$(cat /run/redis/password)
        echo "requirepass $$password" > /run/redis/redis.conf
        echo "redis://:$$password@redis:6379" > /run/redis/url
        test -s /run/reducer/password || random > /run/reducer/password
        echo "redis://plait-reducer:$$(cat /run/reducer/password)@redis:6379" > /run/reducer/url
    volumes:
      - admin-token:/run/admin
      - redis-password:/run/redis
      - reducer-password:/run/reducer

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
      <<: *no-proxy
      PLAIT_ADMIN_TOKEN_FILE: /run/admin/token
      PLAIT_REDIS_URL_FILE: /run/redis/url
      PLAIT_REDUCER_PASSWORD_FILE: /run/reducer/password
      PLAIT_LEASE: ${PLAIT_LEASE:-10}
      # For `docker compose exec coordinator plait jobs` and the like.
      PLAIT_TOKEN_FILE: /run/admin/token
    ports:
      - "${PLAIT_BIND:-127.0.0.1}:${PLAIT_PORT:-8470}:8470"
    volumes:
      - state:/state
      - admin-token:/run/admin:ro
      - redis-password:/run/redis:ro
      - reducer-password:/run/reducer:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          from urllib.request import ProxyHandler, build_opener
          build_opener(ProxyHandler({})).open("http://127.0.0.1:8470/readyz")
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      secrets: {condition: service_completed_successfully}
      redis: {condition: service_started}

  # Gives each site a token of its own, so that no worker holds the admin's.
  enrol:
    <<: *confined
    image: ${PLAIT_IMAGE:-plait}
    user: root
    entrypoint: [python, /opt/plait/enrol.py]
    environment: *no-proxy
    volumes:
      - admin-token:/run/admin:ro
      - biscoe-token:/run/sites/biscoe
      - dream-token:/run/sites/dream
      - torgersen-token:/run/sites/torgersen
      - local-token:/run/sites/local
    depends_on: [coordinator]

  # Adds up the sites' arrays. The coordinator makes its Redis user, which can do nothing else.
  reducer:
    <<: *service
    command: [reducer]
    environment:
      PLAIT_REDIS_URL_FILE: /run/reducer/url
    volumes:
      - reducer-password:/run/reducer:ro
    depends_on:
      enrol: {condition: service_completed_successfully}

  # Each island sees its own file alone, under the default policy, `guarded`.
  biscoe:
    <<: *worker
    command: [worker, --site, biscoe]
    volumes:
      - ./examples/penguins/biscoe.csv:/data/biscoe.csv:ro
      - biscoe-token:/run/site:ro
      - audit:/state

  dream:
    <<: *worker
    command: [worker, --site, dream]
    volumes:
      - ./examples/penguins/dream.csv:/data/dream.csv:ro
      - dream-token:/run/site:ro
      - audit:/state

  torgersen:
    <<: *worker
    command: [worker, --site, torgersen]
    volumes:
      - ./examples/penguins/torgersen.csv:/data/torgersen.csv:ro
      - torgersen-token:/run/site:ro
      - audit:/state

  # Your own files. `--scale local=4` gives the site four workers.
  local:
    <<: *worker
    command: [worker, --site, local, --policy, open]
    volumes:
      - ${PLAIT_DATA:-./data}:/data:ro
      - local-token:/run/site:ro
      - audit:/state

volumes:
  state:
  audit:
  redis-password:
  reducer-password:
  admin-token:
  biscoe-token:
  dream-token:
  torgersen-token:
  local-token:
