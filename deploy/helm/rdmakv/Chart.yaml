apiVersion: v2
name: rdmakv
description: Key-value storage for RDMA networks
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
