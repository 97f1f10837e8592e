apiVersion: v1
kind: Namespace
metadata:
  name: profiler-agent
  labels:
    # The other levels forbid hostPID, host paths and these capabilities.
    pod-security.kubernetes.io/enforce: privileged
