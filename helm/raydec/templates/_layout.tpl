{{/* How one replica's ranks are divided among pods, as JSON. Rendering fails if they can't be divided evenly. */}}
{{- define "raydec.layout" -}}
{{- include "raydec.checkSettings" . }}
{{- $v := .Values }}
{{- $tp := int $v.tp }}
{{- $ranks := mul $tp $v.pp | int }}
{{- $gpu := get (.Files.Get "files/gpus.yaml" | fromYaml) $v.gpu.type | default dict }}
{{- $perNode := $v.gpu.perNode | default $gpu.perNode | default $ranks | int }}
{{- include "raydec.checkModel" (list . $gpu) }}

{{- /* Find the most ranks per pod that fit a node, and that are either whole pipeline stages or an even part of one. */}}
{{- $perHost := 1 }}
{{- range $n := untilStep 1 (min $perNode $ranks | add1 | int) 1 }}
  {{- if and (eq (mod $ranks $n) 0) (or (eq (mod $n $tp) 0) (eq (mod $tp $n) 0)) }}
    {{- $perHost = $n }}
  {{- end }}
{{- end }}
{{- $perHost = $v.ranks_per_host | default $perHost | int }}
{{- if ne (mod $ranks $perHost) 0 }}
  {{- fail (printf "ranks_per_host (%d) must divide tp times pp (%d), since all of a replica's pods are the same size" $perHost $ranks) }}
{{- end }}
{{- if and $gpu (gt $perHost $perNode) }}
  {{- fail (printf "ranks_per_host (%d) is above a node's GPUs, gpu.perNode (%d)" $perHost $perNode) }}
{{- end }}

{{- $initialReplicas := max $v.min_replicas 1 }}
{{- $maxReplicas := $v.max_replicas | default $initialReplicas }}
{{- if and $gpu (eq $v.cache.accessMode "ReadWriteOnce") (gt (mul $ranks $maxReplicas) $perNode) }}
  {{- fail (printf "cache.accessMode ReadWriteOnce confines the replicas to one node, and their %d GPUs are above gpu.perNode (%d)" (mul $ranks $maxReplicas) $perNode) }}
{{- end }}
{{- dict
  "ranksPerHost" $perHost
  "hosts" (div $ranks $perHost)
  "gpus" (empty $gpu | ternary 0 $perHost)
  "cpus" (mul $perHost $v.threads)
  "product" $gpu.product
  "initialReplicas" $initialReplicas
  "maxReplicas" $maxReplicas
  | toJson }}
{{- end }}

{{/* The settings that raydec is started with, as JSON: those given in the values, and those derived from the layout. */}}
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
{{- if and (eq .Values.upgrade.strategy "NewCluster") (gt $layout.maxReplicas $layout.initialReplicas) }}
  {{- $_ = set $settings "previous_deployment" (.Values.previous_deployment | default (include "raydec.url" .)) }}
{{- end }}
{{- if .Values.learn }}
  {{- $_ = set $settings "learn_workers" (.Values.learn_workers | default 1) }}
  {{- $_ = set $settings "learn_resource" "raydec-trainer" }}
{{- end }}
{{- if .Values.secrets.apiKeys }}
  {{- $_ = set $settings "api_keys_file" "/etc/raydec/api-keys/keys.yaml" }}
{{- end }}
{{- if $layout.gpus }}
  {{- $_ = set $settings "kernels" "gpu" }}
{{- end }}
{{- omit $settings "port" | toJson }}
{{- end }}
