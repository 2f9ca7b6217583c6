# Adds up the sites' arrays. Jobs go on without it, so it has no disruption budget.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reducer
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: reducer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: reducer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # Every term goes from Redis to the reducer, so they are best on one node.
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: redis}
      containers:
        - name: reducer
          image: plait
          args: [reducer, --ready-file, /tmp/ready]
          env:
            - name: REDUCER_PASSWORD
              valueFrom:
                secretKeyRef: {name: plait, key: reducer-password}
            # The coordinator makes this user, which can only read terms and write their sums.
            - name: PLAIT_REDIS_URL
              value: redis://plait-reducer:$(REDUCER_PASSWORD)@redis:6379
          readinessProbe:
            exec:
              command: [test, -f, /tmp/ready]
            periodSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reducer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: reducer}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      ports: [{port: 6379}]
