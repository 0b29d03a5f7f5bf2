/* The doctor's findings, and the fix for each. */
#include <stdarg.h>

#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define TEXT_BYTES 1024
#define IN_UNIT "`systemctl edit rdmakv`, and under [Service]: "
#define ON_HOST "run the shell's fix on the host, and give the container --network host"

static const char *const places[] = {"shell", "systemd", "Docker"};

/* "{}" stands for the subject. */
static const char *const fixes[][RKV_COUNT(places)] = {
    [RKV_FIX_MODULE] =
        {"sudo modprobe -a ib_uverbs rdma_ucm",
         "printf 'ib_uverbs\\nrdma_ucm\\n' | sudo tee /etc/modules-load.d/rdmakv.conf && sudo "
         "systemctl restart systemd-modules-load",
         "run the shell's fix on the host; where its kernel lacks them (Docker Desktop, WSL2), use "
         "tcp://"},
    [RKV_FIX_DEVICE] = {"load the adapter's driver, or for soft-RoCE: sudo modprobe rdma_rxe && "
                        "sudo rdma link add rxe0 type rxe netdev {}",
                        IN_UNIT "ExecStartPre=-+rdma link add rxe0 type rxe netdev {}",
                        "run the shell's fix on the host, and give the container --device "
                        "/dev/infiniband --network host"},
    [RKV_FIX_NODE] = {"sudo udevadm trigger --action=add -s infiniband_verbs -s misc",
                      IN_UNIT "PrivateDevices=no, DeviceAllow=char-infiniband_verbs rw and "
                              "DeviceAllow=/dev/infiniband/rdma_cm rw",
                      "docker run --device /dev/infiniband (Compose: devices: [/dev/infiniband])"},
    [RKV_FIX_PERMISSION] =
        {"sudo chmod 666 {} (the package rdma-core has udev rules that keep it so)",
         IN_UNIT "DeviceAllow={} rw",
         "docker run --device /dev/infiniband; a volume (-v) does not grant access"},
    [RKV_FIX_PROVIDER] =
        {"sudo apt-get install ibverbs-providers (Fedora and RHEL: libibverbs)",
         "the same, and then: sudo systemctl restart rdmakv",
         "in the Dockerfile: RUN apt-get update && apt-get install -y ibverbs-providers"},
    [RKV_FIX_PORT] =
        {"sudo ip link set {} up; if it stays down, check the cable, and on InfiniBand the subnet "
         "manager",
         "sudo networkctl up {}, with ActivationPolicy=up under [Link] in its .network file",
         ON_HOST},
    [RKV_FIX_ADDRESS] = {"sudo ip address add ADDRESS/PREFIX dev {}",
                         "Address=ADDRESS/PREFIX under [Network] in the .network file of {}, and "
                         "then: sudo networkctl reload",
                         ON_HOST},
    [RKV_FIX_ROUTE] = {"use the server's address on the RDMA network, or: sudo ip route add {} dev "
                       "RDMA_INTERFACE",
                       "Destination={} under [Route] in the RDMA interface's .network file, and "
                       "then: sudo networkctl reload",
                       ON_HOST},
    [RKV_FIX_SMALL_MTU] =
        {"sudo ip link set {} mtu 4200, if every host and switch on the path gets the same",
         "MTUBytes=4200 under [Link] in the .network file of {}, and then: sudo networkctl reload",
         ON_HOST},
    [RKV_FIX_PATH_MTU] = {"give both hosts, their routes and every switch one MTU; until then, on "
                          "both: sudo ip link set {} mtu 1500",
                          "the same MTUBytes= under [Link] in the .network file of {} on both "
                          "hosts, and then: sudo networkctl reload",
                          ON_HOST},
    [RKV_FIX_MEMLOCK] =
        {"sudo prlimit --pid $$ --memlock=unlimited; for later logins: echo \"$USER - memlock "
         "unlimited\" | sudo tee /etc/security/limits.d/rdmakv.conf",
         IN_UNIT "LimitMEMLOCK=infinity",
         "docker run --ulimit memlock=-1 (Compose: ulimits: {memlock: -1})"},
    [RKV_FIX_NAMESPACE] = {"run it in the host's: sudo nsenter --net=/proc/1/ns/net COMMAND",
                           IN_UNIT "PrivateNetwork=no, and no NetworkNamespacePath",
                           "docker run --network host (Compose: network_mode: host)"},
    [RKV_FIX_IO_URING] =
        {"sudo sysctl kernel.io_uring_disabled=0 (Linux 6.6 and later)",
         IN_UNIT
         "SystemCallFilter=io_uring_setup io_uring_enter io_uring_register, if it has a filter",
         "docker run --security-opt seccomp=FILE, with Docker's default profile plus "
         "io_uring_setup, io_uring_enter and io_uring_register"},
    [RKV_FIX_SERVER] = {"on the server, run `kvctl doctor`, check the port, and start: kvserver "
                        "--bind {} --insecure (or, safer, --secret-file FILE)",
                        "on the server, put bind = {} and a secret-file (or insecure = yes) in "
                        "/etc/rdmakv/kvserver.conf, and then: sudo systemctl restart rdmakv",
                        "give the server's container --network host --device /dev/infiniband "
                        "--ulimit memlock=-1 -e RDMAKV_BIND={} -e RDMAKV_INSECURE=yes"},
    [RKV_FIX_LOCAL_SERVER] =
        {"start kvserver, whose log gives its addresses",
         "sudo systemctl start rdmakv; for its socket: sudo adduser \"$USER\" rdmakv, and log in "
         "again",
         "give both containers --network host, or a volume that holds the socket"},
    [RKV_FIX_FABRIC] = {"let UDP port 4791 through on both hosts: sudo iptables -I INPUT -i {} -p "
                        "udp --dport 4791 -j ACCEPT",
                        "with firewalld: sudo firewall-cmd --permanent --add-port=4791/udp && sudo "
                        "firewall-cmd --reload",
                        ON_HOST},
};

static void print(struct rkv_doctor *doctor, const char *tag, const char *name, const char *text)
{
    if (doctor->ctl->line_mode) {
        struct rkv_bytes fields[] = {rkv_text_bytes(tag), rkv_text_bytes(name),
                                     rkv_text_bytes(text)};
        rkv_ctl_item(doctor->ctl, fields, RKV_COUNT(fields));
        return;
    }
    (void)printf("%-5s %-10s ", tag, name);
    rkv_prose_print(stdout, text);
    (void)putchar('\n');
    (void)fflush(stdout); /* the next check may wait for its timeout */
}

void rkv_doctor_say(struct rkv_doctor *doctor, enum rkv_verdict verdict, const char *check,
                    const char *format, ...)
{
    static const char *const tags[] = {"ok", "skip", "warn", "FAIL"};
    char text[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(text, sizeof text, format, arguments) < 0)
        text[0] = '\0';
    va_end(arguments);
    doctor->failures += verdict == RKV_FAILED;
    print(doctor, tags[verdict], check, text);
}

void rkv_doctor_prescribe(struct rkv_doctor *doctor, enum rkv_fix fix, const char *subject)
{
    for (size_t place = 0; place < RKV_COUNT(places); place++) {
        char text[TEXT_BYTES];
        size_t used = 0;
        const char *rest = fixes[fix][place];
        for (const char *mark; (mark = strstr(rest, "{}")); rest = mark + 2)
            used += rkv_format(text + used, sizeof text - used, "%.*s%s", (int)(mark - rest), rest,
                               subject);
        rkv_format(text + used, sizeof text - used, "%s", rest);
        print(doctor, doctor->ctl->line_mode ? "fix" : "  fix", places[place], text);
    }
}
