# Denies io_uring with EPERM, as the default profile does from Docker 25 on.
x-denied: &denied
  security_opt: ["seccomp:${RDMAKV_SECCOMP}"]

services:
  shard1: *denied
  shard2: *denied
  shard3: *denied
  demo: *denied
