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
            - name: PLAIT_PUBLIC_URL
              value: https://plait.example.org
            # No site is ever given Redis's own password.
            - name: PLAIT_TASK_USERS
              value: required
