{{- range $suffix := list "" "-pods" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rdmakv.name" $ }}{{ $suffix }}
  labels: {{- include "rdmakv.labels" $ | nindent 4 }}
spec:
  # RDMA goes round the kernel, and so cannot reach a virtual address.
  clusterIP: None
  {{- if $suffix }}
  # Members must find each other before they are ready.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "rdmakv.selector" $ | nindent 4 }}
  ports:
    - {name: native, port: {{ $.Values.ports.native }}}
    {{- with $.Values.ports.redis }}
    - {name: redis, port: {{ . }}}
    {{- end }}
{{- end }}
