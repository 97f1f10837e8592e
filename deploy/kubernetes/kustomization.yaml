# docs/deployment.md has the steps: the image and the token's Secret are yours to provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: profiler-agent

resources:
  - namespace.yaml
  - daemonset.yaml
  - networkpolicy.yaml
  # It needs the Prometheus Operator.
  - podmonitor.yaml

images:
  - name: profiler-agent
    # A bare name would be pulled from Docker Hub. This one is never pulled: give your own.
    newName: registry.invalid/profiler-agent
    newTag: 0.1.0

# Its name has a hash of the file, so a change restarts the agents.
configMapGenerator:
  - name: profiler-agent
    files:
      - config.toml
