"""power_cut_cluster.py SEED: one boot of a guest that holds a whole cluster, for cut_power.py.

It starts etcd and four servers in a seeded order, and relays the host's calls.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

from harness import Cluster, Etcd, Member, Network, program, rdma_address
from harness.etcd import EtcdMember

FOLDER = Path("/scratch/cluster")


def main(chance: random.Random) -> None:
    is_new = not FOLDER.exists()
    network = Network(rdma_address())
    etcd = Etcd(FOLDER, network=network, ports=[2379, 2380])
    cluster = Cluster(FOLDER, etcd, memory="8M")
    everyone: list[Member | EtcdMember] = [*etcd.members]
    everyone += [cluster.add_member(start=False, port=7477 + number) for number in range(4)]
    chance.shuffle(everyone)
    try:
        for each in everyone:
            if isinstance(each, Member) and not is_new:
                each.machine.run(program("kvserver"), "--check", "--data-dir", each.data_dir)
            each.start()
            time.sleep(chance.choice([0, 0, 2]))
        if is_new:
            etcd.start()
            cluster.create(replicas=1, lease_ms=3000)
        cluster.settle()
        if is_new:
            os.sync()  # the harness's own folders
        urls = [cluster.url(transport) for transport in ("local", "rdma", "tcp")]
        subprocess.run([program("call_relay"), *urls, *urls], check=True)
        cluster.stop()
    except BaseException:
        print(cluster.logs(1000), file=sys.stderr)
        raise


if __name__ == "__main__":
    main(random.Random(int(sys.argv[1])))
