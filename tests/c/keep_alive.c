/* After a second in which an end has given nothing to TCP, its next write goes there. */
#include "connection.h"
#include "transcript.h"
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

enum { SHORT = 100, MEDIUM = 20 << 10, LONG = 48 << 10, LITTLE = 1 << 10, OVER_A_SECOND = 1100000 };
enum call { WRITE, WRITEV, SENDMSG, SENDFILE, SPLICE, CALLS };

static char sent[LONG], received[LONG];

static ssize_t send_by(enum call call, size_t length)
{
    struct iovec parts[] = { { sent, 7 }, { sent + 7, length - 7 } };
    int file = memfd_create("sent", 0), ends[2];
    REQUIRE(pwrite(file, sent, length, 0) == (ssize_t)length);
    REQUIRE(pipe(ends) == 0 && write(ends[1], sent, length) == (ssize_t)length);
    ssize_t result = call == WRITE      ? write(client, sent, length)
                     : call == WRITEV   ? writev(client, parts, 2)
                     : call == SENDMSG  ? sendmsg(client, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 }, 0)
                     : call == SENDFILE ? sendfile(client, file, NULL, length)
                                        : splice(ends[0], NULL, client, NULL, length, 0);
    REQUIRE(close(file) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
    return result;
}

/* Returns how many of the bytes crossed TCP, be they keep-alives or not. */
static size_t pass(enum call call, ssize_t length)
{
    struct tcp_info before, after;
    for (ssize_t index = 0; index < length; index++)
        sent[index] = (char)rand();
    kernel_tcp_info(server, &before);
    REQUIRE(send_by(call, length) == length);
    REQUIRE(recv(server, received, length, MSG_WAITALL) == length && memcmp(sent, received, length) == 0);
    kernel_tcp_info(server, &after);
    return after.tcpi_bytes_received - before.tcpi_bytes_received;
}

static void pass_until_on_the_ring(ssize_t length)
{
    time_t deadline = time(NULL) + TIMEOUT_SECONDS;
    for (int in_a_row = 0; in_a_row < 4 && is_preloaded(); in_a_row = pass(WRITE, length) ? 0 : in_a_row + 1)
        REQUIRE(time(NULL) < deadline);
}

static void write_after_a_second(ssize_t length, size_t expected)
{
    int clients[CALLS], servers[CALLS];
    for (enum call call = 0; call < CALLS; call++) {
        connect_pair();
        prove_ring();
        pass_until_on_the_ring(length);
        clients[call] = client, servers[call] = server;
    }
    usleep(OVER_A_SECOND);
    for (enum call call = 0; call < CALLS; call++) {
        client = clients[call], server = servers[call];
        size_t on_tcp = pass(call, length);
        /* A splice goes by the ring's room, so its first piece may be a short write. */
        REQUIRE(on_tcp == (is_preloaded() ? expected : (size_t)length) ||
                (call == SPLICE && on_tcp > 0 && on_tcp <= LONGEST_KEEP_ALIVE));
        unsigned long long before = tcp_bytes(client);
        pass(call, SHORT);
        REQUIRE(tcp_bytes(client) - before == (is_preloaded() ? 0 : SHORT));
    }
}

static void short_writes(void)
{
    write_after_a_second(SHORT, SHORT);
}

static void long_writes(void)
{
    write_after_a_second(LONG, LITTLE);
}

/* The larger writes do not fit the first ring, and the sender is on TCP already when it finds that out. */
static void larger_writes_follow(void)
{
    usleep(OVER_A_SECOND);
    REQUIRE(pass(WRITE, SHORT) == SHORT);
    pass_until_on_the_ring(MEDIUM);
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(short_writes), .test = "a_short_write_after_a_second_crosses_tcp_whole" },
    { SCENARIO(long_writes), .test = "a_long_write_after_a_second_puts_little_on_tcp" },
    { SCENARIO(larger_writes_follow), .test = "a_ring_can_grow_after_a_keep_alive" },
    { 0 },
};
