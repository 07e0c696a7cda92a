{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $scrapers := .metricsFrom | default .apiFrom }}
{{- $releasePods := list (dict "podSelector" (dict "matchLabels" (include "raydec.labels" $ | fromYaml))) }}
{{- $operator := dict
  "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/component" "kuberay-operator"))
  "namespaceSelector" dict
}}
{{- with .operatorNamespace }}
  {{- $_ := set $operator "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .)) }}
{{- end }}
{{- $openPorts := dict "worker" dict "router" (dict "8000" .apiFrom) "head" (dict "8265" (list $operator)) }}
{{- if $.Values.learn }}
  {{- $_ := set $openPorts "trainer" dict }}
{{- end }}
{{- if $.Values.monitoring.podMonitor }}
  {{- $_ := set $openPorts.head "8000" $scrapers }}
{{- end }}
{{- range $component, $ports := $openPorts }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "raydec.metadata" (list $ (printf "-%s" $component)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "raydec.podLabels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- toYaml $releasePods | nindent 8 }}
    {{- range $port, $peers := set $ports "8080" $scrapers }}
    - ports:
        - {port: {{ $port }}, protocol: TCP}
      {{- with $peers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
