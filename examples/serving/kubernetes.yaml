# chat_server.py on Kubernetes 1.30 or later: two leaders, and two stages that scale on queue depth.
# An API server has accepted this file, but no pod was run. See docs/clusters.md.
#
# Build an image manyworld-chat:1 with the manyworld package, what chat_server.py needs, and the
# Python files of examples/ in /app/. Load it into the cluster's nodes, or push it and change `image`.
#   kubectl create secret generic chat-token --from-literal=MANYWORLD_TOKEN="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
#   kubectl port-forward service/chat 8000
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  # For clients, who reach only leaders that are ready.
  selector: {app: chat, role: leader}
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: v1
kind: Service
metadata:
  name: chat-leaders
spec:
  # For replicas. It is headless, so that each leader has a name and sees their own addresses.
  clusterIP: None
  # A leader is not ready until its replicas have reached it.
  publishNotReadyAddresses: true
  selector: {app: chat, role: leader}
  ports:
    - {name: manyworld, port: 29500, targetPort: manyworld}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: chat-leader
spec:
  # Each replica has a --join for each of them.
  replicas: 2
  serviceName: chat-leaders
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: chat, role: leader}
  template:
    metadata:
      labels: {app: chat, role: leader}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # At SIGTERM a leader finishes its open chats, for up to 300 s.
      terminationGracePeriodSeconds: 320
      containers:
        - name: leader
          image: manyworld-chat:1
          imagePullPolicy: IfNotPresent
          command: [python, /app/chat_server.py]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --listen=0.0.0.0:29500
            - --replicas=0
            - --http=0.0.0.0:9090
          envFrom:
            - secretRef: {name: chat-token}
          ports:
            - {name: api, containerPort: 8000}
            - {name: manyworld, containerPort: 29500}
            - {name: metrics, containerPort: 9090}
          startupProbe: {httpGet: {path: /livez, port: metrics}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: metrics}}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2}
          lifecycle:
            # It stops listening at SIGTERM, so the Service must first stop sending it clients.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: chat
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: chat}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat-stage-0
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: chat, role: stage-0}
  template:
    metadata:
      labels: {app: chat, role: stage-0}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # At SIGTERM a replica finishes its steps, and its chats move to the others.
      terminationGracePeriodSeconds: 60
      containers:
        - name: replica
          image: manyworld-chat:1
          imagePullPolicy: IfNotPresent
          command: [python, /app/chat_server.py]
          args:
            - --join=chat-leader-0.chat-leaders:29500
            - --join=chat-leader-1.chat-leaders:29500
            - --stage=0
            - --name=$(POD_NAME)
            - --http=0.0.0.0:9090
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          envFrom:
            - secretRef: {name: chat-token}
          ports:
            - {name: metrics, containerPort: 9090}
          # The port opens once the model has loaded, which may take ten minutes.
          startupProbe: {httpGet: {path: /livez, port: metrics}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /livez, port: metrics}}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2}
          resources:
            requests: {cpu: "1", memory: 2Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat-stage-0
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat-stage-0}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # Steps that wait in this stage's replicas, and those for which no replica has room.
    - type: Pods
      pods:
        metric: {name: manyworld_replica_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
    - type: External
      external:
        metric: {name: manyworld_pool_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat-stage-1
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: chat, role: stage-1}
  template:
    metadata:
      labels: {app: chat, role: stage-1}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # At SIGTERM a replica finishes its steps, and its chats move to the others.
      terminationGracePeriodSeconds: 60
      containers:
        - name: replica
          image: manyworld-chat:1
          imagePullPolicy: IfNotPresent
          command: [python, /app/chat_server.py]
          args:
            - --join=chat-leader-0.chat-leaders:29500
            - --join=chat-leader-1.chat-leaders:29500
            - --stage=1
            - --name=$(POD_NAME)
            - --http=0.0.0.0:9090
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          envFrom:
            - secretRef: {name: chat-token}
          ports:
            - {name: metrics, containerPort: 9090}
          # The port opens once the model has loaded, which may take ten minutes.
          startupProbe: {httpGet: {path: /livez, port: metrics}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /livez, port: metrics}}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2}
          resources:
            requests: {cpu: "1", memory: 2Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat-stage-1
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat-stage-1}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # Steps that wait in this stage's replicas, and those for which no replica has room.
    - type: Pods
      pods:
        metric: {name: manyworld_replica_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
    - type: External
      external:
        metric: {name: manyworld_pool_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
