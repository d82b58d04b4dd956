// Counts TCP connections made one after the other. Each is opened, carries one byte and is reset.
//   connections serve PORT
//   connections ADDRESS PORT SECONDS    prints {"perSecond": N, "failed": N}
//   connections ADDRESS PORT SECONDS closing
//       the same, but each also carries a request, and ends with the server's FIN and the client's
//   connections ADDRESS PORT SECONDS requests
//       times one-byte round trips on one connection, and prints {"p50": MICROSECONDS, "p99": MICROSECONDS}
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static const struct timeval PATIENCE = {.tv_sec = 2};
static const char PLEASE_CLOSE = 1;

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
        setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &PATIENCE, sizeof PATIENCE);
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
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &PATIENCE, sizeof PATIENCE);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &PATIENCE, sizeof PATIENCE);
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
    printf("{\"perSecond\": %.0f, \"failed\": %ld}\n", (double)answered / (now() - start), failed);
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
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &PATIENCE, sizeof PATIENCE) != 0 ||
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
    if (argc == 5 && strcmp(argv[4], "requests") == 0) {
        time_requests(resolve(argv[1], argv[2]), strtod(argv[3], NULL));
        return 0;
    }
    const bool closing = argc == 5 && strcmp(argv[4], "closing") == 0;
    if (argc != 4 && !closing) {
        (void)fputs("usage: connections serve PORT | connections ADDRESS PORT SECONDS [closing|requests]\n",
                    stderr);
        return 2;
    }
    measure(resolve(argv[1], argv[2]), strtod(argv[3], NULL), closing);
    return 0;
}
