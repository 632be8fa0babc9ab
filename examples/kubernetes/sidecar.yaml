# One agent with a gateway beside it. Only the gateway's container holds the provider's key.
# Needs Kubernetes 1.29 or later, both images in your registry, and this secret:
#
#   kubectl create secret generic sluiceway --from-literal=upstream-key=... \
#     --from-literal=database=postgresql://... --from-literal=secret=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing-agent
spec:
  replicas: 2
  selector:
    matchLabels: {app: billing-agent}
  template:
    metadata:
      labels: {app: billing-agent}
    spec:
      # The agent stops first. The gateway then needs up to 25 s for open streams, and a moment to flush.
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      initContainers:
        - name: sluiceway
          image: sluiceway:0.2.0
          args: [sidecar]
          restartPolicy: Always  # a sidecar: it starts before the agent, and is stopped after it
          env:
            - {name: SLUICEWAY_TENANT, value: acme}
            - {name: SLUICEWAY_AGENT, value: billing}
            - {name: SLUICEWAY_DATA, value: /data}
            - name: SLUICEWAY_POLICY
              value: |
                allow: {models: [gpt-4o-mini]}
                budget: {day: 50}
                pii: {upstream: reversible}
            - name: SLUICEWAY_UPSTREAM_KEY
              valueFrom: {secretKeyRef: {name: sluiceway, key: upstream-key}}
            # The ledger and the budget outlive the pod, and all replicas share them.
            - name: SLUICEWAY_DATABASE
              valueFrom: {secretKeyRef: {name: sluiceway, key: database}}
            - name: SLUICEWAY_SECRET
              valueFrom: {secretKeyRef: {name: sluiceway, key: secret}}
          # The kubelet's HTTP probes cannot reach loopback, so these run inside the container.
          startupProbe:
            exec: {command: [sluiceway, sidecar, --probe, readyz]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
          readinessProbe:
            exec: {command: [sluiceway, sidecar, --probe, readyz]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sluiceway, sidecar, --probe, healthz]}
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: agent
          image: billing-agent:latest
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8400/v1"}
            - {name: OPENAI_API_KEY, value: unused}  # the SDKs insist on one
            - {name: OPENAI_AGENTS_DISABLE_TRACING, value: "1"}
      volumes:
        - {name: data, emptyDir: {}}
