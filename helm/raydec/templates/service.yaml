{{- /* Selects only the router pods. KubeRay's own serve Service also includes the proxies on GPU pods, and a stream
  through one of those would be lost with its node. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "raydec.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "raydec.podLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.port }}, targetPort: serve}
