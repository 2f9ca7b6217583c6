# The base with Redis Cluster, PostgreSQL and more workers. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../../base
  - postgres.yaml
  - shards.yaml
configMapGenerator:
  - name: shard
    files: [shard.sh]
    literals:
      - SHARDS=3
# SHARDS and the count of `redis` must be equal.
replicas:
  - {name: redis, count: 3}
  - {name: reducer, count: 3}
  - {name: worker, count: 8}
patches:
  - path: patches.yaml
