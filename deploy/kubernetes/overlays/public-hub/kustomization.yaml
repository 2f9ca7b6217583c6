# The base behind an Ingress, for remote sites: TLS on port 443 alone. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../../base
  - ingress.yaml
patches:
  - path: coordinator.yaml
