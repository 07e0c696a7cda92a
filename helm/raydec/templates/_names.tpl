{{- define "raydec.name" -}}
{{ contains "raydec" .Release.Name | ternary .Release.Name (printf "%s-raydec" .Release.Name) }}
{{- end }}

{{/* No app.kubernetes.io/name: KubeRay's head Service selects pods by its own value of that. */}}
{{- define "raydec.labels" -}}
app.kubernetes.io/part-of: raydec
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "raydec.podLabels" -}}
{{ include "raydec.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ SUFFIX). */}}
{{- define "raydec.metadata" -}}
name: {{ include "raydec.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "raydec.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "raydec.url" -}}
http://{{ include "raydec.name" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.port }}/v1
{{- end }}

{{- define "raydec.firstRequest" -}}
{{- $messages := list (dict "role" "user" "content" "Why is the sky blue?") -}}
{{ dict "model" (.Values.served_model_name | default .Values.model) "messages" $messages "max_tokens" 32 "temperature" 0 | toRawJson }}
{{- end }}

{{/* Quotes text for a container's args or env, where Kubernetes would expand $(NAME). */}}
{{- define "raydec.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}
