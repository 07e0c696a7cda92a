{{/* How a replica lies on pods, as JSON. It fails where that is impossible. */}}
{{- define "raydec.layout" -}}
{{- include "raydec.checkSettings" . }}
{{- $v := .Values }}
{{- $tp := int $v.tp }}
{{- $ranks := mul $tp $v.pp | int }}
{{- $gpu := get (.Files.Get "files/gpus.yaml" | fromYaml) $v.gpu.type | default dict }}
{{- $perNode := $v.gpu.perNode | default $gpu.perNode | default $ranks | int }}
{{- include "raydec.checkModel" (list . $gpu) }}

{{- /* The fullest pod that holds whole stages, or else an even part of one. */}}
{{- $perHost := 1 }}
{{- range $n := untilStep 1 (min $perNode $ranks | add1 | int) 1 }}
  {{- if and (eq (mod $ranks $n) 0) (or (eq (mod $n $tp) 0) (eq (mod $tp $n) 0)) }}
    {{- $perHost = $n }}
  {{- end }}
{{- end }}
{{- $perHost = $v.ranks_per_host | default $perHost | int }}
{{- if ne (mod $ranks $perHost) 0 }}
  {{- fail (printf "ranks_per_host (%d) must divide tp times pp (%d), since a replica's pods are alike" $perHost $ranks) }}
{{- end }}
{{- if and $gpu (gt $perHost $perNode) }}
  {{- fail (printf "ranks_per_host (%d) is above a node's GPUs, gpu.perNode (%d)" $perHost $perNode) }}
{{- end }}

{{- $first := max $v.min_replicas 1 }}
{{- $most := $v.max_replicas | default $first }}
{{- if and $gpu (eq $v.cache.accessMode "ReadWriteOnce") (gt (mul $ranks $most) $perNode) }}
  {{- fail (printf "cache.accessMode ReadWriteOnce holds the replicas to one node, and their %d GPUs are above gpu.perNode (%d)" (mul $ranks $most) $perNode) }}
{{- end }}
{{- dict
  "ranksPerHost" $perHost
  "hosts" (div $ranks $perHost)
  "gpus" (empty $gpu | ternary 0 $perHost)
  "cpus" (mul $perHost $v.threads)
  "product" $gpu.product
  "firstReplicas" $first
  "maxReplicas" $most
  | toJson }}
{{- end }}

{{/* raydec's settings, as JSON: those that the values state, and what follows from the layout. */}}
{{- define "raydec.settings" -}}
{{- $layout := include "raydec.layout" . | fromJson }}
{{- $settings := dict }}
{{- range $key := (.Files.Get "files/settings.yaml" | fromYaml).all }}
  {{- if not (kindIs "invalid" (index $.Values $key)) }}
    {{- $_ := set $settings $key (index $.Values $key) }}
  {{- end }}
{{- end }}
{{- $_ := set $settings "router_resource" "raydec-router" }}
{{- $_ = set $settings "ranks_per_host" $layout.ranksPerHost }}
{{- if $layout.gpus }}
  {{- $_ = set $settings "kernels" "gpu" }}
{{- end }}
{{- omit $settings "port" | toJson }}
{{- end }}
