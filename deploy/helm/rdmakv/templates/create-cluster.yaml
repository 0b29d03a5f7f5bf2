{{- if .Values.etcd.urls }}
{{- $secrets := pick (include "rdmakv.secrets" . | fromYaml) "auth" "tls" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "rdmakv.name" . }}-create
  labels: {{- include "rdmakv.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  activeDeadlineSeconds: 1800
  template:
    spec:
      {{- include "rdmakv.pod" . | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: create
          image: {{ include "rdmakv.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -c
            # A cluster may be there already, on the volumes of an earlier release.
            - |
              while :; do
                  status=$(kvctl cluster status --json | tr -d ' \n')
                  case $status in *'"shards":[{'*) exit 0 ;; esac
                  spares=$(echo "$status" | grep -o '"state":"spare"' | wc -l)
                  echo "$spares of {{ include "rdmakv.pods" . }} servers have registered"
                  [ "$spares" -lt {{ include "rdmakv.pods" . }} ] || exec kvctl cluster create --replicas {{ .Values.replicas }}
                  sleep 2
              done
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: RDMAKV_URL, value: {{ include "rdmakv.url" . | replace "rkv://" "tcp://" | quote }}}
            {{- range $name, $value := include "rdmakv.credentials" . | fromYaml }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/rdmakv/{{ $folder }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $folder, $name := $secrets }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $name }}, defaultMode: 288}} # 0440
        {{- end }}
{{- end }}
