// Sends one frame many times out of a veth, and counts the UDP that arrives at a device.
//   flood OBJECT FROM_DEVICE TO_DEVICE COUNT <FRAME    prints {"perSecond": N}
// All the forwarding between the two devices runs on the sender's CPU, so the rate is that of one core.
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static void require(int holds, const char *what) {
    if (holds)
        return;
    perror(what);
    exit(1);
}

static int open_sender(const char *device) {
    const struct sockaddr_ll address = {.sll_family = AF_PACKET, .sll_ifindex = (int)if_nametoindex(device)};
    const int on = 1;
    const int fd = socket(AF_PACKET, SOCK_RAW, 0);
    require(fd >= 0 && bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 &&
                setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &on, sizeof on) == 0,
            "socket");
    return fd;
}

int main(int argc, char **argv) {
    require(argc == 5, "usage: flood OBJECT FROM_DEVICE TO_DEVICE COUNT <FRAME");
    char frame[128];
    const ssize_t length = read(STDIN_FILENO, frame, sizeof frame);
    struct bpf_object *object = bpf_object__open(argv[1]);
    require(length > 0 && object && bpf_object__load(object) == 0, "load");
    const struct bpf_program *sink = bpf_object__find_program_by_name(object, "sink");
    require(bpf_program__attach_xdp(sink, (int)if_nametoindex(argv[3])) != NULL, "attach");
    const int fd = open_sender(argv[2]);

    struct timespec start;
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long left = strtol(argv[4], NULL, 10); left > 0; left--)
        send(fd, frame, length, 0);
    clock_gettime(CLOCK_MONOTONIC, &end);

    const double seconds = (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9;
    const __u32 first = 0;
    __u64 received = 0;
    require(bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(object, ".bss"), &first, &received) == 0,
            "count");
    printf("{\"perSecond\": %.0f}\n", (double)received / seconds);
    return 0;
}
