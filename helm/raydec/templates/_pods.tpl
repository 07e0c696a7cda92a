{{/* The fields that every pod's spec shares. Takes (list $ GROUP), where GROUP is the head, router or worker values. */}}
{{- define "raydec.pod" -}}
{{- $group := last . -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "runtimeClassName" "priorityClassName" "schedulerName" "serviceAccountName" }}
{{- with get $group $key }}
{{ dict $key . | include "raydec.asOperatorWrites" | fromJson | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "raydec.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "raydec.container" -}}
{{- $tag := printf "%s-%s" .Chart.AppVersion (eq .Values.gpu.type "none" | ternary "cpu" "cuda") -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "raydec.unprivileged" . }}
{{- end }}

{{/* A container's requests and limits. Takes (list CPUS MEMORY DEVICES).
  It sets no CPU limit, because one throttled rank stalls all the others. */}}
{{- define "raydec.resources" -}}
{{- $limits := dict "memory" (include "raydec.quantity" (index . 1)) }}
{{- range $name, $count := index . 2 }}
  {{- if $count }}{{ $_ := set $limits $name (include "raydec.quantity" $count) }}{{ end }}
{{- end }}
{{- dict "resources" (dict "limits" $limits "requests" (merge (dict "cpu" (include "raydec.quantity" (first .))) $limits)) | toYaml }}
{{- end }}

{{/* An env entry that reads VARIABLE from a Secret, or nothing if no Secret is named. Takes (list VARIABLE SECRET). */}}
{{- define "raydec.secretVariable" -}}
{{- if last . -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef:
      name: {{ last . | quote }}
      key: {{ first . }}
{{- end }}
{{- end }}

{{/* A container's env entries: the cache paths, overridden by VARIABLES and then by the user's env.
  Takes (list $ VARIABLES). */}}
{{- define "raydec.variables" -}}
{{- $caches := dict "HF_HOME" "/cache/huggingface" "TRITON_CACHE_DIR" "/cache/triton" "XDG_CACHE_HOME" "/cache" }}
{{- include "raydec.secretVariable" (list "HF_TOKEN" (first .).Values.secrets.hubToken) }}
{{- range $name, $value := mergeOverwrite $caches (last .) (first .).Values.env }}
- name: {{ quote $name }}
  {{- with $value }}
  value: {{ include "raydec.literal" . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "raydec.mounts" -}}
{{ prepend .Values.volumeMounts (dict "name" "cache" "mountPath" "/cache") | include "raydec.asOperatorWrites" | fromJsonArray | toYaml }}
{{- end }}

{{/* A pod's volumes. Takes (list $ NEEDS_WEIGHTS).
  Only one node can mount a ReadWriteOnce cache, so then the pods that don't need the weights get an emptyDir. */}}
{{- define "raydec.volumes" -}}
{{- $v := (first .).Values }}
{{- $cache := dict "name" "cache" "emptyDir" dict }}
{{- if and (or $v.cache.existingClaim $v.cache.size) (or (last .) (eq $v.cache.accessMode "ReadWriteMany")) }}
  {{- $claim := $v.cache.existingClaim | default (printf "%s-cache" (include "raydec.name" (first .))) }}
  {{- $cache = dict "name" "cache" "persistentVolumeClaim" (dict "claimName" $claim) }}
{{- end }}
{{- prepend $v.volumes $cache | include "raydec.asOperatorWrites" | fromJsonArray | toYaml }}
{{- end }}
