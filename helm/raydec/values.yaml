# Every key of `raydec serve --config` is a key here, at the top level: see docs/configuration.md.
# The chart sets host, address, router_resource and api_key itself.
model: null
drafter: ngram
tp: 1
pp: 1
min_replicas: 1
max_replicas: null
routers: 2  # a pod each
threads: 4  # the CPUs that a rank reserves
port: 8000  # the Service's
drain_seconds: 300  # the longest stream that outlives an upgrade or an eviction

# The keys below are the chart's own.

gpu:
  type: none  # none, b200, h200, h100, rtx3090 or other
  perNode: null  # by default 8, and 1 for rtx3090 and other

image:  # built from deploy/Dockerfile
  repository: raydec
  tag: null  # by default VERSION-cuda or VERSION-cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

secrets:  # the names of Secrets, which may all be the same one
  hubToken: null  # with the key HF_TOKEN
  apiKey: null  # RAYDEC_API_KEY
  rayToken: null  # auth_token; by default KubeRay makes one for each cluster
  redisPassword: null  # REDIS_PASSWORD
  otlpHeaders: null  # OTEL_EXPORTER_OTLP_HEADERS

cache:  # weights and compiled kernels, at /cache; without a size or a claim, each pod has its own
  size: null
  storageClass: null
  accessMode: ReadWriteMany  # or ReadWriteOnce, which holds the replicas to one node
  existingClaim: null
  fetch: false  # a Job fills it before any GPU is held; give helm a --timeout to suit

upgrade:
  strategy: NewCluster  # or InPlace, which needs no spare GPUs

redis:
  address: null  # HOST:PORT of a Redis of yours, with which the cluster outlives its head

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

worker:  # the pods of the ranks
  memory: null  # by default 24Gi a GPU, or 8Gi a rank without one
  nodeSelector: {}  # replaces the one for gpu.type
  tolerations: []
  annotations: {}
  runtimeClassName: null
  rdma: {}  # further resources of each pod, such as rdma/ib: 1

env: {}  # for every pod, as NAME: text
volumes: []
volumeMounts: []

service:
  type: ClusterIP
  annotations: {}

ingress:
  host: null  # makes an Ingress
  className: null
  tlsSecret: null
  annotations: {}

networkPolicy:
  enabled: true
  operatorNamespace: null  # KubeRay's; by default any
  apiFrom: []  # NetworkPolicy peers; by default any
  metricsFrom: []  # by default those of apiFrom

disruptionBudget:
  enabled: true

monitoring:
  podMonitor: false  # these two need the Prometheus operator
  alerts: false
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # by which Prometheus selects them

tracing:
  endpoint: null  # an OTLP collector's URL
  protocol: http/protobuf  # or grpc
  sampleRatio: 1
