apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rdmakv.name" . }}
  labels: {{- include "rdmakv.labels" . | nindent 4 }}
spec:
  # A replica is ready only once it is in sync, so a drain waits for that before it takes the next.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "rdmakv.selector" . | nindent 6 }}
