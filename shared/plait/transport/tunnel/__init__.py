"""Redis's protocol inside a WebSocket, for sites that can reach only the coordinator's URL.

    task --Unix socket--> relay ==WebSocket==> gateway --TCP--> Redis

The *relay* runs at the site and the *gateway* beside Redis. All of a relay's connections share one
WebSocket, so a new one costs no round trip and a proxy sees a single client.
"""

PATH = "/v1/tunnel"
GROUPS_QUERY = "for=groups"
"""Asks for a tunnel for bare groups. The gateway then supplies the Redis login."""
NOT_A_WEBSOCKET = "the request arrived without the header 'Upgrade: websocket'"
