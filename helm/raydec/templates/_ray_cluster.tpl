{{/* A node's `ray start` flags. Takes (list CPUS GPUS).
  The object store is only 256 MiB, since neither tokens nor weights pass through it. */}}
{{- define "raydec.rayStartParams" -}}
num-cpus: "{{ first . | int }}"
num-gpus: "{{ last . | int }}"
object-store-memory: "268435456"
{{- end }}

{{/* The worker values as JSON, with the CPUs, memory, devices and node selector that follow from the layout. */}}
{{- define "raydec.workerValues" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $group := deepCopy .Values.worker }}
{{- $_ := set $group "cpu" (add1 $layout.cpus) }}  {{- /* one CPU beyond the ranks', for Ray and the drafter */}}
{{- $memory := mul $layout.ranksPerHost (empty $layout.gpus | ternary 8 24) }}
{{- $_ = set $group "memory" ($group.memory | default (printf "%dGi" $memory)) }}
{{- $_ = set $group "devices" (deepCopy $group.rdma) }}
{{- include "raydec.withGpus" (list $group $layout.gpus $layout.product) }}
{{- end }}

{{/* A group's values as JSON, with its GPUs, their toleration and their node selector. Takes (list GROUP GPUS PRODUCT). */}}
{{- define "raydec.withGpus" -}}
{{- $group := first . }}
{{- with index . 1 }}
  {{- $_ := set $group.devices "nvidia.com/gpu" . }}
  {{- $_ = set $group "tolerations" (append $group.tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- if and (last .) (not $group.nodeSelector) }}
  {{- $_ := set $group "nodeSelector" (dict "nvidia.com/gpu.product" (last .)) }}
{{- end }}
{{- toJson $group }}
{{- end }}

{{- define "raydec.workerGroup" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $group := include "raydec.workerValues" . | fromJson }}
{{- /* KubeRay deletes all the pods of a multi-host group together, and Serve can't confine a replica to one group.
  With several replicas, removing one could then take a pod from another, so pods are scaled one at a time instead. */}}
{{- $podsPerGroup := eq (int $layout.maxReplicas) 1 | ternary $layout.hosts 1 | int }}
{{- $groupsPerReplica := div $layout.hosts $podsPerGroup -}}
groupName: worker
scaleStrategy: {}
numOfHosts: {{ $podsPerGroup }}
replicas: {{ mul $layout.initialReplicas $groupsPerReplica }}
minReplicas: {{ mul .Values.min_replicas $groupsPerReplica }}
maxReplicas: {{ mul $layout.maxReplicas $groupsPerReplica }}
rayStartParams:  {{- /* exactly one placement bundle, so that a new replica makes KubeRay add pods */}}
  {{- include "raydec.rayStartParams" (list $layout.cpus $layout.gpus) | nindent 2 }}
template:
  {{- include "raydec.rayNode" (dict "root" . "component" "worker" "group" $group "gpus" $layout.gpus) | nindent 2 }}
{{- end }}

{{/* Trainers' pods offer Ray no CPUs, so that no replica is placed on one. */}}
{{- define "raydec.trainerGroup" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $gpus := min $layout.gpus 1 | int }}
{{- $group := include "raydec.withGpus" (list (set (deepCopy .Values.trainer) "devices" dict) $gpus $layout.product) | fromJson -}}
groupName: trainer
scaleStrategy: {}
{{- range list "replicas" "minReplicas" "maxReplicas" }}
{{ . }}: {{ $.Values.learn_workers | default 1 | int }}
{{- end }}
rayStartParams:
  {{- include "raydec.rayStartParams" (list 0 $gpus) | nindent 2 }}
  resources: '"{\"raydec-trainer\": 1}"'
template:
  {{- include "raydec.rayNode" (dict "root" . "component" "trainer" "group" $group "gpus" $gpus) | nindent 2 }}
{{- end }}

{{/* Each group has an empty scaleStrategy, which the operator would add: see _operator_form.tpl. */}}
{{- define "raydec.rayCluster" -}}
rayVersion: {{ .Chart.Annotations.rayVersion | quote }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken }}
  secretName: {{ quote . }}
  {{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: 60
  {{- include "raydec.unprivileged" . | nindent 2 }}
{{- with .Values.redis.address }}
gcsFaultToleranceOptions:
  redisAddress: {{ include "raydec.literal" . }}
  {{- with $.Values.secrets.redisPassword }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: REDIS_PASSWORD}
  {{- end }}
{{- end }}
headGroupSpec:
  rayStartParams:
    {{- include "raydec.rayStartParams" (list 0 0) | nindent 4 }}
  template:
    {{- include "raydec.rayNode" (dict "root" . "component" "head" "group" .Values.head) | nindent 4 }}
workerGroupSpecs:
  - groupName: router
    scaleStrategy: {}
    {{- range list "replicas" "minReplicas" "maxReplicas" }}
    {{ . }}: {{ int $.Values.routers }}
    {{- end }}
    rayStartParams:
      {{- include "raydec.rayStartParams" (list 0 0) | nindent 6 }}
      resources: '"{\"raydec-router\": 1}"'
    template:
      {{- include "raydec.rayNode" (dict "root" . "component" "router" "group" .Values.router) | nindent 6 }}
  - {{ include "raydec.workerGroup" . | indent 4 | trim }}
  {{- if .Values.learn }}
  - {{ include "raydec.trainerGroup" . | indent 4 | trim }}
  {{- end }}
{{- end }}

{{/* KubeRay can't change running pods. So under InPlace, the RayService's name ends in a hash of the cluster's spec:
  a change to the pods creates a new RayService, and Helm deletes the old one. */}}
{{- define "raydec.rayServiceSuffix" -}}
{{- if eq .Values.upgrade.strategy "InPlace" }}-{{ include "raydec.rayCluster" . | fromYaml | toJson | sha256sum | trunc 6 }}{{ end }}
{{- end }}
