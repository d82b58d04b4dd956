// Runs frames through loaded tc programs with BPF_PROG_TEST_RUN. A call from JavaScript costs several times
// as much as the run itself, and filling a flow table takes most of a million runs.
//   run-frames PROGRAM_ID...    reads struct record from standard input until it ends
#include <bpf/bpf.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_PROGRAMS = 4 };

// memory.js writes these.
struct record {
    __u32 ifindex;
    __u16 program; // An index into the arguments.
    __u16 length;
    __u8 frame[64];
};

static int fail(const char *what) {
    perror(what);
    return 1;
}

int main(int argc, char **argv) {
    int programs[MAX_PROGRAMS];
    for (int index = 0; index < argc - 1 && index < MAX_PROGRAMS; index++) {
        programs[index] = bpf_prog_get_fd_by_id(strtoul(argv[index + 1], NULL, 10));
        if (programs[index] < 0)
            return fail("cannot open a program");
    }
    struct record record;
    while (fread(&record, sizeof(record), 1, stdin) == 1) {
        struct __sk_buff context = {.ifindex = record.ifindex};
        LIBBPF_OPTS(bpf_test_run_opts, run, .data_in = record.frame, .data_size_in = record.length,
                    .ctx_in = &context, .ctx_size_in = sizeof(context));
        if (bpf_prog_test_run_opts(programs[record.program], &run) != 0)
            return fail("cannot run a program");
    }
    return 0;
}
