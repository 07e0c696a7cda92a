{{- with .Values.cache }}
{{- if and .size (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "raydec.metadata" (list $ "-cache") | nindent 2 }}
    app.kubernetes.io/managed-by: Helm
  annotations:
    helm.sh/resource-policy: keep
    {{- if and .fetch (not (lookup "v1" "PersistentVolumeClaim" $.Release.Namespace (printf "%s-cache" (include "raydec.name" $)))) }}
    {{- /* The claim must exist before the fetch Job, so it is first created as a hook. The release annotations let
      the next upgrade adopt it as an ordinary resource. */}}
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: hook-failed
    meta.helm.sh/release-name: {{ quote $.Release.Name }}
    meta.helm.sh/release-namespace: {{ quote $.Release.Namespace }}
    {{- end }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
