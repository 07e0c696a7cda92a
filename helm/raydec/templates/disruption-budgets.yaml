{{- /* Allows one router and one worker to be evicted at a time, but none whose loss would stop the service.
  A RayCluster has no scale subresource, so each budget must be an integer minAvailable. */}}
{{- $workers := mul .Values.min_replicas (include "raydec.layout" . | fromJson).hosts }}
{{- $budgets := dict "head" 0 "router" (sub .Values.routers 1) "worker" (sub $workers 1) }}
{{- if not .Values.disruptionBudget.allowOutage }}
  {{- $_ := set $budgets "router" (max $budgets.router 1) }}
  {{- if not .Values.redis.address }}{{ $_ = set $budgets "head" 1 }}{{ end }}
  {{- if eq (int .Values.min_replicas) 1 }}{{ $_ = set $budgets "worker" $workers }}{{ end }}
{{- end }}
{{- range $component, $pods := $budgets }}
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
