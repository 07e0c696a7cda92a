apiVersion: v1
kind: Pod
metadata:
  {{- include "raydec.metadata" (list . "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "raydec.pod" (list . .Values.head) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  activeDeadlineSeconds: 7200
  containers:
    - name: test
      {{- include "raydec.container" . | nindent 6 }}
      {{- include "raydec.resources" (list "100m" "128Mi" dict) | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/first_request.py" | include "raydec.literal" }}]
      args:
        - {{ include "raydec.url" . }}/chat/completions
        - {{ include "raydec.firstRequest" . | include "raydec.literal" }}
      {{- with include "raydec.secretVariable" (list "RAYDEC_API_KEY" .Values.secrets.apiKey) }}
      env:
        {{- . | nindent 8 }}
      {{- end }}
