# Only the namespace `monitoring` reaches the agents. Kubelet's probes are always let in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: profiler-agent
  labels:
    app.kubernetes.io/name: profiler-agent
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: profiler-agent
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: http
          protocol: TCP
