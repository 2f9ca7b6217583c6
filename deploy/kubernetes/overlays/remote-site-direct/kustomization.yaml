# A remote site that dials the coordinator's own port and Redis. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: plait
resources:
  - ../remote-site
configMapGenerator:
  - name: worker
    behavior: merge
    literals:
      - PLAIT_URL=https://plait.example.org:8470
      - PLAIT_ROUTE=auto
patches:
  - patch: |
      apiVersion: networking.k8s.io/v1
      kind: NetworkPolicy
      metadata:
        name: worker
      spec:
        egress:
          - ports: [{port: 8470}, {port: 6379}]
