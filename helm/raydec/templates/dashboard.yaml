{{- if .Values.monitoring.dashboard }}
{{- $job := include "raydec.job" . }}
{{- $dashboard := .Files.Get "files/grafana-dashboard.json" | fromJson }}
{{- $_ := set $dashboard "title" $job }}
{{- $_ = set $dashboard "uid" (sha256sum $job | trunc 16) }}
{{- range $dashboard.panels }}
  {{- range .targets }}
    {{- $_ = set . "expr" (include "raydec.releaseQuery" (list $ .expr)) }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "raydec.metadata" (list . "-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{ replace "/" "-" $job }}.json: {{ toJson $dashboard | quote }}
{{- end }}
