# One site's worker, for a coordinator and a Redis that run elsewhere. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../../site
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - PLAIT_URL=https://plait.example.org:8470
      - PLAIT_SITE=hospital
patches:
  - path: worker.yaml
