{{- if .Values.monitoring.alerts }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $rules.groups }}
  {{- range .rules }}
    {{- $_ := set . "expr" (include "raydec.releaseQuery" (list $ .expr)) }}
  {{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "raydec.monitoringMetadata" (list . "") | nindent 2 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
