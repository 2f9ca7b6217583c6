# One site's worker, for a hub that runs elsewhere on port 443. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../../site
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - PLAIT_URL=https://plait.example.org
      - PLAIT_ROUTE=tunnel
      - PLAIT_SITE=hospital
patches:
  - path: worker.yaml
