/* How etcd is reached. */
#ifndef RKV_SERVER_CLUSTER_ETCD_OPTIONS_H
#define RKV_SERVER_CLUSTER_ETCD_OPTIONS_H

#define RKV_ETCD_IS_FULL                                                                           \
    "it is out of space; run `etcdctl compact REVISION`, `defrag` and `alarm disarm`"

/* Empty strings for what is not used. They outlive whatever is opened with them. */
struct rkv_registry_options {
    const char *endpoints; /* URLs, with commas between */
    const char *name;      /* of the cluster; its keys begin with /rdmakv/NAME/ */
    const char *ca_file, *cert_file, *key_file;
    const char *user, *password_file;
};

#endif
