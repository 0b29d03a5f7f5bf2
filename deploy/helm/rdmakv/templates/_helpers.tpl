{{/* Short enough for the labels that a StatefulSet gives its pods. */}}
{{- define "rdmakv.name" -}}
{{- contains "rdmakv" .Release.Name | ternary .Release.Name (print .Release.Name "-rdmakv") | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "rdmakv.selector" -}}
app.kubernetes.io/name: rdmakv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "rdmakv.labels" -}}
app.kubernetes.io/name: rdmakv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rdmakv.image" -}}
{{- $repository := required "set image.repository to where you have pushed the image of docker/Dockerfile" .Values.image.repository -}}
{{- print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end }}

{{- define "rdmakv.pods" -}}
{{- mul .Values.shards (add1 .Values.replicas) -}}
{{- end }}

{{/* A pod's name in the cluster's DNS is its own, a dot, and this. */}}
{{- define "rdmakv.domain" -}}
{{- include "rdmakv.name" . }}-pods.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain -}}
{{- end }}

{{- define "rdmakv.url" -}}
{{- empty .Values.tls.existingSecret | ternary "rkv" "tls" }}://{{ include "rdmakv.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:{{ .Values.ports.native -}}
{{- end }}

{{- define "rdmakv.secret" -}}
{{- .Values.auth.existingSecret | default (include "rdmakv.name" .) -}}
{{- end }}

{{/* The variables that kvserver and kvctl share. */}}
{{- define "rdmakv.credentials" -}}
RDMAKV_SECRET_FILE: /etc/rdmakv/auth/secret
{{- if .Values.tls.existingSecret }}
RDMAKV_TLS_CERT_FILE: /etc/rdmakv/tls/tls.crt
RDMAKV_TLS_KEY_FILE: /etc/rdmakv/tls/tls.key
RDMAKV_TLS_CA_FILE: /etc/rdmakv/tls/ca.crt
{{- with .Values.tls.serverName }}
RDMAKV_TLS_SERVER_NAME: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Those, and the rest of the server's that the values decide. */}}
{{- define "rdmakv.variables" -}}
{{ include "rdmakv.credentials" . }}
RDMAKV_URL: local:///run/rdmakv/kvserver.sock
RDMAKV_SOCKET: /run/rdmakv/kvserver.sock
RDMAKV_BIND: {{ quote .Values.bind }}
RDMAKV_PORT: {{ quote .Values.ports.native }}
RDMAKV_RESP_PORT: {{ quote .Values.ports.redis }}
RDMAKV_METRICS_PORT: {{ quote .Values.ports.metrics }}
RDMAKV_MEMORY: {{ .Values.memory }}B
RDMAKV_RDMA: {{ empty .Values.rdma.resource | ternary "off" "auto" | quote }}
RDMAKV_DURABILITY: {{ .Values.durability }}
{{- if eq .Values.durability "none" }}
RDMAKV_DATA_DIR: ""
{{- else }}
RDMAKV_DATA_DIR: /data/store
RDMAKV_BACKUP_DIR: /data/backups
{{- end }}
{{- if .Values.auth.readOnly }}
RDMAKV_READ_ONLY_SECRET_FILE: /etc/rdmakv/auth/read-only-secret
{{- end }}
{{- if .Values.tls.existingSecret }}
RDMAKV_TLS_AUTH_CLIENTS: {{ .Values.tls.clientCertificates | ternary "yes" "no" | quote }}
{{- end }}
{{- $domain := include "rdmakv.domain" . }}
{{- if .Values.etcd.urls }}
RDMAKV_ETCD: {{ join "," .Values.etcd.urls | quote }}
RDMAKV_CLUSTER_NAME: {{ .Release.Namespace }}.{{ .Release.Name }}
RDMAKV_ADVERTISE: {{ .Values.advertise | default (print "$(POD_NAME)." $domain) | quote }}
{{- with .Values.etcd.user }}
RDMAKV_ETCD_USER: {{ quote . }}
RDMAKV_ETCD_PASSWORD_FILE: /etc/rdmakv/etcd-password/password
{{- end }}
{{- if .Values.etcd.tlsSecret }}
RDMAKV_ETCD_CA_FILE: /etc/rdmakv/etcd-tls/ca.crt
RDMAKV_ETCD_CERT_FILE: /etc/rdmakv/etcd-tls/tls.crt
RDMAKV_ETCD_KEY_FILE: /etc/rdmakv/etcd-tls/tls.key
{{- end }}
{{- else if gt (int .Values.shards) 1 }}
{{- $shards := list }}
{{- $resp := empty .Values.ports.redis | ternary "" (print " resp " .Values.ports.redis) }}
{{- range until (int .Values.shards) }}
{{- $shards = append $shards (print (include "rdmakv.name" $) "-" . "." $domain ":" $.Values.ports.native $resp) }}
{{- end }}
RDMAKV_SHARDS: {{ join "," $shards | quote }}
RDMAKV_SHARD_SELF: $(POD_NAME).{{ $domain }}:{{ .Values.ports.native }}
{{- end }}
{{- end }}

{{/* Each Secret that is mounted, by its folder under /etc/rdmakv. */}}
{{- define "rdmakv.secrets" -}}
auth: {{ include "rdmakv.secret" . | quote }}
{{- range $folder, $name := dict "tls" .Values.tls.existingSecret "etcd-password" .Values.etcd.passwordSecret "etcd-tls" .Values.etcd.tlsSecret }}
{{- if $name }}
{{ $folder }}: {{ quote $name }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the servers' pods and the job's have in common. */}}
{{- define "rdmakv.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 7477
  runAsGroup: 7477
  fsGroup: 7477
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "rdmakv.check" -}}
{{- if and .Values.replicas (not .Values.etcd.urls) }}
{{- fail "replicas need etcd.urls" }}
{{- end }}
{{- if and .Values.etcd.urls (ne .Values.durability "sync") }}
{{- fail "durability must be sync with etcd.urls" }}
{{- end }}
{{- if and .Values.advertise (not .Values.etcd.urls) }}
{{- fail "advertise needs etcd.urls" }}
{{- end }}
{{- if ne (empty .Values.etcd.user) (empty .Values.etcd.passwordSecret) }}
{{- fail "etcd.user and etcd.passwordSecret go together" }}
{{- end }}
{{- if and .Values.auth.readOnly (not .Values.auth.existingSecret) }}
{{- fail "auth.readOnly needs an auth.existingSecret that has the key read-only-secret" }}
{{- end }}
{{- if and (or .Values.tls.clientCertificates .Values.tls.serverName) (not .Values.tls.existingSecret) }}
{{- fail "TLS needs tls.existingSecret" }}
{{- end }}
{{- end }}
