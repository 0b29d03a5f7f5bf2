{{- if not .Values.auth.existingSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "rdmakv.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "rdmakv.name" . }}
  labels: {{- include "rdmakv.labels" . | nindent 4 }}
data:
  secret: {{ dig "data" "secret" (randAlphaNum 32 | b64enc) $old | quote }}
{{- end }}
