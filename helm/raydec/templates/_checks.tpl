{{/* Refuses the mistakes in the values that values.schema.json can't express, or would report unclearly. */}}
{{- define "raydec.checkSettings" -}}
{{- $v := .Values }}
{{- if not $v.model }}
  {{- fail "no model was named: set model to a hub id or a folder, or give a profile with -f" }}
{{- end }}
{{- $name := include "raydec.name" . }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" $name) }}
  {{- fail (printf "KubeRay can't use the name %s: it must start with a letter, have no dot and be at most 40 characters long" $name) }}
{{- end }}
{{- if $v.api_key }}
  {{- fail "api_key would be readable in the RayService: name a Secret in secrets.apiKey" }}
{{- end }}
{{- if $v.admin_key }}
  {{- fail "admin_key would be readable in the RayService: name a Secret in secrets.adminKey" }}
{{- end }}
{{- range $variable, $key := dict
  "RAYDEC_ADMIN_KEY" "adminKey"
  "HF_TOKEN" "hubToken" "HUGGING_FACE_HUB_TOKEN" "hubToken" "RAYDEC_API_KEY" "apiKey" "RAY_AUTH_TOKEN" "rayToken"
  "REDIS_PASSWORD" "redisPassword" "OTEL_EXPORTER_OTLP_HEADERS" "otlpHeaders" "OTEL_EXPORTER_OTLP_TRACES_HEADERS" "otlpHeaders"
}}
  {{- if hasKey $v.env $variable }}
    {{- fail (printf "env.%s would be readable in the RayService: name a Secret in secrets.%s" $variable $key) }}
  {{- end }}
{{- end }}
{{- range $key, $address := dict "redisPassword" $v.redis.address "otlpHeaders" $v.tracing.endpoint }}
  {{- if regexMatch "^([a-z]+://)?[^/]*@" ($address | default "") }}
    {{- fail (printf "a password in an address would be readable in the RayService: name a Secret in secrets.%s" $key) }}
  {{- end }}
{{- end }}
{{- range list "host" "address" "router_resource" "learn_resource" }}
  {{- if get $v . }}
    {{- fail (printf "%s is for a server outside Kubernetes, and the chart sets its own: remove it" .) }}
  {{- end }}
{{- end }}
{{- if and $v.max_replicas (lt (int $v.max_replicas) (int $v.min_replicas)) }}
  {{- fail (printf "max_replicas (%d) is below min_replicas (%d)" (int $v.max_replicas) (int $v.min_replicas)) }}
{{- end }}
{{- if and $v.kv_cache_tokens (gt (int $v.max_model_len) (int $v.kv_cache_tokens)) }}
  {{- fail (printf "max_model_len %d doesn't fit kv_cache_tokens %d" (int $v.max_model_len) (int $v.kv_cache_tokens)) }}
{{- end }}
{{- if and $v.drafters (eq (lower $v.drafter) "none") }}
  {{- fail "drafters can't be used with a drafter of none" }}
{{- end }}
{{- range splitList "," ($v.drafters | default "") }}
  {{- if not (regexMatch `^\s*([\w.-]{1,64}\s*=\s*\S|$)` .) }}
    {{- fail (printf "drafters takes NAME=DRAFTER, with a name of letters and digits, not %q" .) }}
  {{- end }}
{{- end }}
{{- range regexFindAll `[^,\s]+` ($v.cors_origins | default "") -1 }}
  {{- if not (regexMatch `^(\*|[a-z][a-z\d+.-]*://[^/*]+)/*$` (lower .)) }}
    {{- fail (printf "cors_origins takes * or origins such as https://example.com, not %q" .) }}
  {{- end }}
{{- end }}
{{- $kernels := $v.kernels | default "auto" }}
{{- if and (ne $kernels "auto") (eq (eq $kernels "gpu") (eq $v.gpu.type "none")) }}
  {{- fail (printf "kernels %s can't be used with gpu.type %s" $kernels $v.gpu.type) }}
{{- end }}
{{- if and $v.cache.fetch (not $v.cache.size) (not $v.cache.existingClaim) }}
  {{- fail "cache.fetch needs a volume to fill: set cache.size or cache.existingClaim" }}
{{- end }}
{{- if and $v.secrets.apiKeys $v.api_keys_file }}
  {{- fail "secrets.apiKeys sets api_keys_file, so give only one of them" }}
{{- end }}
{{- if and (or $v.secrets.apiKeys $v.api_keys_file) (not $v.secrets.apiKey) }}
  {{- fail "named API keys need secrets.apiKey too, which is the key that `helm test` and Prometheus send" }}
{{- end }}
{{- if and $v.secrets.redisPassword (not $v.redis.address) }}
  {{- fail "secrets.redisPassword needs redis.address" }}
{{- end }}
{{- include "raydec.checkVolumes" . }}
{{- range $name := list "head" "router" "worker" "trainer" }}
  {{- range $label, $_ := (get $v $name | default dict).labels }}
    {{- if regexMatch `^(ray\.io/|app\.kubernetes\.io/(name|instance|component|part-of|created-by)$)` $label }}
      {{- fail (printf "%s.labels can't set %s, by which the chart or KubeRay finds the pods" $name $label) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if or $v.learn $v.swap_drafters }}
  {{- if or (eq (lower $v.drafter) "none") (eq ($v.drafter_mode | default "actor") "inline") }}
    {{- fail "learn and swap_drafters need drafter_mode actor, and a drafter other than none" }}
  {{- end }}
{{- end }}
{{- if $v.learn }}{{ include "raydec.checkLearning" . }}{{ end }}
{{- end }}

{{/* Replicas and trainers meet in the folder, so it must be on a volume that all of their pods share. */}}
{{- define "raydec.checkLearning" -}}
{{- $v := .Values }}
{{- if not (or (kindIs "invalid" $v.depth) (eq (toString $v.depth) "auto")) }}
  {{- fail "learn judges a drafter by what the gate expects of it, so it needs depth auto" }}
{{- end }}
{{- $isShared := and (hasPrefix "/cache/" (clean $v.learn)) (or $v.cache.size $v.cache.existingClaim) (eq $v.cache.accessMode "ReadWriteMany") }}
{{- range $v.volumeMounts }}
  {{- $isShared = or $isShared (hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" (clean $v.learn))) }}
{{- end }}
{{- if not $isShared }}
  {{- fail "learn must be a folder that every pod shares: under /cache with a ReadWriteMany cache.size, or under one of volumeMounts" }}
{{- end }}
{{- end }}

{{/* Refuses clashing volumes and mounts. The API server would accept such a RayService, and only later refuse its pods. */}}
{{- define "raydec.checkVolumes" -}}
{{- $names := list "cache" }}
{{- range .Values.volumes }}
  {{- if has .name (append $names "shared-memory") }}
    {{- fail (printf "volumes: the name %s is taken" .name) }}
  {{- end }}
  {{- $names = append $names .name }}
{{- end }}
{{- $paths := list "/cache" "/dev/shm" }}
{{- range .Values.volumeMounts }}
  {{- if not (has .name $names) }}
    {{- fail (printf "volumeMounts: there is no volume %s" .name) }}
  {{- end }}
  {{- if has .mountPath $paths }}
    {{- fail (printf "volumeMounts: the path %s is taken" .mountPath) }}
  {{- end }}
  {{- $paths = append $paths .mountPath }}
{{- end }}
{{- end }}

{{/* Refuses a layout that the model can't run with. Takes (list $ GPU), where GPU is an entry of files/gpus.yaml.
  Helm can't read a model's config, so this checks only the models in files/models.yaml. */}}
{{- define "raydec.checkModel" -}}
{{- $v := (first .).Values }}
{{- $gpu := last . }}
{{- with get ((first .).Files.Get "files/models.yaml" | fromYaml) $v.model }}
  {{- if not (has (float64 $v.tp) .tp) }}
    {{- fail (printf "tp %d doesn't divide this model's heads; sizes that do: %s" (int $v.tp) (join ", " .tp)) }}
  {{- end }}
  {{- if gt (int $v.pp) (int .layers) }}
    {{- fail (printf "pp %d is more than this model's %d layers" (int $v.pp) (int .layers)) }}
  {{- end }}
  {{- if gt (int $v.max_model_len) (int .context) }}
    {{- fail (printf "max_model_len %d is past the model's %d tokens" (int $v.max_model_len) (int .context)) }}
  {{- end }}
  {{- $weights := get .weights ($v.quantize | default "none") | int }}
  {{- $ranks := mul $v.tp $v.pp }}
  {{- if and $gpu.memory (ge $weights (mul $ranks $gpu.memory | int)) }}
    {{- fail (printf "%s has %d GB of weights, and a replica of %d %s has %d GB: raise tp or pp" $v.model $weights $ranks $v.gpu.type (mul $ranks $gpu.memory)) }}
  {{- end }}
{{- end }}
{{- end }}
