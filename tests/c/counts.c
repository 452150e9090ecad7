/* The count arguments of poll, select and epoll_wait, and the memory beyond the entries that they report. */
#include "connection.h"
#include "transcript.h"

#include <limits.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void limit_descriptors(rlim_t soft)
{
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = soft;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

/* The bytes after it cannot be read. */
static void *before_a_guard_page(size_t size)
{
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return pages + page - size;
}

static void *write_soon(void *unused)
{
    usleep(5000);
    put_text(client, "x");
    return unused;
}

static void leave_the_rest_of_an_epoll_array(void)
{
    static const struct epoll_event untouched[8];
    for (int round = 0; round < 20; round++) {
        struct epoll_event events[8] = { 0 }, interest = { .events = round % 2 ? EPOLLIN : 0 };
        pthread_t writer;
        REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &interest) == 0);
        REQUIRE(pthread_create(&writer, NULL, write_soon, NULL) == 0);
        int count = epoll_wait(epoll_set, events, 8, round % 2 ? -1 : 10);
        REQUIRE(count == round % 2 && memcmp(events + count, untouched, (8 - count) * sizeof *events) == 0);
        REQUIRE(pthread_join(writer, NULL) == 0);
        take_text(server, "x");
    }
    prove_ring();
}

static void claim_more_room_than_an_epoll_array_has(void)
{
    enum { OTHERS = 600, MOST = INT_MAX / sizeof(struct epoll_event) };
    struct epoll_event *volatile events = calloc(OTHERS + 2, sizeof *events);
    deliver("x");
    OBSERVE(epoll_wait(epoll_set, events, MOST + 1, 0));
    OBSERVE(epoll_wait(epoll_set, before_a_guard_page(sizeof *events), 1000, 0));
    limit_descriptors(2048);
    for (int other = 0; other < OTHERS; other++)
        REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, eventfd(1, 0), &(struct epoll_event){ .events = EPOLLIN }) == 0);
    usleep(1000);
    OBSERVE(epoll_wait(epoll_set, events, MOST, 0));
}

static int select_for_input(int count, unsigned long *set, int first, int second)
{
    for (int index = 0; index < 2; index++)
        set[(index ? first : second) / LONG_BIT] |= 1ul << (index ? first : second) % LONG_BIT;
    return select(count, (fd_set *)set, NULL, NULL, &(struct timeval){ 0 });
}

static void select_with_the_limit_as_its_count(void)
{
    enum { LIMIT = 4096, HIGH = 1500 };
    static unsigned long large[LIMIT / LONG_BIT];
    unsigned long *plain = before_a_guard_page(sizeof(fd_set));
    limit_descriptors(LIMIT);
    deliver("x");
    OBSERVE(select_for_input(LIMIT, plain, server, server));
    OBSERVE(select_for_input(2000, plain, server, server));
    OBSERVE(select_for_input(INT_MAX, plain, server, server));
    /* The library has no hook on this way to a high fd. */
    REQUIRE(dup2(eventfd(1, 0), HIGH) == HIGH);
    usleep(1000);
    OBSERVE(select_for_input(LIMIT, large, HIGH, HIGH));
    OBSERVE(select_for_input(LIMIT, large, server, HIGH));
    REQUIRE(close(HIGH) == 0);
    OBSERVE(select_for_input(LIMIT, large, server, HIGH));
}

static void poll_one_socket_in_every_entry(void)
{
    enum { LIMIT = 256 };
    static struct pollfd entries[LIMIT + 1];
    pthread_t writer;
    for (int index = 0; index <= LIMIT; index++)
        entries[index] = (struct pollfd){ .fd = server, .events = index % 2 ? POLLIN : POLLPRI };
    limit_descriptors(LIMIT);
    OBSERVE(poll(entries, LIMIT, 10));
    REQUIRE(pthread_create(&writer, NULL, write_soon, NULL) == 0);
    REQUIRE(poll(entries, LIMIT, -1) > 0 && pthread_join(writer, NULL) == 0);
    OBSERVE(poll(entries, LIMIT, 0));
    OBSERVE(poll(entries, LIMIT + 1, 0));
    take_text(server, "x");
    prove_ring();
}

static void select_more_descriptors_than_a_lowered_limit(void)
{
    fd_set readable = { 0 };
    pthread_t writer;
    int highest = 0;
    for (int other = 0; other < 40; other++) {
        highest = eventfd(0, 0);
        FD_SET(highest, &readable);
    }
    FD_SET(server, &readable);
    limit_descriptors(16);
    REQUIRE(pthread_create(&writer, NULL, write_soon, NULL) == 0);
    OBSERVE(select(highest + 1, &readable, NULL, NULL, NULL));
    REQUIRE(FD_ISSET(server, &readable) && pthread_join(writer, NULL) == 0);
}

static int echoed;

static void hear_an_echo(void)
{
    struct epoll_event event;
    put_text(echoed, "x");
    REQUIRE(epoll_wait(epoll_set, &event, 1, -1) == 1);
    take_text(echoed, "x");
}

static void read_past_a_large_set_from_a_killed_peer(void)
{
    char byte;
    pid_t peer = fork();
    if (peer == 0) {
        REQUIRE(close(server) == 0 && close(epoll_set) == 0);
        while (read(client, &byte, 1) == 1)
            REQUIRE(write(client, &byte, 1) == 1);
        _exit(1);
    }
    REQUIRE(close(client) == 0);
    echoed = server;
    limit_descriptors(4096);
    struct sockaddr_in address;
    struct epoll_event interest = { .events = EPOLLIN };
    int listener = open_listener(&address);
    for (int other = 0; other < 140; other++) {
        client = dial(&address);
        REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
        REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_ADD, server, &interest) == 0);
        REQUIRE(epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 0) == 0);
        prove_ring();
    }
    prove_ring_by(echoed, hear_an_echo);
    REQUIRE(epoll_wait(epoll_set, &interest, 1, 1) == 0 && kill(peer, SIGKILL) == 0);
    status_of(peer);
    for (int tick = 0; tick < 2; tick++) {
        usleep(11000);
        recv(echoed, &byte, 1, MSG_DONTWAIT);
    }
    usleep(11000);
    OBSERVE(recv(echoed, &byte, 1, MSG_DONTWAIT));
}

const struct scenario scenarios[] = {
    { SCENARIO(read_past_a_large_set_from_a_killed_peer),
        .test = "a_socket_in_a_large_set_notices_a_killed_peer_between_waits",
        .not_on_nic = "a killed peer gives a reset on a NIC, which two_hosts tests" },
    { SCENARIO(leave_the_rest_of_an_epoll_array), .test = "epoll_writes_nothing_beyond_its_count", .native = true },
    { SCENARIO(claim_more_room_than_an_epoll_array_has), .test = "epoll_takes_any_room_that_linux_does",
        .native = true },
    { SCENARIO(select_with_the_limit_as_its_count), .test = "select_reads_as_much_of_a_set_as_linux_does",
        .native = true },
    { SCENARIO(poll_one_socket_in_every_entry), .test = "poll_takes_one_socket_in_every_entry", .native = true },
    { SCENARIO(select_more_descriptors_than_a_lowered_limit),
        .test = "select_takes_more_descriptors_than_a_lowered_limit", .native = true },
    { 0 },
};
