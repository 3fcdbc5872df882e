# sentiment_pipeline.py on Kubernetes. This manifest has not been run on a cluster.
#
# Build an image "sentiment" with the manyworld package, torch, transformers, tqdm, and in /app/
# sentiment_pipeline.py and local_replicas.py. Then:
#   kubectl create secret generic sentiment --from-literal=MANYWORLD_TOKEN="$(openssl rand -hex 32)"
#   kubectl create configmap sentiment --from-file=reviews.txt
#   kubectl apply -f kubernetes.yaml
#   kubectl logs -f job/sentiment-leader
#   kubectl scale deployment/sentiment-stage-1 --replicas=4
#   kubectl rollout restart deployment/sentiment-stage-0
#
# Every pod takes its token from that Secret. Without one, the leader refuses the other pods.
apiVersion: v1
kind: Service
metadata:
  name: sentiment-leader
spec:
  # Headless, so that no proxy hides the replicas' own addresses from the leader.
  clusterIP: None
  selector: {app: sentiment, role: leader}
  ports:
    - {name: manyworld, port: 29500}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sentiment-leader
spec:
  template:
    metadata:
      labels: {app: sentiment, role: leader}
    spec:
      restartPolicy: OnFailure
      containers:
        - name: leader
          image: sentiment
          command: [python, /app/sentiment_pipeline.py, /data/reviews.txt]
          args: ["--listen=sentiment-leader:29500", "--replicas=0"]
          envFrom:
            - secretRef: {name: sentiment}
          volumeMounts:
            - {name: input, mountPath: /data}
      volumes:
        - name: input
          configMap: {name: sentiment}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sentiment-stage-0
spec:
  replicas: 2
  # Time for a new replica to load the model, before the next old one gets SIGTERM and drains.
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: sentiment, role: stage-0}
  template:
    metadata:
      labels: {app: sentiment, role: stage-0}
    spec:
      containers:
        - name: replica
          image: sentiment
          command: [python, /app/sentiment_pipeline.py]
          args: ["--join=sentiment-leader:29500", "--stage=0"]
          envFrom:
            - secretRef: {name: sentiment}
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sentiment-stage-1
spec:
  replicas: 2
  # Time for a new replica to load the model, before the next old one gets SIGTERM and drains.
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: sentiment, role: stage-1}
  template:
    metadata:
      labels: {app: sentiment, role: stage-1}
    spec:
      containers:
        - name: replica
          image: sentiment
          command: [python, /app/sentiment_pipeline.py]
          args: ["--join=sentiment-leader:29500", "--stage=1"]
          envFrom:
            - secretRef: {name: sentiment}
          resources:
            requests: {cpu: "1", memory: 1Gi}
