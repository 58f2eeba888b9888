# Two shards of the experts, and four attention servers that share them. See docs/deployment.md.
#
# Replace the image with yours, and make the secret first:
#   kubectl create secret generic afd --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: afd
data:
  flags.yaml: |
    model: Qwen/Qwen3-30B-A3B
    ffn-endpoints: [afd-shard-0:1239, afd-shard-1:1239]
    additional-config:
      afd:
        afd_process_group_timeout_s: 3600  # As long as the startup probes allow.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: afd-models
spec:
  accessModes: [ReadWriteMany]  # One pod downloads each file, and all read it.
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: afd-shard-0
spec:
  clusterIP: None  # The name stands for every ready replica, and attention ranks link to each.
  selector: {app: afd-ffn, shard: "0"}
  ports:
    - {name: control, port: 1239}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afd-shard-0
spec:
  replicas: 1
  selector:
    matchLabels: {app: afd-ffn, shard: "0"}
  template:
    metadata:
      labels: {app: afd-ffn, shard: "0"}
    spec:
      containers:
        - name: ffn
          image: registry.example/afdserve
          args: [ffn, --config, /etc/afd/flags.yaml, --rank, "0", --afd-bind-host, 0.0.0.0,
                 --http-port, "8001"]
          env:
            - {name: HF_HOME, value: /models}
            - name: AFD_TOKEN
              valueFrom:
                secretKeyRef: {name: afd, key: token}
          ports:
            - {name: http, containerPort: 8001}
          resources:  # No limit on CPU: a quota would pause the loop that polls for requests.
            requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: flags, mountPath: /etc/afd}
            - {name: models, mountPath: /models}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
      volumes:
        - {name: flags, configMap: {name: afd}}
        - {name: models, persistentVolumeClaim: {claimName: afd-models}}
---
apiVersion: v1
kind: Service
metadata:
  name: afd-shard-1
spec:
  clusterIP: None
  selector: {app: afd-ffn, shard: "1"}
  ports:
    - {name: control, port: 1239}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: afd-shard-1
spec:
  replicas: 1
  selector:
    matchLabels: {app: afd-ffn, shard: "1"}
  template:
    metadata:
      labels: {app: afd-ffn, shard: "1"}
    spec:
      containers:
        - name: ffn
          image: registry.example/afdserve
          args: [ffn, --config, /etc/afd/flags.yaml, --rank, "1", --afd-bind-host, 0.0.0.0,
                 --http-port, "8001"]
          env:
            - {name: HF_HOME, value: /models}
            - name: AFD_TOKEN
              valueFrom:
                secretKeyRef: {name: afd, key: token}
          ports:
            - {name: http, containerPort: 8001}
          resources:
            requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: flags, mountPath: /etc/afd}
            - {name: models, mountPath: /models}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
      volumes:
        - {name: flags, configMap: {name: afd}}
        - {name: models, persistentVolumeClaim: {claimName: afd-models}}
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
          args: [serve, --config, /etc/afd/flags.yaml, --ffn, "0", --host, 0.0.0.0, --enable-dbo,
                 --shutdown-timeout, "60"]
          env:
            - {name: HF_HOME, value: /models}
            - name: AFD_TOKEN
              valueFrom:
                secretKeyRef: {name: afd, key: token}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 10Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: flags, mountPath: /etc/afd}
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /afd/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 30  # Longer than `afd serve` takes to restart the rank itself.
      volumes:
        - {name: flags, configMap: {name: afd}}
        - {name: models, persistentVolumeClaim: {claimName: afd-models}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
