{{- with .Values.ingress }}
{{- if .host }}
{{- $streamingAnnotations := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "32m"
-}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "raydec.metadata" (list $ "") | nindent 2 }}
  annotations:
    {{- mergeOverwrite $streamingAnnotations .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "raydec.name" $ }}
                port: {name: http}
{{- end }}
{{- end }}
