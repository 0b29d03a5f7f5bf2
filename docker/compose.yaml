# The demo clusters. ./dev cluster runs this; docs/reference/containers.md has the steps by hand.
#
#   profile rdma            three shards, over the RDMA device that has the address RDMAKV_ADDRESS
#   profile tcp             the same ports and volumes over loopback, for a host with no such device
#   profile replicated      etcd, and one shard of a primary and two replicas, over that device
#   profile tcp-replicated  the same over loopback, with volumes of its own
#
# Soft-RoCE carries traffic only in the host's network namespace. So every container shares that,
# and each server has a port of its own.

x-container: &container
  image: ${RDMAKV_IMAGE:-rdmakv}
  network_mode: host
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-sizes: &sizes
  RDMAKV_MEMORY: 64M
  RDMAKV_LOG_SIZE: 16M

x-device: &device
  <<: *container
  devices: ["/dev/infiniband:/dev/infiniband"]
  # The arena, and the connections' buffers.
  ulimits:
    memlock: 268435456
  depends_on:
    secret: {condition: service_completed_successfully}

x-beyond-loopback: &beyond-loopback
  RDMAKV_BIND: ${RDMAKV_ADDRESS:-203.0.113.1}
  RDMAKV_SECRET_FILE: /secret/secret

x-rdma: &rdma
  <<: *device
  profiles: [rdma]
  environment:
    <<: [*sizes, *beyond-loopback]
    RDMAKV_SHARDS: >-
      ${RDMAKV_ADDRESS:-203.0.113.1}:7481,
      ${RDMAKV_ADDRESS:-203.0.113.1}:7482,
      ${RDMAKV_ADDRESS:-203.0.113.1}:7483
    RDMAKV_URL: rdma://${RDMAKV_ADDRESS:-203.0.113.1}:7481

x-tcp: &tcp
  <<: *container
  profiles: [tcp]
  environment:
    <<: *sizes
    RDMAKV_BIND: 127.0.0.1
    RDMAKV_SHARDS: 127.0.0.1:7481, 127.0.0.1:7482, 127.0.0.1:7483
    RDMAKV_URL: tcp://127.0.0.1:7481

x-member: &member
  RDMAKV_ETCD: http://127.0.0.1:7479
  RDMAKV_BACKLOG_SIZE: 16M

x-replicated: &replicated
  <<: *device
  profiles: [replicated]
  environment:
    <<: [*sizes, *beyond-loopback, *member]
    RDMAKV_CLUSTER_NAME: rdma
    RDMAKV_PEER_TRANSPORT: rdma
    RDMAKV_URL: "rdma://${RDMAKV_ADDRESS:-203.0.113.1}:7491,\
      ${RDMAKV_ADDRESS:-203.0.113.1}:7492,${RDMAKV_ADDRESS:-203.0.113.1}:7493"

x-tcp-replicated: &tcp-replicated
  <<: *container
  profiles: [tcp-replicated]
  environment:
    <<: [*sizes, *member]
    RDMAKV_BIND: 127.0.0.1
    RDMAKV_CLUSTER_NAME: tcp
    RDMAKV_PEER_TRANSPORT: tcp
    RDMAKV_URL: tcp://127.0.0.1:7491,127.0.0.1:7492,127.0.0.1:7493

services:
  # Makes a random secret once, for those that listen beyond loopback. It mounts the volume at
  # /data, which gives it to the image's user.
  secret:
    <<: *container
    profiles: [rdma, replicated]
    command: sh -c 'umask 077; test -s /data/secret || head -c 24 /dev/urandom | base64 >/data/secret'
    healthcheck: {disable: true}
    volumes: ["secret:/data"]

  shard1:
    <<: *rdma
    command: kvserver --port 7481
    volumes: ["data1:/data", "secret:/secret:ro"]
  shard2:
    <<: *rdma
    command: kvserver --port 7482
    volumes: ["data2:/data", "secret:/secret:ro"]
  shard3:
    <<: *rdma
    command: kvserver --port 7483
    volumes: ["data3:/data", "secret:/secret:ro"]
  demo:
    <<: *rdma
    command: demo
    healthcheck: {disable: true}
    volumes: ["secret:/secret:ro"]
    depends_on:
      shard1: {condition: service_healthy}
      shard2: {condition: service_healthy}
      shard3: {condition: service_healthy}

  tcp-shard1:
    <<: *tcp
    command: kvserver --port 7481
    volumes: ["data1:/data"]
  tcp-shard2:
    <<: *tcp
    command: kvserver --port 7482
    volumes: ["data2:/data"]
  tcp-shard3:
    <<: *tcp
    command: kvserver --port 7483
    volumes: ["data3:/data"]
  tcp-demo:
    <<: *tcp
    command: demo
    healthcheck: {disable: true}
    depends_on:
      tcp-shard1: {condition: service_healthy}
      tcp-shard2: {condition: service_healthy}
      tcp-shard3: {condition: service_healthy}

  # One member is enough to show a failover. A cluster that matters has three, on three machines.
  etcd:
    <<: *container
    image: rdmakv-etcd
    profiles: [replicated, tcp-replicated]
    command: >-
      etcd --listen-client-urls http://127.0.0.1:7479 --advertise-client-urls http://127.0.0.1:7479
      --listen-peer-urls http://127.0.0.1:7480 --auto-compaction-retention 1h
    volumes: ["etcd:/data"]

  member1:
    <<: *replicated
    command: kvserver --port 7491
    volumes: ["member1:/data", "secret:/secret:ro"]
  member2:
    <<: *replicated
    command: kvserver --port 7492
    volumes: ["member2:/data", "secret:/secret:ro"]
  member3:
    <<: *replicated
    command: kvserver --port 7493
    volumes: ["member3:/data", "secret:/secret:ro"]
  failover:
    <<: *replicated
    command: failover ${RDMAKV_LEASE_MS:-}
    healthcheck: {disable: true}
    volumes: ["secret:/secret:ro"]
    depends_on:
      etcd: {condition: service_started}
      member1: {condition: service_healthy}
      member2: {condition: service_healthy}
      member3: {condition: service_healthy}

  tcp-member1:
    <<: *tcp-replicated
    command: kvserver --port 7491
    volumes: ["tcp-member1:/data"]
  tcp-member2:
    <<: *tcp-replicated
    command: kvserver --port 7492
    volumes: ["tcp-member2:/data"]
  tcp-member3:
    <<: *tcp-replicated
    command: kvserver --port 7493
    volumes: ["tcp-member3:/data"]
  tcp-failover:
    <<: *tcp-replicated
    command: failover ${RDMAKV_LEASE_MS:-}
    healthcheck: {disable: true}
    depends_on:
      etcd: {condition: service_started}
      tcp-member1: {condition: service_healthy}
      tcp-member2: {condition: service_healthy}
      tcp-member3: {condition: service_healthy}

volumes:
  secret:
  data1:
  data2:
  data3:
  etcd:
  member1:
  member2:
  member3:
  tcp-member1:
  tcp-member2:
  tcp-member3:
