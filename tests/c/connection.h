/* The `main` of each file of C scenarios, with a connected pair and proofs of its lane. See ../README.md. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "scenario_list.h"
#include "tcp_counts.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

/* On one host, a new connection upgrades within this many. */
enum { PROMISED_ROUND_TRIPS = 64 };
enum { WARM_UP_ROUND_TRIPS = 200, PROOF_ROUND_TRIPS = 50, QUIET_MICROSECONDS = 50000 };
enum { TIMEOUT_SECONDS = 20 };

static int client, server, epoll_set;

static void fail(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s does not hold (errno: %s)\n", line, condition, strerror(errno));
    _exit(1);
}

/* The address of the RDMA NIC that connections are made on, or null for loopback. */
static const char *nic_address(void)
{
    return getenv("SCENARIO_ADDRESS");
}

static int open_listener(struct sockaddr_in *address)
{
    socklen_t length = sizeof *address;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    *address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    REQUIRE(!nic_address() || inet_pton(AF_INET, nic_address(), &address->sin_addr) == 1);
    REQUIRE(bind(listener, address, length) == 0 && listen(listener, 1) == 0);
    REQUIRE(getsockname(listener, address, &length) == 0);
    return listener;
}

static int dial(const struct sockaddr_in *address)
{
    int dialled = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(connect(dialled, address, sizeof *address) == 0);
    return dialled;
}

static void connect_pair(void)
{
    struct sockaddr_in address;
    int listener = open_listener(&address);
    client = dial(&address);
    REQUIRE((server = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
    epoll_set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event interest = { .events = EPOLLIN };
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, server, &interest) == 0);
}

static void pass_byte(int from, int to, char sent)
{
    char received;
    REQUIRE(write(from, &sent, 1) == 1 && read(to, &received, 1) == 1 && received == sent);
}

static unsigned long long tcp_bytes(int socket)
{
    struct tcp_counts counts = tcp_counts(socket);
    REQUIRE(!has_native_sockets() || counts.written + counts.received == 0);
    return counts.written + counts.received;
}

/* Returns how many bytes the client has exchanged over TCP by the end. */
static inline unsigned long long round_trips(int count)
{
    for (int trip = 0; trip < count; trip++) {
        pass_byte(client, server, (char)trip);
        pass_byte(server, client, (char)~trip);
    }
    return tcp_bytes(client);
}

static unsigned long long added_to_tcp(int socket, void (*round_trip)(void), int count)
{
    unsigned long long before = tcp_bytes(socket);
    while (count-- > 0)
        round_trip();
    return tcp_bytes(socket) - before;
}

static void prove_ring_within(int seconds, int socket, void (*round_trip)(void))
{
    time_t deadline = time(NULL) + seconds;
    unsigned long long added;
    added_to_tcp(socket, round_trip, PROMISED_ROUND_TRIPS);
    while ((added = added_to_tcp(socket, round_trip, PROOF_ROUND_TRIPS)) && is_preloaded() && time(NULL) < deadline)
        usleep(1000);
    REQUIRE(added == (is_preloaded() ? 0 : 2 * PROOF_ROUND_TRIPS));
    puts("lane proved: Ring");
}

/*
 * Each round trip passes one byte each way through `socket`. An upgrade through a NIC, or after a
 * fork, takes time as well as calls, so their number varies: the far end must not count them.
 */
static inline void prove_ring_by(int socket, void (*round_trip)(void))
{
    prove_ring_within(TIMEOUT_SECONDS, socket, round_trip);
}

static void one_round_trip(void)
{
    static char trip;
    pass_byte(client, server, ++trip);
    pass_byte(server, client, (char)~trip);
}

static inline void prove_ring(void)
{
    prove_ring_by(client, one_round_trip);
}

/* For a new pair, which on one host must upgrade within the promised round trips. */
static inline void prove_prompt_upgrade(void)
{
    prove_ring_within(nic_address() ? TIMEOUT_SECONDS : 0, client, one_round_trip);
}

/* Makes enough calls, for long enough, that the connection would have upgraded if it could. */
static inline void prove_tcp_by(int socket, void (*round_trip)(void))
{
    for (int round = 0; round < 3; round++) {
        REQUIRE(added_to_tcp(socket, round_trip, WARM_UP_ROUND_TRIPS) == (has_native_sockets() ? 0 : 2 * WARM_UP_ROUND_TRIPS));
        usleep(3000);
    }
    puts("lane proved: Tcp");
}

/* For a pair of which a new program may have inherited an end. */
static inline void prove_tcp(void)
{
    prove_tcp_by(client, one_round_trip);
}

/* Each scenario starts with the pair on the ring, unless STARTS_ON_TCP is set. */
int main(int count, char **arguments)
{
    const struct scenario *scenario = count == 2 ? find_scenario(arguments[1]) : NULL;
    REQUIRE(scenario);
    setvbuf(stdout, NULL, _IOLBF, 0);
    connect_pair();
    if (getenv("STARTS_ON_TCP"))
        prove_tcp_by(client, one_round_trip);
    else
        prove_prompt_upgrade();
    scenario->run();
    return 0;
}
