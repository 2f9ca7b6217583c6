apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 1
  # The old pod goes first, since its volumes may attach to one node only.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker}
    spec:
      # After SIGTERM, tasks have 25 s to checkpoint and hand over.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: plait
          args: [worker, --ready-file, /tmp/ready]
          envFrom:
            - configMapRef: {name: worker}
          env:
            - name: PLAIT_TOKEN
              valueFrom:
                secretKeyRef: {name: plait-site, key: token}
            # A slot for each CPU that is requested. Left alone, it would count the node's.
            - name: PLAIT_SLOTS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            # A file for each pod, since appends from several nodes to one file can interleave.
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: PLAIT_AUDIT_LOG
              value: /state/$(POD_NAME).audit.jsonl
          # A worker listens on no port. It is ready once it has registered, and exits if it breaks.
          readinessProbe:
            exec:
              command: [test, -f, /tmp/ready]
            periodSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: audit, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: data, readOnly: true}
        - name: audit
          persistentVolumeClaim: {claimName: audit}
        # Checkpoints on their way to the coordinator, and compiled loops.
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: audit
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: worker}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coordinator}
      ports: [{port: 8470}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      ports: [{port: 6379}]
