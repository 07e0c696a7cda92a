{{/* KubeRay's operator adds its finalizer by writing the whole RayService back, as Go's types serialise it. Whatever that
  changes then belongs to the operator, and Helm 4's next upgrade is refused as a conflict. So the chart renders each
  value as the operator would write it. */}}

{{/* A quantity in Kubernetes' canonical form, which is a whole number with the largest suffix that allows one. */}}
{{- define "raydec.quantity" -}}
{{- $text := kindIs "string" . | ternary . (toJson .) }}
{{- $suffix := regexFind "[a-zA-Z]*$" $text }}
{{- $isBinary := hasSuffix "i" $suffix }}
{{- $suffixes := $isBinary | ternary (list "" "Ki" "Mi" "Gi" "Ti" "Pi") (list "m" "" "k" "M" "G" "T" "P") }}
{{- $base := $isBinary | ternary 1024 1000 }}
{{- if not (and (has $suffix $suffixes) (regexMatch `^[0-9.]+[a-zA-Z]*$` $text)) }}
  {{- fail (printf "%s is not a quantity such as 2, 500m or 4Gi" $text) }}
{{- end }}
{{- /* Count in the smallest unit, and then take out as many factors of the base as there are. */}}
{{- $amount := trimSuffix $suffix $text | float64 }}
{{- $reached := false }}
{{- range $suffixes }}
  {{- $reached = or $reached (eq . $suffix) }}
  {{- if not $reached }}{{ $amount = mulf $amount $base }}{{ end }}
{{- end }}
{{- $amount = ceil $amount | int64 }}
{{- $index := 0 }}
{{- range rest $suffixes }}
  {{- if eq (mod $amount $base) 0 }}
    {{- $amount = div $amount $base }}
    {{- $index = add1 $index }}
  {{- end }}
{{- end }}
{{- $amount }}{{ if $amount }}{{ index $suffixes $index }}{{ end }}
{{- end }}

{{/* Part of a pod's spec as JSON, without the fields that Go leaves out when they are empty. */}}
{{- define "raydec.asOperatorWrites" -}}
{{- if kindIs "map" . }}
  {{- $result := dict }}
  {{- range $key, $value := . }}
    {{- $isEmpty := and (empty $value) (or (kindIs "string" $value) (kindIs "slice" $value) (kindIs "invalid" $value)) }}
    {{- if has $key (list "nodeSelector" "matchLabels" "volumeAttributes") }}  {{- /* maps of text, which keep every entry */}}
      {{- if $value }}{{ $_ := set $result $key $value }}{{ end }}
    {{- else if and $value (has $key (list "sizeLimit" "storage")) }}
      {{- $_ := set $result $key (include "raydec.quantity" $value) }}
    {{- else if or (eq $key "storageClassName") (not (or $isEmpty (and (eq $key "readOnly") (not $value)))) }}
      {{- $_ := set $result $key (printf "[%s]" (include "raydec.asOperatorWrites" $value) | fromJsonArray | first) }}
    {{- end }}
  {{- end }}
  {{- toJson $result }}
{{- else if kindIs "slice" . -}}
  [{{ range $index, $item := . }}{{ if $index }},{{ end }}{{ include "raydec.asOperatorWrites" $item }}{{ end }}]
{{- else }}
  {{- toJson . }}
{{- end }}
{{- end }}
