apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "raydec.metadata" (list . (include "raydec.rayServiceSuffix" .)) | nindent 2 }}
spec:
  upgradeStrategy:
    type: {{ eq .Values.upgrade.strategy "InPlace" | ternary "None" "NewCluster" }}
  {{- /* Only long enough for the new routers to pass their probes. The old pods then leave the chart's Service, and drain. */}}
  rayClusterDeletionDelaySeconds: 15
  {{- /* KubeRay moves this Service from one cluster to the next in one step. Only routers have a port of this name. */}}
  serveService:
    metadata:
      labels:
        {{- include "raydec.labels" . | nindent 8 }}
    spec:
      ports:
        - {name: serve, port: {{ int .Values.port }}, targetPort: serve}
    status:
      loadBalancer: {}
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      log_level: WARNING
      enable_access_log: false
    applications:
      - name: raydec
        route_prefix: /
        import_path: raydec.cluster.from_config:build
        args:
          {{- range $key, $value := include "raydec.settings" . | fromJson }}
          {{ $key }}: {{ kindIs "string" $value | ternary (quote $value) (toJson $value) }}
          {{- end }}
        deployments:
          - name: Router
            max_replicas_per_node: 1  {{- /* one per pod, since a pod without a router gets no proxy */}}
  rayClusterConfig:
    {{- include "raydec.rayCluster" . | fromYaml | toYaml | nindent 4 }}
