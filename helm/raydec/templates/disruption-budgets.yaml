{{- /* Allows one router and one worker to be evicted at a time. A RayCluster has no scale subresource, so the budget
  must be an integer minAvailable. */}}
{{- $hosts := (include "raydec.layout" . | fromJson).hosts }}
{{- range $component, $pods := dict "router" (sub .Values.routers 1) "worker" (sub (mul .Values.min_replicas $hosts) 1) }}
{{- if and $.Values.disruptionBudget.enabled (gt $pods 0) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "raydec.metadata" (list $ (printf "-%s" $component)) | nindent 2 }}
spec:
  minAvailable: {{ $pods }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "raydec.podLabels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
