apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: profiler-agent
  labels:
    app.kubernetes.io/name: profiler-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: profiler-agent
  podMetricsEndpoints:
    - port: http
      # In the agent's series, namespace, pod and container are those of the profiled pod.
      honorLabels: true
      relabelings:
        # Else the node's own services would seem to run in the agent's pod.
        - action: labeldrop
          regex: namespace|pod|container
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        # It outlasts the pod's address.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
