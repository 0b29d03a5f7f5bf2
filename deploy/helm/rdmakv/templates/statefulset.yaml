{{- include "rdmakv.check" . }}
{{- $variables := include "rdmakv.variables" . | fromYaml }}
{{- range $name, $value := .Values.settings }}
{{- $variable := print "RDMAKV_" ($name | upper | replace "-" "_") }}
{{- if hasKey $variables $variable }}
{{- fail (print "settings." $name " is set by the chart's own values") }}
{{- end }}
{{- /* A number from a file is a float, which would be printed with an exponent. */}}
{{- $_ := set $variables $variable (kindIs "float64" $value | ternary (int64 $value) $value) }}
{{- end }}
{{- $secrets := include "rdmakv.secrets" . | fromYaml }}
{{- $durable := ne .Values.durability "none" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "rdmakv.name" . }}
  labels: {{- include "rdmakv.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "rdmakv.name" . }}-pods
  replicas: {{ include "rdmakv.pods" . }}
  # A member may not be ready until others run. An update still takes one pod at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "rdmakv.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rdmakv.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "rdmakv.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "rdmakv.selector" . | nindent 20 }}
        {{- end }}
      containers:
        - name: kvserver
          image: {{ include "rdmakv.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if .Values.rdma.resource }}
          # Kubernetes sets no ulimit, and a user who is not root keeps no added capability. This
          # program of the image passes it on.
          command: [setpriv-ipc-lock, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, kvserver]
          {{- else }}
          command: [kvserver]
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.rdma.resource }}
              add: [IPC_LOCK]
              {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- range $name, $value := $variables }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: native, containerPort: {{ .Values.ports.native }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
            {{- with .Values.ports.redis }}
            - {name: redis, containerPort: {{ . }}}
            {{- end }}
          # /healthz answers during a recovery, however long, so this waits only for the port.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: {{ quote .Values.cpu }}
              memory: {{ .Values.memoryLimit }}
            # None on processors, since a server that is throttled misses its leases.
            limits:
              memory: {{ .Values.memoryLimit }}
              {{- with .Values.rdma.resource }}
              {{ quote . }}: {{ $.Values.rdma.count }}
              {{- end }}
          volumeMounts:
            - {name: run, mountPath: /run/rdmakv}
            {{- if $durable }}
            - {name: data, mountPath: /data}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/rdmakv/{{ $folder }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: run, emptyDir: {}}
        {{- range $folder, $name := $secrets }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $name }}, defaultMode: 288}} # 0440
        {{- end }}
  {{- if $durable }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.storage.size }}
  {{- end }}
