{{- $labels := merge (include "rdmakv.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rdmakv.name" . }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "rdmakv.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A pod keeps its name through a restart, and not its address.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rdmakv.name" . }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdmakv.name" . }}-dashboard
  labels:
    grafana_dashboard: "1"
    {{- include "rdmakv.labels" . | nindent 4 }}
data:
  rdmakv.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
