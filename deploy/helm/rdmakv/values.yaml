# docs/reference/containers.md explains these.

image:
  # Build it from docker/Dockerfile, and push it to a registry of your own. There is no default.
  repository: ""
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# There are shards * (1 + replicas) pods. Replicas need etcd.
shards: 1
replicas: 0

etcd:
  urls: [] # of an etcd that you run, and not the one of Kubernetes itself
  user: ""
  passwordSecret: "" # a Secret with the key "password"
  tlsSecret: "" # a Secret with ca.crt, tls.crt and tls.key

# Each server's arena, which RDMA locks. The container asks for memoryLimit, which must also hold
# the log and the connections; the server refuses to start if it cannot.
memory: 1Gi
memoryLimit: 2Gi
cpu: 1

durability: sync # or async, or none, which needs no volume
storage:
  size: 20Gi
  className: "" # the cluster's default

rdma:
  # The resource of your device plugin, such as rdma/hca_shared_devices_a. With it, the server is
  # also allowed to lock memory. Without, it serves TCP alone.
  resource: ""
  count: 1

hostNetwork: false
clusterDomain: cluster.local
bind: 0.0.0.0
# With etcd: the host at which others reach a pod, if not by its name in the cluster's DNS. It may
# use $(POD_NAME), $(POD_IP) and $(NODE_NAME).
advertise: ""

ports:
  native: 7477
  redis: 6379 # 0 for none
  metrics: 9477

auth:
  # A Secret with the key "secret". By default the chart makes one, and keeps it through upgrades.
  existingSecret: ""
  readOnly: false # whether that Secret also has the key "read-only-secret"

tls:
  existingSecret: "" # with tls.crt, tls.key and ca.crt, as cert-manager makes them
  clientCertificates: false
  serverName: ""

# Any other settings of kvserver, such as {disk-budget: 15G, threads: 4}.
settings: {}

monitoring:
  podMonitor: false # these two need the Prometheus operator
  rules: false
  dashboard: false # a ConfigMap, for Grafana's sidecar
  labels: {} # by which your Prometheus selects the first two

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {} # by default, pods prefer different nodes
priorityClassName: ""
terminationGracePeriodSeconds: 300 # the last checkpoint must fit
