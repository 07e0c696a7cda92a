{{/* Takes (list CPUS GPUS). Neither tokens nor weights pass through the object store. */}}
{{- define "raydec.rayStartParams" -}}
num-cpus: "{{ first . | int }}"
num-gpus: "{{ last . | int }}"
object-store-memory: "268435456"
{{- end }}

{{/* The values of worker as JSON, with what follows from the layout. */}}
{{- define "raydec.workerValues" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $group := deepCopy .Values.worker }}
{{- $_ := set $group "cpu" (add1 $layout.cpus) }}  {{- /* one more for Ray and the drafter */}}
{{- $memory := mul $layout.ranksPerHost (empty $layout.gpus | ternary 8 24) }}
{{- $_ = set $group "memory" ($group.memory | default (printf "%dGi" $memory)) }}
{{- $_ = set $group "devices" (deepCopy $group.rdma) }}
{{- if $layout.gpus }}
  {{- $_ = set $group.devices "nvidia.com/gpu" $layout.gpus }}
  {{- $_ = set $group "tolerations" (append $group.tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- if and $layout.product (not $group.nodeSelector) }}
  {{- $_ = set $group "nodeSelector" (dict "nvidia.com/gpu.product" $layout.product) }}
{{- end }}
{{- toJson $group }}
{{- end }}

{{- define "raydec.workerGroup" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $group := include "raydec.workerValues" . | fromJson }}
{{- /* KubeRay deletes a multi-host group whole, and Serve can't keep a replica to one. So where there may be several,
  pods come and go singly: else one replica's leaving could take a pod from another. */}}
{{- $together := eq (int $layout.maxReplicas) 1 | ternary $layout.hosts 1 | int }}
{{- $each := div $layout.hosts $together -}}
groupName: worker
numOfHosts: {{ $together }}
replicas: {{ mul $layout.firstReplicas $each }}
minReplicas: {{ mul .Values.min_replicas $each }}
maxReplicas: {{ mul $layout.maxReplicas $each }}
rayStartParams:  {{- /* exactly one bundle's worth, so that Serve's next replica makes KubeRay add pods */}}
  {{- include "raydec.rayStartParams" (list $layout.cpus $layout.gpus) | nindent 2 }}
template:
  {{- include "raydec.rayNode" (dict "root" . "component" "worker" "group" $group "gpus" $layout.gpus) | nindent 2 }}
{{- end }}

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
    {{- range list "replicas" "minReplicas" "maxReplicas" }}
    {{ . }}: {{ int $.Values.routers }}
    {{- end }}
    rayStartParams:
      {{- include "raydec.rayStartParams" (list 0 0) | nindent 6 }}
      resources: '"{\"raydec-router\": 1}"'
    template:
      {{- include "raydec.rayNode" (dict "root" . "component" "router" "group" .Values.router) | nindent 6 }}
  - {{ include "raydec.workerGroup" . | indent 4 | trim }}
{{- end }}

{{/* KubeRay can't change pods in place. So under InPlace other pods mean another RayService, and Helm deletes the old. */}}
{{- define "raydec.rayServiceSuffix" -}}
{{- if eq .Values.upgrade.strategy "InPlace" }}-{{ include "raydec.rayCluster" . | fromYaml | toJson | sha256sum | trunc 6 }}{{ end }}
{{- end }}
