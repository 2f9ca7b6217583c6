apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  template:
    spec:
      # Shards add bandwidth only on separate nodes.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      containers:
        - name: redis
          command: [sh, /etc/shard/shard.sh]
          env:
            - name: SHARDS
              valueFrom:
                configMapKeyRef: {name: shard, key: SHARDS}
          readinessProbe:
            exec:
              command: [sh, -c, "redis-cli cluster info | grep -q cluster_state:ok"]
          volumeMounts:
            - {name: shard, mountPath: /etc/shard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shard
          configMap: {name: shard}
        - name: tmp
          emptyDir: {}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  template:
    spec:
      containers:
        - name: coordinator
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: plait, key: postgres-password}
            - name: PLAIT_DATABASE_URL
              value: postgresql+psycopg://plait:$(POSTGRES_PASSWORD)@postgres:5432/plait
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
# The workers of a site see the same files, from several nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: audit
spec:
  accessModes: [ReadWriteMany]
