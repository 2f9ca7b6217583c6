# A site's workers, in a closed namespace. The base and the remote site are both built on this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - worker.yaml
configMapGenerator:
  - name: worker
    literals:
      - PLAIT_URL=http://coordinator:8470
      - PLAIT_SITE=local
      - PLAIT_POLICY=guarded
