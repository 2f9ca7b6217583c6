apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  template:
    spec:
      containers:
        - name: worker
          volumeMounts:
            - {name: site, mountPath: /etc/plait, readOnly: true}
      volumes:
        # For a private CA's certificate or a policy file, which PLAIT_CA and PLAIT_POLICY then name.
        - name: site
          configMap: {name: plait-site, optional: true}
---
# The one port that a site dials. Add `to` with an `ipBlock` to tie it to known addresses.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  egress:
    - ports: [{port: 443}]
