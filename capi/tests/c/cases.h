/* What the C cases share. With ON_KERNEL_TCP, each call is its libc namesake. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rsocket.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef ON_KERNEL_TCP
#define raccept accept
#define rbind bind
#define rclose close
#define rconnect connect
#define repoll_create epoll_create1
#define repoll_ctl epoll_ctl
#define repoll_wait epoll_wait
#define rfcntl fcntl
#define rgetpeername getpeername
#define rgetsockname getsockname
#define rgetsockopt getsockopt
#define rlisten listen
#define rpoll poll
#define rread read
#define rreadv readv
#define rrecv recv
#define rrecvfrom recvfrom
#define rrecvmsg recvmsg
#define rselect select
#define rsend send
#define rsendmsg sendmsg
#define rsendto sendto
#define rsetsockopt setsockopt
#define rshutdown shutdown
#define rsocket socket
#define rwrite write
#define rwritev writev
#endif

#define PATIENCE_MS 60000
#define UNTOUCHED EDOM

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not so: %s (%m)\n", __FILE__, __LINE__, #condition);           \
            fflush(stdout);                                                                        \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

#define FAILS(call, error) CHECK((errno = 0, (long)(call) == -1 && errno == (error)))

/* Adds a line to the transcript, which also shows an errno that a success has changed. */
#define SHOW(call) (errno = UNTOUCHED, show(#call, (long)(call)))

static inline long show(const char *call, long result) {
    printf("%s = %ld %s\n", call, result, errno == UNTOUCHED ? "" : strerrorname_np(errno));
    return result;
}

/* The compiler cannot see that it is null. */
static void *volatile nothing __attribute__((unused));

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t length;
};

static inline struct address address_of(const char *host, in_port_t port) {
    struct address at = {.v4 = {.sin_family = AF_INET, .sin_port = port}, .length = sizeof at.v4};
    if (strchr(host, ':')) {
        at.any.sa_family = AF_INET6;
        at.length = sizeof at.v6;
        CHECK(inet_pton(AF_INET6, host, &at.v6.sin6_addr) == 1);
    } else {
        CHECK(inet_pton(AF_INET, host, &at.v4.sin_addr) == 1);
    }
    return at;
}

/* The test names a card's address, if there is one. */
static inline const char *own_host(void) {
    return getenv("CASE_ADDRESS") ? getenv("CASE_ADDRESS") : "127.0.0.1";
}

static inline struct address name_of(int fd) {
    struct address at = {.length = sizeof at.v6};
    CHECK(rgetsockname(fd, &at.any, &at.length) == 0);
    return at;
}

static inline int new_socket(int flags) {
    int fd = rsocket(AF_INET, SOCK_STREAM | flags, 0);
    CHECK(fd >= 0);
    return fd;
}

static inline int bound(int fd) {
    struct address at = address_of(own_host(), 0);
    CHECK(rbind(fd, &at.any, at.length) == 0);
    return fd;
}

static inline int listening(int fd) {
    CHECK(rlisten(bound(fd), 8) == 0);
    return fd;
}

static inline int call_on(int fd, int listener) {
    struct address at = name_of(listener);
    return rconnect(fd, &at.any, at.length);
}

struct pair {
    int client, server;
};

static inline struct pair join(int client, int listener) {
    CHECK(call_on(client, listener) == 0);
    struct pair pair = {client, raccept(listener, NULL, NULL)};
    CHECK(pair.server >= 0 && rclose(listener) == 0);
    return pair;
}

static inline struct pair new_pair(void) {
    return join(new_socket(0), listening(new_socket(0)));
}

static inline int set_number(int fd, int level, int name, int value) {
    return rsetsockopt(fd, level, name, &value, sizeof value);
}

static inline int number(int fd, int level, int name) {
    int value;
    socklen_t length = sizeof value;
    return rgetsockopt(fd, level, name, &value, &length) ? -1 : value;
}

/* Waits for one of `events`, and returns all that the socket then has. */
static inline int await(int fd, short events) {
    struct pollfd entry = {fd, events, 0};
    CHECK(rpoll(&entry, 1, PATIENCE_MS) == 1);
    return entry.revents;
}

static inline int events_now(int fd) {
    struct pollfd entry = {fd, POLLIN | POLLOUT | POLLPRI | POLLRDHUP, 0};
    return rpoll(&entry, 1, 0) < 0 ? -1 : entry.revents;
}

static inline long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static inline unsigned char *pattern(size_t count) {
    unsigned char *bytes = malloc(count);
    for (size_t at = 0; at < count; at++)
        bytes[at] = at % 251 + 1;
    return bytes;
}

/* Runs `work` on a descriptor in another thread. */
static inline pthread_t start(long (*work)(long), long fd) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, (void *(*)(void *))(void (*)(void))work, (void *)fd) == 0);
    return thread;
}

static inline long finish(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

struct named_case {
    const char *name;
    void (*run)(void);
};

#define CASE(name) {#name, name}

/* Runs the cases that the arguments name, or all of them. */
#define MAIN(...)                                                                                  \
    int main(int count, char **words) {                                                            \
        struct named_case cases[] = {__VA_ARGS__};                                                 \
        int ran = 0;                                                                               \
        setvbuf(stdout, NULL, _IOLBF, 0);                                                          \
        for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {                    \
            int is_chosen = count == 1;                                                            \
            for (int word = 1; word < count; word++)                                               \
                is_chosen |= !strcmp(words[word], cases[index].name);                              \
            if (is_chosen) {                                                                       \
                printf("== %s\n", cases[index].name);                                              \
                cases[index].run();                                                                \
                ran++;                                                                             \
            }                                                                                      \
        }                                                                                          \
        CHECK(ran > 0 && ran >= count - 1);                                                        \
    }
