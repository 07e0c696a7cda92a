{{/* The Prometheus job label of this release's metrics. */}}
{{- define "raydec.job" -}}
raydec/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Restricts a PromQL query to this release, by adding its job label to every series. Takes (list $ QUERY). */}}
{{- define "raydec.releaseQuery" -}}
{{- $job := include "raydec.job" (first .) | printf "job=%q" }}
{{- $query := regexReplaceAll `(raydec:\w+)([^\w{]|$)` (last .) "${1}{}${2}" }}
{{- $query = regexReplaceAll `(raydec:\w+)\{` $query (printf "${1}{%s," $job) }}
{{- $query | replace ",}" "}" | replace `job=~".*raydec.*"` $job }}
{{- end }}

{{/* The usual metadata, with monitoring.labels added. Takes (list $ NAME_SUFFIX). */}}
{{- define "raydec.monitoringMetadata" -}}
{{- $metadata := include "raydec.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels (first .).Values.monitoring.labels }}
{{- toYaml $metadata }}
{{- end }}
