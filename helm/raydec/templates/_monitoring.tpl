{{- define "raydec.job" -}}
raydec/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Takes (list $ QUERY), and holds the query to this release's series. */}}
{{- define "raydec.ownSeries" -}}
{{- $job := include "raydec.job" (first .) | printf "job=%q" }}
{{- $query := regexReplaceAll `(raydec:\w+)([^\w{]|$)` (last .) "${1}{}${2}" }}
{{- $query = regexReplaceAll `(raydec:\w+)\{` $query (printf "${1}{%s," $job) }}
{{- $query | replace ",}" "}" | replace `job=~".*raydec.*"` $job }}
{{- end }}

{{/* Takes (list $ SUFFIX). */}}
{{- define "raydec.monitoringMetadata" -}}
{{- $metadata := include "raydec.metadata" . | fromYaml }}
{{- $_ := merge $metadata.labels (first .).Values.monitoring.labels }}
{{- toYaml $metadata }}
{{- end }}
