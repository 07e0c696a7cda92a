{{- if .Values.cache.fetch }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "raydec.metadata" (list . "-fetch") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "raydec.podLabels" (list . "fetch") | nindent 8 }}
    spec:
      {{- /* A ReadWriteOnce volume is provisioned where it is first used, so then this Job must run on a GPU node. */}}
      {{- $placement := eq .Values.cache.accessMode "ReadWriteOnce" | ternary (include "raydec.workerValues" . | fromJson) .Values.head }}
      {{- include "raydec.pod" (list . (pick $placement "nodeSelector" "tolerations")) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: fetch
          {{- include "raydec.container" . | nindent 10 }}
          {{- include "raydec.resources" (list 1 "8Gi" dict) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          command: [raydec, fetch]
          args:
            {{- $settings := include "raydec.settings" . | fromJson }}
            {{- range $key, $value := omit $settings "model" }}
            {{- $flag := replace "_" "-" $key }}
            {{- if kindIs "bool" $value }}
            - --{{ ternary "" "no-" $value }}{{ $flag }}
            {{- else }}
            - {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | include "raydec.literal" }}
            {{- end }}
            {{- end }}
            - "--"
            - {{ include "raydec.literal" $settings.model }}
          env:
            {{- include "raydec.variables" (list . dict) | trim | nindent 12 }}
          volumeMounts:
            {{- include "raydec.mounts" . | nindent 12 }}
      volumes:
        {{- include "raydec.volumes" (list . true) | nindent 8 }}
{{- end }}
