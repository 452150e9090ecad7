/* Non-blocking writes to a reader that is not reading, and large writes on a small ring. */
#include "connection.h"
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

enum { KIB = 1 << 10, MIB = 1 << 20, BLOCK = 64 * KIB, SMALL = 100 };
/* The defaults of tcp_wmem and tcp_rmem. */
enum { DEFAULT_BUFFERS = (16 + 128) * KIB };
/* A thread can sleep for reasons of the kernel's own, but not every time. */
enum { ATTEMPTS = 4 };

static char bytes[MIB], received[MIB];
static int file, pipe_ends[2], in_pipe;

static long sleeps(void)
{
    struct rusage usage;
    REQUIRE(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_nvcsw;
}

static void take(int length)
{
    REQUIRE(recv(server, received, length, MSG_WAITALL) == length && memcmp(received, bytes, length) == 0);
}

static void grow_ring(void)
{
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    unsigned long long before;
    do {
        before = tcp_bytes(client);
        for (int block = 0; block < 2; block++) {
            REQUIRE(write(client, bytes, BLOCK) == BLOCK);
            take(BLOCK);
        }
        one_round_trip();
        REQUIRE(time(NULL) < deadline);
    } while (is_preloaded() && tcp_bytes(client) != before);
}

static void fill_bytes(void)
{
    for (int index = 0; index < MIB; index++)
        bytes[index] = index % 251;
}

static void start_pair(bool is_large, int flags)
{
    int room = 2 * MIB;
    REQUIRE(close(client) == 0 && close(server) == 0 && close(epoll_set) == 0);
    connect_pair();
    /* Off loopback, TCP's buffers may not grow to a MiB by themselves. */
    REQUIRE(setsockopt(client, SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof room) == 0 || errno == EPERM);
    prove_ring();
    if (is_large)
        grow_ring();
    REQUIRE(fcntl(client, F_SETFL, flags) == 0);
}

static ssize_t by_write(int start, int length)
{
    return write(client, bytes + start, length);
}

static ssize_t by_flag(int start, int length)
{
    return send(client, bytes + start, length, MSG_DONTWAIT);
}

static ssize_t by_writev(int start, int length)
{
    struct iovec parts[] = { { bytes + start, 1 }, { bytes + start + 1, length - 1 } };
    return writev(client, parts, 2);
}

static ssize_t by_sendmmsg(int start, int length)
{
    struct mmsghdr message = { .msg_hdr = { .msg_iov = &(struct iovec){ bytes + start, length }, .msg_iovlen = 1 } };
    return sendmmsg(client, &message, 1, MSG_DONTWAIT) == 1 ? (ssize_t)message.msg_len : -1;
}

static ssize_t by_sendfile(int start, int length)
{
    return sendfile(client, file, &(off_t){ start }, length);
}

static ssize_t by_splice(int start, int length)
{
    if (in_pipe == 0)
        REQUIRE((in_pipe = write(pipe_ends[1], bytes + start, length)) == length);
    ssize_t moved = splice(pipe_ends[0], NULL, client, NULL, length, SPLICE_F_NONBLOCK);
    in_pipe -= moved > 0 ? moved : 0;
    return moved;
}

/* Retries without ever polling. Returns how often the thread slept. */
static long push(ssize_t (*call)(int, int), int size, int total)
{
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    long before = sleeps();
    for (int sent = 0; sent < total;) {
        ssize_t moved = call(sent, total - sent < size ? total - sent : size);
        /* On a NIC, a burst is refused while its spill is on the way. */
        REQUIRE(moved > 0 || (errno == EAGAIN && (sent >= DEFAULT_BUFFERS || nic_address()) && time(NULL) < deadline));
        sent += moved > 0 ? moved : 0;
    }
    return sleeps() - before;
}

static void require_no_sleep(ssize_t (*call)(int, int), int flags, bool is_large, int size, int total)
{
    long slept = 1;
    for (int attempt = 0; attempt < ATTEMPTS && slept; attempt++) {
        start_pair(is_large, flags);
        slept = push(call, size, total);
        take(total);
    }
    REQUIRE(slept == 0);
}

static void write_large_blocks(void)
{
    ssize_t (*calls[])(int, int) = { by_write, by_writev, by_sendfile, by_splice, by_flag, by_sendmmsg };
    fill_bytes();
    REQUIRE((file = memfd_create("bytes", 0)) >= 0 && write(file, bytes, MIB) == MIB && pipe(pipe_ends) == 0);
    for (int index = 0; index < 6; index++)
        for (int is_large = 0; is_large < 2; is_large++)
            require_no_sleep(calls[index], index < 4 ? O_NONBLOCK : 0, is_large, BLOCK, MIB);
}

/* Small messages fill a small ring, and use up a large one's credits. */
static void write_small_messages(void)
{
    fill_bytes();
    for (int is_large = 0; is_large < 2; is_large++)
        require_no_sleep(by_write, O_NONBLOCK, is_large, SMALL, 1000 * SMALL);
}

static void block_on_a_small_ring(void)
{
    fill_bytes();
    require_no_sleep(by_write, 0, false, BLOCK, BLOCK);
    grow_ring();
}

static int inner_set, outer_set;

static bool by_poll(void)
{
    return poll(&(struct pollfd){ client, POLLOUT, 0 }, 1, TIMEOUT_SECONDS * 1000) == 1;
}

static bool by_select(void)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(client, &set);
    return select(client + 1, NULL, &set, NULL, &(struct timeval){ TIMEOUT_SECONDS, 0 }) == 1;
}

static bool has_output_event(int milliseconds)
{
    struct epoll_event event;
    return epoll_wait(inner_set, &event, 1, milliseconds) == 1 && event.events == EPOLLOUT;
}

static bool by_epoll(void)
{
    return has_output_event(TIMEOUT_SECONDS * 1000);
}

static bool by_poll_on_the_set(void)
{
    while (poll(&(struct pollfd){ inner_set, POLLIN, 0 }, 1, TIMEOUT_SECONDS * 1000) == 1)
        if (has_output_event(0))
            return true;
    return false;
}

static bool by_outer_set(void)
{
    struct epoll_event event = { .events = EPOLLIN };
    REQUIRE(epoll_ctl(outer_set, EPOLL_CTL_ADD, inner_set, &event) == 0 || errno == EEXIST);
    while (epoll_wait(outer_set, &event, 1, TIMEOUT_SECONDS * 1000) == 1)
        if (has_output_event(0))
            return true;
    return false;
}

/* The reader waits for the whole MiB, so only time can make the socket writable. */
static void write_when_writable(bool (*wait)(void), unsigned mode, bool is_large, int size)
{
    start_pair(is_large, O_NONBLOCK);
    REQUIRE((inner_set = epoll_create1(0)) >= 0 && (outer_set = epoll_create1(0)) >= 0);
    REQUIRE(epoll_ctl(inner_set, EPOLL_CTL_ADD, client, &(struct epoll_event){ .events = EPOLLOUT | mode }) == 0);
    for (int sent = 0; sent < MIB;) {
        time_t start = time(NULL);
        REQUIRE(wait() && time(NULL) - start < TIMEOUT_SECONDS - 1);
        ssize_t moved = by_write(sent, MIB - sent < size ? MIB - sent : size);
        REQUIRE(moved > 0);
        while ((sent += moved) < MIB && mode == EPOLLET && (moved = by_write(sent, MIB - sent < size ? MIB - sent : size)) > 0)
            continue;
    }
    take(MIB);
    REQUIRE(close(inner_set) == 0 && close(outer_set) == 0);
}

static void wait_for_output(void)
{
    bool (*waits[])(void) = { by_poll, by_select, by_epoll, by_poll_on_the_set, by_outer_set };
    fill_bytes();
    for (int index = 0; index < 5; index++) {
        write_when_writable(waits[index], 0, true, BLOCK);
        write_when_writable(waits[index], index < 2 ? 0 : EPOLLET, true, 20000);
    }
    write_when_writable(by_poll, 0, false, 3000);
    write_when_writable(by_epoll, EPOLLET, false, 3000);
}

/* The reader gets its turn only when a write is cut short, as on one core. */
static void take_turns_with_the_reader(void)
{
    fill_bytes();
    start_pair(true, O_NONBLOCK);
    unsigned long long before = tcp_bytes(client);
    for (int turn = 0; turn < 16; turn++) {
        REQUIRE(by_poll());
        ssize_t moved = by_write(0, MIB);
        REQUIRE(moved > 0);
        take(moved);
    }
    REQUIRE(!is_preloaded() || tcp_bytes(client) - before < BLOCK);
}

/* On a NIC, a keep-alive must follow a round trip that no write may wait for. */
static void keep_tcp_alive(void)
{
    struct tcp_info before, now;
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    fill_bytes();
    kernel_tcp_info(client, &before);
    do {
        REQUIRE(by_flag(0, 10) == 10 && by_flag(10, SMALL) == SMALL && time(NULL) < deadline);
        take(10 + SMALL);
        usleep(20000);
        kernel_tcp_info(client, &now);
    } while (now.tcpi_bytes_sent == before.tcpi_bytes_sent);
    prove_ring();
}

static void *take_blocks(void *count)
{
    for (int block = 0; block < *(int *)count; block++)
        take(4 * BLOCK);
    return NULL;
}

/* Both ends are in this process, and its budget has room for their small rings alone. */
static void restart_with_a_small_budget(const char *scenario)
{
    if (!getenv("RSOCKET_MAX_MEMORY")) {
        REQUIRE(setenv("RSOCKET_MAX_MEMORY", "400K", true) == 0);
        REQUIRE(execl("/proc/self/exe", program_invocation_name, scenario, (char *)NULL) == 0);
    }
}

static void mix_sizes_with_the_budget_spent(void)
{
    restart_with_a_small_budget(__func__);
    pthread_t reader;
    int count = 4;
    fill_bytes();
    unsigned long long before = tcp_bytes(client);
    REQUIRE(pthread_create(&reader, NULL, take_blocks, &count) == 0);
    for (int block = 0; block < count; block++)
        REQUIRE(by_write(0, 4 * BLOCK) == 4 * BLOCK);
    REQUIRE(pthread_join(reader, NULL) == 0 && tcp_bytes(client) - before >= MIB - 64 * KIB);
    prove_prompt_upgrade();
}

static void write_only_large_with_the_budget_spent(void)
{
    restart_with_a_small_budget(__func__);
    fill_bytes();
    for (int block = 0; block < 100; block++) {
        REQUIRE(by_write(0, 16 * KIB) == 16 * KIB);
        take(16 * KIB);
    }
    prove_tcp_by(client, one_round_trip);
}

const struct scenario scenarios[] = {
    { SCENARIO(write_large_blocks), .test = "no_kind_of_large_write_sleeps" },
    { SCENARIO(write_small_messages), .test = "small_writes_do_not_sleep" },
    { SCENARIO(block_on_a_small_ring), .test = "a_blocking_write_does_not_wait_for_a_small_ring",
        .not_on_nic = "a NIC gives up a ring that cannot grow, and a blocking write waits for its spill" },
    { SCENARIO(wait_for_output), .test = "every_wait_ends_and_the_next_write_succeeds" },
    { SCENARIO(take_turns_with_the_reader), .test = "a_bulk_sender_stays_on_the_ring" },
    { SCENARIO(keep_tcp_alive), .test = "a_keep_alive_refuses_no_write" },
    { SCENARIO(mix_sizes_with_the_budget_spent), .test = "with_the_budget_spent_only_large_writes_use_tcp",
        .not_on_nic = "a NIC gives up a ring that cannot grow, and a blocking write waits for its spill" },
    { SCENARIO(write_only_large_with_the_budget_spent), .test = "a_small_ring_that_does_not_pay_is_given_up" },
    { 0 },
};
