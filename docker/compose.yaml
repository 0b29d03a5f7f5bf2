# Three shards and a demo client. ./dev cluster runs this; docs/docker.md has the steps by hand.
#
#   profile rdma  over the RDMA device that has the address RDMAKV_ADDRESS
#   profile tcp   over loopback, for a host with no RDMA device and no rdma_rxe module
#
# Soft-RoCE carries traffic only in the host's network namespace. So every container shares that,
# and each server has a port of its own. Both profiles use the same ports and volumes.

x-container: &container
  image: ${RDMAKV_IMAGE:-rdmakv}
  network_mode: host
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-rdma: &rdma
  <<: *container
  profiles: [rdma]
  devices: ["/dev/infiniband:/dev/infiniband"]
  # The arena, and the connections' buffers.
  ulimits:
    memlock: 268435456
  environment:
    RDMAKV_BIND: ${RDMAKV_ADDRESS:-203.0.113.1}
    RDMAKV_INSECURE: "yes"
    RDMAKV_MEMORY: 64M
    RDMAKV_LOG_SIZE: 16M
    RDMAKV_SHARDS: >-
      ${RDMAKV_ADDRESS:-203.0.113.1}:7481,
      ${RDMAKV_ADDRESS:-203.0.113.1}:7482,
      ${RDMAKV_ADDRESS:-203.0.113.1}:7483
    RDMAKV_URL: rdma://${RDMAKV_ADDRESS:-203.0.113.1}:7481

x-tcp: &tcp
  <<: *container
  profiles: [tcp]
  environment:
    RDMAKV_BIND: 127.0.0.1
    RDMAKV_MEMORY: 64M
    RDMAKV_LOG_SIZE: 16M
    RDMAKV_SHARDS: 127.0.0.1:7481, 127.0.0.1:7482, 127.0.0.1:7483
    RDMAKV_URL: tcp://127.0.0.1:7481

services:
  shard1:
    <<: *rdma
    command: kvserver --port 7481
    volumes: ["data1:/data"]
  shard2:
    <<: *rdma
    command: kvserver --port 7482
    volumes: ["data2:/data"]
  shard3:
    <<: *rdma
    command: kvserver --port 7483
    volumes: ["data3:/data"]
  demo:
    <<: *rdma
    command: demo
    healthcheck: {disable: true}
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

volumes:
  data1:
  data2:
  data3:
