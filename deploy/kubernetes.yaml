# Two FFN ranks and four attention servers of one rank each. Not run on a cluster.
#
# Replace the image with one that has afdserve installed, and make the secret first:
#   kubectl create secret generic afd --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: afd-ffn
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A rank listens on its own name before it is ready.
  selector: {app: afd-ffn}
  ports:
    - {name: control, port: 1239}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: afd-ffn
spec:
  serviceName: afd-ffn
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: afd-ffn}
  template:
    metadata:
      labels: {app: afd-ffn}
    spec:
      containers:
        - name: ffn
          image: registry.example/afdserve
          command: [afd, ffn, Qwen/Qwen3-30B-A3B, --ffn, "2", --rank, $(RANK), --http-port, "8001",
                    --ffn-endpoints, "afd-ffn-0.afd-ffn:1239,afd-ffn-1.afd-ffn:1239"]
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: AFD_TOKEN
              valueFrom:
                secretKeyRef: {name: afd, key: token}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: 8001}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: 8001}
          livenessProbe:
            httpGet: {path: /health, port: 8001}
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: afd
spec:
  selector: {app: afd-attention}
  ports:
    - {name: api, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afd-attention
spec:
  replicas: 4
  selector:
    matchLabels: {app: afd-attention}
  template:
    metadata:
      labels: {app: afd-attention}
    spec:
      terminationGracePeriodSeconds: 75
      containers:
        - name: attention
          image: registry.example/afdserve
          command: [afd, serve, Qwen/Qwen3-30B-A3B, --ffn, "0", --host, 0.0.0.0, --enable-dbo,
                    --shutdown-timeout, "60",
                    # As long as the FFN ranks' startup probe gives them to load.
                    --additional-config, '{"afd": {"afd_process_group_timeout_s": 1800}}',
                    --ffn-endpoints, "afd-ffn-0.afd-ffn:1239,afd-ffn-1.afd-ffn:1239"]
          env:
            - name: AFD_TOKEN
              valueFrom:
                secretKeyRef: {name: afd, key: token}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 5
            failureThreshold: 30  # Longer than `afd serve` takes to restart the rank itself.
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
