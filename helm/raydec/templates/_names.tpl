{{- define "raydec.name" -}}
{{ contains "raydec" .Release.Name | ternary .Release.Name (printf "%s-raydec" .Release.Name) }}
{{- end }}

{{/* These leave out app.kubernetes.io/name, because KubeRay sets that label itself and its head Service selects by it. */}}
{{- define "raydec.labels" -}}
app.kubernetes.io/part-of: raydec
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels of one group's pods. Takes (list $ COMPONENT). */}}
{{- define "raydec.podLabels" -}}
{{ include "raydec.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* An object's name, namespace and labels. Takes (list $ NAME_SUFFIX). */}}
{{- define "raydec.metadata" -}}
name: {{ include "raydec.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "raydec.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "raydec.url" -}}
http://{{ include "raydec.name" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.port }}/v1
{{- end }}

{{/* The body of the chat request that `helm test` sends and that the install notes print. */}}
{{- define "raydec.firstRequest" -}}
{{- $messages := list (dict "role" "user" "content" "Why is the sky blue?") -}}
{{ dict "model" (.Values.served_model_name | default .Values.model) "messages" $messages "max_tokens" 32 "temperature" 0 | toRawJson }}
{{- end }}

{{/* Quotes text for a container's args or env, and escapes it so that Kubernetes doesn't expand $(NAME). */}}
{{- define "raydec.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}
