# There is one coordinator. Tasks go on computing while it restarts, so it has no disruption budget.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: coordinator}
    spec:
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
        - name: coordinator
          image: plait
          args: [coordinator]
          env:
            - name: PLAIT_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: plait, key: admin-token}
            # For `kubectl exec coordinator-0 -- plait jobs` and the like.
            - name: PLAIT_TOKEN
              value: $(PLAIT_ADMIN_TOKEN)
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: plait, key: redis-password}
            - name: PLAIT_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379
            # Without this key there is no reducer, and all else still works.
            - name: PLAIT_REDUCER_PASSWORD
              valueFrom:
                secretKeyRef: {name: plait, key: reducer-password, optional: true}
          ports:
            - {name: http, containerPort: 8470}
          # No probe uses /readyz, which fails on a full disk or while Redis is away. Workers must
          # keep their leases then, and an admin must be able to delete jobs.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: coordinator}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: coordinator}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: worker}
        - namespaceSelector:
            matchLabels: {plait-client: "true"}
      ports: [{port: 8470}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      ports: [{port: 6379}]
