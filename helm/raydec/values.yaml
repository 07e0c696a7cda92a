# Every raydec setting (see docs/configuration.md) is a top-level key here, including those that aren't listed.
# The chart sets host, address, router_resource, learn_resource, api_key and admin_key itself.
model: null
drafter: ngram
tp: 1
pp: 1
min_replicas: 1
max_replicas: null
routers: 2  # each runs in a pod of its own
threads: 4  # per rank, which also reserves this many CPUs
port: 8000  # of the Service
drain_seconds: 300  # how long a running request has to finish during an upgrade or an eviction

# The keys below are the chart's own.

gpu:
  type: none  # none, b200, h200, h100, a100, rtx3090 or other
  perNode: null  # GPUs in one node; by default 8, or 1 for rtx3090 and other

image:  # built from deploy/Dockerfile
  repository: raydec
  tag: null  # by default VERSION-cuda, or VERSION-cpu when gpu.type is none
  pullPolicy: IfNotPresent
  pullSecrets: []

secrets:  # Each names a Secret that holds the key given beside it. They may all name the same Secret.
  hubToken: null  # HF_TOKEN
  apiKey: null  # RAYDEC_API_KEY
  apiKeys: null  # keys.yaml, a file of named API keys, which routers read again when the Secret changes
  adminKey: null  # RAYDEC_ADMIN_KEY
  rayToken: null  # auth_token; by default KubeRay generates one for each cluster
  redisPassword: null  # REDIS_PASSWORD
  otlpHeaders: null  # OTEL_EXPORTER_OTLP_HEADERS

cache:  # A volume at /cache for weights and compiled kernels. With no size or claim, each pod has a temporary one.
  size: null
  storageClass: null
  accessMode: ReadWriteMany  # or ReadWriteOnce, which keeps all replicas on one node
  existingClaim: null
  fetch: false  # download the weights in a Job before any GPU is reserved; give helm a long enough --timeout

upgrade:
  strategy: NewCluster  # or InPlace, which needs no spare GPUs

redis:
  address: null  # HOST:PORT of your own Redis, which lets the Ray cluster survive the loss of its head pod

# Each of the four groups of pods also takes labels, annotations, affinity, priorityClassName, schedulerName,
# serviceAccountName and runtimeClassName. A nodeAffinity replaces the head's and the routers' preference for nodes
# without GPUs.
head:
  cpu: 1
  memory: 4Gi
  nodeSelector: {}
  tolerations: []

router:
  cpu: 2
  memory: 4Gi
  nodeSelector: {}
  tolerations: []

worker:  # the pods that run the ranks
  memory: null  # by default 24Gi per GPU, or 8Gi per rank on CPUs
  nodeSelector: {}  # replaces the selector that gpu.type implies
  tolerations: []
  annotations: {}
  runtimeClassName: null
  rdma: {}  # extra device resources for each pod, such as rdma/ib: 1

trainer:  # with `learn`, there are learn_workers of these pods (by default 1), each with one GPU of gpu.type
  cpu: 4
  memory: 32Gi
  nodeSelector: {}  # replaces the selector that gpu.type implies
  tolerations: []
  annotations: {}
  runtimeClassName: null

env: {}  # environment variables for every pod, as NAME: value
volumes: []
volumeMounts: []

service:
  type: ClusterIP
  annotations: {}

ingress:
  host: null  # set this to create an Ingress
  className: null
  tlsSecret: null
  annotations: {}

networkPolicy:
  enabled: true
  operatorNamespace: null  # where KubeRay's operator runs; by default any namespace
  apiFrom: []  # the NetworkPolicy peers that may call the API; by default anyone
  metricsFrom: []  # the peers that may scrape metrics; by default those of apiFrom

disruptionBudget:
  enabled: true
  allowOutage: false  # let a node's drain evict the only replica, the only router, or a head that has no Redis

monitoring:
  podMonitor: false  # needs the Prometheus operator
  alerts: false  # needs the Prometheus operator
  dashboard: false  # creates a ConfigMap for Grafana's sidecar
  labels: {}  # added to the PodMonitor and the alerts, so that your Prometheus selects them

tracing:
  endpoint: null  # the URL of an OTLP collector
  protocol: http/protobuf  # or grpc
  sampleRatio: 1  # the fraction of requests to trace, unless the caller's traceparent has already decided
