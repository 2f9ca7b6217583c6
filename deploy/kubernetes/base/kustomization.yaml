# A whole cluster: Redis, a reducer, the coordinator and the site `local`. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../site
  - coordinator.yaml
  - redis.yaml
  - reducer.yaml
