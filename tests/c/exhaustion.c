/* With no descriptor or no memory to spare, connections stay on TCP and the program goes on. */
#include "connection.h"
#include "transcript.h"

#include <sys/resource.h>

enum { DESCRIPTORS = 128, PAIRS = 100 };

static void limit(int resource, rlim_t most)
{
    struct rlimit limits;
    REQUIRE(getrlimit(resource, &limits) == 0);
    limits.rlim_cur = most < limits.rlim_max ? most : limits.rlim_max;
    REQUIRE(setrlimit(resource, &limits) == 0);
}

/* Returns the first of the fds that it took. Only inherited descriptors may leave gaps. */
static int take_every_descriptor(void)
{
    int first = dup(STDIN_FILENO), last = first;
    for (int next; (next = dup(STDIN_FILENO)) >= 0; last = next)
        if (next != last + 1)
            printf("after %d came %d\n", last, next);
    REQUIRE(errno == EMFILE && last == DESCRIPTORS - 1);
    return first;
}

static void no_descriptor_for_an_upgrade(void)
{
    limit(RLIMIT_NOFILE, DESCRIPTORS);
    connect_pair();
    int first = take_every_descriptor();
    prove_tcp_by(client, one_round_trip);
    REQUIRE(close_range(first, DESCRIPTORS - 1, 0) == 0);
    connect_pair();
    prove_ring();
}

static void the_program_wants_every_descriptor(void)
{
    limit(RLIMIT_NOFILE, DESCRIPTORS);
    connect_pair();
    prove_ring();
    deliver("unread");
    int first = take_every_descriptor();
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
    REQUIRE(close_range(first, DESCRIPTORS - 1, 0) == 0);
    prove_ring();
}

static void no_descriptor_for_a_fork(void)
{
    limit(RLIMIT_NOFILE, DESCRIPTORS);
    deliver("child parent");
    take_every_descriptor();
    pid_t child = fork();
    if (child == 0) {
        take_text(server, "child ");
        _exit(0);
    }
    REQUIRE(status_of(child) == 0);
    take_text(server, "parent");
    prove_tcp_by(client, one_round_trip);
}

static void take_all_memory(void)
{
    /* Grows the stack beforehand, since the limit covers that too. */
    volatile char stack[1 << 18];
    for (size_t offset = 0; offset < sizeof stack; offset += 1024)
        stack[offset] = 0;
    limit(RLIMIT_AS, 0);
}

static void no_memory_for_an_upgrade(void)
{
    connect_pair();
    take_all_memory();
    prove_tcp_by(client, one_round_trip);
    limit(RLIMIT_AS, RLIM_INFINITY);
    connect_pair();
    prove_ring();
}

static void no_memory_for_new_connections(void)
{
    take_all_memory();
    for (int pair = 0; pair < PAIRS; pair++) {
        connect_pair();
        round_trips(3);
    }
    prove_tcp_by(client, one_round_trip);
}

static void no_memory_for_a_larger_ring(void)
{
    static char sent[1 << 16], received[sizeof sent];
    take_all_memory();
    for (int block = 0; block < 32; block++) {
        memset(sent, block, sizeof sent);
        REQUIRE(write(client, sent, sizeof sent) == sizeof sent);
        REQUIRE(recv(server, received, sizeof sent, MSG_WAITALL) == sizeof sent);
        REQUIRE(memcmp(sent, received, sizeof sent) == 0);
    }
    /* On a NIC a ring that cannot grow is given up, since each spill costs a round trip. */
    if (!nic_address())
        prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(no_descriptor_for_an_upgrade), .test = "without_a_spare_descriptor_a_connection_stays_on_tcp" },
    { SCENARIO(the_program_wants_every_descriptor), .test = "the_program_can_have_every_descriptor" },
    { SCENARIO(no_descriptor_for_a_fork), .test = "without_a_spare_descriptor_a_fork_shares_unread_bytes" },
    { SCENARIO(no_memory_for_an_upgrade), .test = "without_spare_memory_a_connection_stays_on_tcp" },
    { SCENARIO(no_memory_for_new_connections), .test = "without_spare_memory_new_connections_work" },
    { SCENARIO(no_memory_for_a_larger_ring), .test = "without_spare_memory_a_ring_stays_small" },
    { 0 },
};
