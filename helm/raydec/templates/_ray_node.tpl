{{/* The env entries of a Ray node. files/ray.env is read from its second line on, since the first is a comment. */}}
{{- define "raydec.rayVariables" -}}
{{- $variables := dict }}
{{- range .Files.Get "files/ray.env" | trim | splitList "\n" | rest }}
  {{- $_ := set $variables (splitList "=" . | first) (splitList "=" . | last) }}
{{- end }}
{{- /* After SIGTERM a node stays up this long. Serve starts draining it when drain_seconds remain. */}}
{{- $_ := set $variables "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (add .Values.drain_seconds 1 | toString) }}
{{- $_ = set $variables "RAYDEC_LOG_FILE" "/proc/1/fd/2" }}  {{- /* the container's stderr, for `kubectl logs` */}}
{{- if .Values.tracing.endpoint }}
  {{- $_ = set $variables "OTEL_EXPORTER_OTLP_ENDPOINT" .Values.tracing.endpoint }}
  {{- $_ = set $variables "OTEL_EXPORTER_OTLP_PROTOCOL" .Values.tracing.protocol }}
  {{- $_ = set $variables "OTEL_TRACES_SAMPLER" "parentbased_traceidratio" }}
  {{- $_ = set $variables "OTEL_TRACES_SAMPLER_ARG" (toString .Values.tracing.sampleRatio) }}
{{- end }}
{{- /* Serve may build the application on any node, so every node needs the keys. */}}
{{- include "raydec.secretVariable" (list "RAYDEC_API_KEY" .Values.secrets.apiKey) }}
{{ include "raydec.secretVariable" (list "RAYDEC_ADMIN_KEY" .Values.secrets.adminKey) }}
{{ include "raydec.secretVariable" (list "OTEL_EXPORTER_OTLP_HEADERS" .Values.secrets.otlpHeaders) }}
{{ include "raydec.variables" (list . $variables) }}
{{- end }}

{{/* A Ray node's probes. Takes the component's name.
  They replace KubeRay's own, which call wget and wait for a Serve proxy on every worker. */}}
{{- define "raydec.probes" -}}
{{- $node := dict "path" "/api/healthz" "port" 52365 | toJson -}}
livenessProbe:
  httpGet: {{ $node }}
  initialDelaySeconds: 30
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 30
{{- if eq . "router" }}
{{- /* The startup probe keeps traffic away until the model has loaded, for up to 6 hours. Readiness can't use /health
  too: a router whose queue is full must stay in the Service, and answer 429. */}}
startupProbe:
  httpGet: {path: /health, port: serve}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 4320
readinessProbe:
  httpGet: {path: /-/healthz, port: serve}
{{- else }}
readinessProbe:
  httpGet: {{ $node }}
{{- end }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}

{{/* The settings whose change must replace the cluster. Their checksum goes in each pod's annotations.
  Without it, KubeRay would apply them in place, and would ignore new replica bounds. */}}
{{- define "raydec.clusterReplacingSettings" -}}
{{- $binding := (.Files.Get "files/settings.yaml" | fromYaml).binding }}
{{- range $key, $value := include "raydec.settings" . | fromJson }}
  {{- if or (has $key $binding) (eq $.Values.upgrade.strategy "NewCluster") }}{{ list $key $value | toJson }}{{ end }}
{{- end }}
{{- end }}

{{/* A Ray node's pod template. Takes (dict root component group gpus). */}}
{{- define "raydec.rayNode" -}}
{{- $root := .root }}
{{- $apiKeys := and (eq .component "router") $root.Values.secrets.apiKeys }}
{{- $annotations := .group.annotations | default dict | deepCopy }}
{{- $_ := set $annotations "checksum/settings" (include "raydec.clusterReplacingSettings" $root | sha256sum) }}
{{- with .group.tolerations }}  {{- /* KubeRay starts no new cluster for a change to these alone */}}
  {{- $_ = set $annotations "checksum/tolerations" (toJson . | sha256sum) }}
{{- end }}
{{- $affinity := .group.affinity | default dict | deepCopy }}
{{- if and (has .component (list "head" "router")) (not $affinity.nodeAffinity) }}
  {{- $withoutGpus := dict "matchExpressions" (list (dict "key" "nvidia.com/gpu.present" "operator" "DoesNotExist")) }}
  {{- $preferred := list (dict "weight" 100 "preference" $withoutGpus) }}
  {{- $_ = set $affinity "nodeAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $preferred) }}
{{- end -}}
metadata:
  labels:
    {{- with .group.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    {{- include "raydec.podLabels" (list $root .component) | nindent 4 }}
  annotations:
    {{- toYaml $annotations | nindent 4 }}
spec:
  {{- include "raydec.pod" (list $root .group) | nindent 2 }}
  automountServiceAccountToken: {{ eq .component "head" }}  {{- /* only Ray's autoscaler needs it */}}
  terminationGracePeriodSeconds: {{ add $root.Values.drain_seconds 30 }}
  {{- with $affinity }}
  affinity: {{ include "raydec.asOperatorWrites" . }}
  {{- end }}
  {{- if eq .component "router" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "raydec.podLabels" (list $root "router") | nindent 10 }}
  {{- end }}
  containers:
    - name: ray
      {{- include "raydec.container" $root | nindent 6 }}
      {{- include "raydec.resources" (list .group.cpu .group.memory (.group.devices | default dict)) | nindent 6 }}
      {{- include "raydec.probes" .component | nindent 6 }}
      lifecycle:
        preStop:  {{- /* wait until the Service has stopped sending requests here */}}
          exec:
            command: [sleep, "10"]
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if has .component (list "head" "router") }}
        - {name: serve, containerPort: 8000}
        {{- end }}
        {{- if eq .component "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      env:
        {{- include "raydec.rayVariables" $root | nindent 8 }}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if $apiKeys }}  {{- /* with a subPath, the file would never be updated */}}
        - {name: api-keys, mountPath: /etc/raydec/api-keys, readOnly: true}
        {{- end }}
        {{- include "raydec.mounts" $root | nindent 8 }}
  volumes:
    - name: shared-memory  {{- /* for Ray's object store and NCCL's buffers */}}
      emptyDir: {medium: Memory, sizeLimit: {{ add1 (.gpus | default 0) }}Gi}
    {{- with $apiKeys }}
    - name: api-keys
      secret: {secretName: {{ quote . }}, items: [{key: keys.yaml, path: keys.yaml}], defaultMode: 288}  {{- /* 0440 */}}
    {{- end }}
    {{- include "raydec.volumes" (list $root (eq .component "worker")) | nindent 4 }}
{{- end }}
