{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "raydec.monitoringMetadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "raydec.labels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- /* Every router reports the whole deployment, so scraping them all would count everything twice or more.
      Only the head's proxy is scraped, and it forwards to one router. */}}
    - port: serve
      path: /metrics
      {{- with .Values.secrets.apiKey }}
      authorization:
        credentials: {name: {{ quote . }}, key: RAYDEC_API_KEY}
      {{- end }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: head}
        - {action: replace, targetLabel: job, replacement: {{ include "raydec.job" . }}}
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: ray}
{{- end }}
