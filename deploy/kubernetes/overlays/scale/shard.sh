#!/bin/sh
# Starts one shard of a Redis Cluster, and passes its arguments on to redis-server.
#
# A shard's identity and slots follow from its pod's ordinal. So the cluster forms by itself, and a
# pod that comes back empty, at another address, takes its old place.
set -eu

ordinal=$(sed 's/.*-//' /proc/sys/kernel/hostname)
epoch=$((ordinal + 1))
first=$((16384 * ordinal / SHARDS))
last=$((16384 * epoch / SHARDS - 1))
printf '%040d :0@0 myself,master - 0 0 %d connected %d-%d\nvars currentEpoch %d lastVoteEpoch 0\n' \
    "$epoch" "$epoch" "$first" "$last" "$epoch" >/tmp/nodes.conf

meet_the_others() {
    until redis-cli cluster info 2>/dev/null | grep -q cluster_state:ok; do
        for other in $(seq 0 $((SHARDS - 1))); do
            address=$(getent hosts "redis-$other.redis" | cut -d' ' -f1)
            if [ "$other" != "$ordinal" ] && [ -n "$address" ]; then
                redis-cli cluster meet "$address" 6379 >/dev/null 2>&1 || true
            fi
        done
        sleep 1
    done
}

meet_the_others &
exec redis-server --cluster-enabled yes --cluster-config-file /tmp/nodes.conf --dir /tmp "$@"
