// Sends one frame many times into a veth, as a NIC would deliver it, and counts what comes back out.
//   flood OBJECT DEVICE COUNT <FRAME    prints {"perSecond": N}
// The peer works on this same CPU, so the rate is that of one core.
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// No more than the peer takes in one poll, so that none is lost on the way in.
#define BATCH 32

static void require(int holds, const char *what) {
    if (holds)
        return;
    perror(what);
    exit(1);
}

int main(int argc, char **argv) {
    require(argc == 4, "usage: flood OBJECT DEVICE COUNT <FRAME");
    char frame[128];
    const ssize_t length = read(STDIN_FILENO, frame, sizeof frame);
    const int ifindex = (int)if_nametoindex(argv[2]);
    struct bpf_object *object = bpf_object__open(argv[1]);
    require(length > 0 && ifindex && object && bpf_object__load(object) == 0, "load");
    require(bpf_program__attach_xdp(bpf_object__find_program_by_name(object, "sink"), ifindex) != NULL,
            "attach");

    struct xdp_md context = {.data_end = length, .ingress_ifindex = ifindex};
    LIBBPF_OPTS(bpf_test_run_opts, run, .data_in = frame, .data_size_in = length, .ctx_in = &context,
                .ctx_size_in = sizeof context, .repeat = (int)strtol(argv[3], NULL, 10),
                .flags = BPF_F_TEST_XDP_LIVE_FRAMES, .batch_size = BATCH);
    const int source = bpf_program__fd(bpf_object__find_program_by_name(object, "source"));
    require(bpf_prog_test_run_opts(source, &run) == 0, "run");

    // The run's own clock leaves out its setting up and taking down, which wait for the other CPUs.
    const double seconds = (double)run.duration * run.repeat / 1e9;
    const __u32 first = 0;
    __u64 received = 0;
    require(bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(object, ".bss"), &first, &received) == 0,
            "count");
    printf("{\"perSecond\": %.0f}\n", (double)received / seconds);
    return 0;
}
