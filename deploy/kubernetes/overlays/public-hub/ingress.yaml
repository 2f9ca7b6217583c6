# It uses the cluster's default ingress class, whose controller must pass WebSockets.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: plait
  # For ingress-nginx. Any controller must allow large uploads, and answers that take 30 s.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "120"
spec:
  tls:
    - hosts: [plait.example.org]
      secretName: plait-tls
  rules:
    - host: plait.example.org
      http:
        # /metrics and /readyz need no token, so they are left out.
        paths:
          - path: /v1
            pathType: Prefix
            backend: &coordinator
              service: {name: coordinator, port: {name: http}}
          - {path: /dashboard, pathType: Prefix, backend: *coordinator}
          - {path: /healthz, pathType: Exact, backend: *coordinator}
          - {path: /, pathType: Exact, backend: *coordinator}
