apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: profiler-agent
  labels:
    app.kubernetes.io/name: profiler-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: profiler-agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: profiler-agent
    spec:
      # To see the node's processes, and through /proc/1/root the files that name its pods.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: profiler-agent
          args:
            - run
            - --config=/etc/profiler-agent/config.toml
            - --listen=$(POD_IP):9747
            - --token-file=/etc/profiler-agent-secret/token
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 9747
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 5
          # No CPU limit: a throttled agent loses samples.
          resources:
            requests:
              cpu: 20m
              memory: 128Mi
            limits:
              memory: 1Gi
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG, IPC_LOCK]
            seccompProfile:
              type: RuntimeDefault
            # The default policies of both hide the files of other processes.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: config
              mountPath: /etc/profiler-agent
              readOnly: true
            - name: secret
              mountPath: /etc/profiler-agent-secret
              readOnly: true
            - name: state
              mountPath: /var/lib/profiler-agent
            # The container's own shows only its own cgroup.
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: profiler-agent
        - name: secret
          secret:
            secretName: profiler-agent
            # 0400
            defaultMode: 256
        - name: state
          hostPath:
            path: /var/lib/profiler-agent
            type: DirectoryOrCreate
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        - name: scratch
          emptyDir: {}
