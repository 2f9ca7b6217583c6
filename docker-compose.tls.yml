# Makes the cluster a hub for remote sites: nginx serves the API and the tunnel over TLS on one port.
#
#   export PLAIT_PUBLIC_URL=https://plait.example.org
#   docker compose -f docker-compose.yml -f docker-compose.tls.yml up -d
#
# It needs cert.pem and key.pem in ./certs. docs/deployment.md lists the variables.

services:
  coordinator:
    environment:
      PLAIT_PUBLIC_URL: ${PLAIT_PUBLIC_URL:?set it to the address for sites, such as https://plait.example.org}
      # No site is ever given Redis's own password.
      PLAIT_TASK_USERS: required

  proxy:
    image: ${PLAIT_NGINX_IMAGE:-nginx:1.28-alpine}
    entrypoint: [nginx, -e, stderr, -c, /etc/plait/nginx.conf]
    init: true
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    security_opt: ["no-new-privileges:true"]
    # To read a key that only its owner may read, and then to serve as the user `nobody`.
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
    ports:
      - "${PLAIT_TLS_BIND:-0.0.0.0}:${PLAIT_TLS_PORT:-443}:8443"
    volumes:
      - ./deploy/nginx.conf:/etc/plait/nginx.conf:ro
      - ${PLAIT_CERTS:-./certs}:/run/certs:ro
    depends_on: [coordinator]
