// Counts TCP connections made one after the other. Each is opened, carries one byte and is reset.
//   connections serve PORT
//   connections ADDRESS PORT SECONDS    prints {"perSecond": N, "failed": N}
//   connections ADDRESS PORT SECONDS closing
//       the same, but each also carries a request, and ends with the server's FIN and the client's
//   connections ADDRESS PORT SECONDS requests
//       times one-byte round trips on one connection, and prints {"p50": MICROSECONDS, "p99": MICROSECONDS}
//   connections turns PORT SECONDS ADDRESS[,ADDRESS]... NETNS...
//       counts connections that the network namespaces make in turn, each to a random one of the addresses
//   connections answer PORT             echoes UDP
//   connections queries ADDRESS PORT FIRST_SOURCE_PORT COUNT
//       counts UDP queries and answers, each on a new socket with the next source port
#define _GNU_SOURCE
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static const struct timeval TIMEOUT = {.tv_sec = 2};
static const char PLEASE_CLOSE = 1;
static const double WARM_UP_SECONDS = 0.1;
static const char USAGE[] = "usage: connections serve|answer PORT\n"
                            "       connections ADDRESS PORT SECONDS [closing|requests]\n"
                            "       connections turns PORT SECONDS ADDRESS[,ADDRESS]... NETNS...\n"
                            "       connections queries ADDRESS PORT FIRST_SOURCE_PORT COUNT\n";

enum { MOST_HOSTS = 256, QUERY_BYTES = 64 };

static void fail(const char *what) {
    perror(what);
    exit(1);
}

static struct addrinfo *resolve(const char *address, const char *port) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    if (getaddrinfo(address, port, &hints, &found) != 0) {
        (void)fprintf(stderr, "%s port %s is not an IP address and a port number\n", address, port);
        exit(2);
    }
    return found;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void print_rate(long answered, long failed, double start) {
    printf("{\"perSecond\": %.0f, \"failed\": %ld}\n", (double)answered / (now() - start), failed);
}

static void serve(const char *port) {
    const struct addrinfo *any = resolve("::", port);
    const int listener = socket(any->ai_family, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, any->ai_addr, any->ai_addrlen) != 0 ||
        listen(listener, SOMAXCONN) != 0)
        fail("listen");
    for (;;) {
        char byte = 0;
        const int client = accept(listener, NULL, NULL);
        if (client < 0)
            continue;
        // No client closes first, or TIME_WAIT would use up its ports.
        setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &TIMEOUT, sizeof TIMEOUT);
        while (send(client, &byte, 1, MSG_NOSIGNAL) == 1 && recv(client, &byte, 1, 0) == 1 &&
               byte != PLEASE_CLOSE) {
        }
        close(client);
    }
}

static bool connect_once(const struct addrinfo *server, bool closing) {
    const struct linger reset = {.l_onoff = !closing};
    const int fd = socket(server->ai_family, SOCK_STREAM, 0);
    if (fd < 0)
        fail("socket");
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &TIMEOUT, sizeof TIMEOUT);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &TIMEOUT, sizeof TIMEOUT);
    char byte = 0;
    bool answered = connect(fd, server->ai_addr, server->ai_addrlen) == 0 && recv(fd, &byte, 1, 0) == 1;
    if (answered && closing)
        answered = send(fd, &PLEASE_CLOSE, 1, MSG_NOSIGNAL) == 1 && recv(fd, &byte, 1, 0) == 0;
    close(fd);
    return answered;
}

static void measure(const struct addrinfo *server, double seconds, bool closing) {
    const double start = now();
    long answered = 0;
    long failed = 0;
    do {
        if (connect_once(server, closing))
            answered++;
        else
            failed++;
    } while (now() - start < seconds);
    print_rate(answered, failed, start);
}

static void measure_turns(const char *port, double seconds, char *addresses, char **paths, int client_count) {
    const struct addrinfo *servers[MOST_HOSTS];
    int clients[MOST_HOSTS];
    int server_count = 0;
    while (addresses && server_count < MOST_HOSTS)
        servers[server_count++] = resolve(strsep(&addresses, ","), port);
    if (addresses || server_count == 0 || client_count > MOST_HOSTS) {
        (void)fprintf(stderr, "give 1 to %d addresses and namespaces\n", MOST_HOSTS);
        exit(2);
    }
    for (int index = 0; index < client_count; index++) {
        clients[index] = open(paths[index], O_RDONLY);
        if (clients[index] < 0)
            fail(paths[index]);
    }
    // Each client calls each server only rarely, so the node's caches for those pairs need time to warm up.
    const double start = now() + WARM_UP_SECONDS;
    long answered = 0;
    long failed = 0;
    for (int turn = 0; now() - start < seconds; turn++) {
        if (setns(clients[turn % client_count], CLONE_NEWNET) != 0)
            fail("setns");
        if (!connect_once(servers[random() % server_count], false))
            failed++;
        else if (now() > start)
            answered++;
    }
    print_rate(answered, failed, start);
}

static void answer(const char *port) {
    const struct addrinfo *any = resolve("::", port);
    const int fd = socket(any->ai_family, SOCK_DGRAM, 0);
    if (fd < 0 || bind(fd, any->ai_addr, any->ai_addrlen) != 0)
        fail("bind");
    for (;;) {
        char query[QUERY_BYTES];
        struct sockaddr_storage client;
        socklen_t size = sizeof client;
        const ssize_t length = recvfrom(fd, query, sizeof query, 0, (struct sockaddr *)&client, &size);
        if (length >= 0)
            sendto(fd, query, length, 0, (struct sockaddr *)&client, size);
    }
}

static bool query_once(const struct addrinfo *server, long source_port) {
    // Both families keep the port at the same offset, and all zeros is the wildcard address of each.
    const struct sockaddr_in6 source = {.sin6_family = server->ai_family, .sin6_port = htons(source_port)};
    const int fd = socket(server->ai_family, SOCK_DGRAM, 0);
    if (fd < 0 || bind(fd, (const struct sockaddr *)&source, server->ai_addrlen) != 0)
        fail("bind");
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &TIMEOUT, sizeof TIMEOUT);
    char query[QUERY_BYTES] = {0};
    const bool answered = connect(fd, server->ai_addr, server->ai_addrlen) == 0 &&
                          send(fd, query, sizeof query, 0) == QUERY_BYTES &&
                          recv(fd, query, sizeof query, 0) == QUERY_BYTES;
    close(fd);
    return answered;
}

// Stops at the first failure, since each can take two seconds.
static void measure_queries(const struct addrinfo *server, long first_port, long count) {
    const double start = now();
    long answered = 0;
    while (answered < count && query_once(server, first_port + answered))
        answered++;
    print_rate(answered, answered < count, start);
}

static int compare(const void *left, const void *right) {
    const double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void time_requests(const struct addrinfo *server, double seconds) {
    enum { MOST_REQUESTS = 1 << 20 };
    static double durations[MOST_REQUESTS];
    const int fd = socket(server->ai_family, SOCK_STREAM, 0);
    char byte = 0;
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &TIMEOUT, sizeof TIMEOUT) != 0 ||
        connect(fd, server->ai_addr, server->ai_addrlen) != 0 || recv(fd, &byte, 1, 0) != 1)
        fail("connect");
    const double start = now();
    double sent = start;
    size_t count = 0;
    do {
        if (send(fd, &byte, 1, MSG_NOSIGNAL) != 1 || recv(fd, &byte, 1, 0) != 1)
            fail("request");
        const double answered = now();
        durations[count++] = (answered - sent) * 1e6;
        sent = answered;
    } while (sent - start < seconds && count < MOST_REQUESTS);
    qsort(durations, count, sizeof *durations, compare);
    printf("{\"p50\": %.2f, \"p99\": %.2f}\n", durations[count / 2], durations[count * 99 / 100]);
}

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[1], "serve") == 0)
        serve(argv[2]);
    if (argc == 3 && strcmp(argv[1], "answer") == 0)
        answer(argv[2]);
    if (argc >= 6 && strcmp(argv[1], "turns") == 0) {
        measure_turns(argv[2], strtod(argv[3], NULL), argv[4], argv + 5, argc - 5);
        return 0;
    }
    if (argc == 6 && strcmp(argv[1], "queries") == 0) {
        measure_queries(resolve(argv[2], argv[3]), strtol(argv[4], NULL, 10), strtol(argv[5], NULL, 10));
        return 0;
    }
    if (argc == 5 && strcmp(argv[4], "requests") == 0) {
        time_requests(resolve(argv[1], argv[2]), strtod(argv[3], NULL));
        return 0;
    }
    const bool closing = argc == 5 && strcmp(argv[4], "closing") == 0;
    if (argc != 4 && !closing) {
        (void)fputs(USAGE, stderr);
        return 2;
    }
    measure(resolve(argv[1], argv[2]), strtod(argv[3], NULL), closing);
    return 0;
}
