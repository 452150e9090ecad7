/* Scenarios of large writes: how soon they upgrade a connection, and their send timeouts. */
#include "connection.h"

enum { BLOCK = 64 << 10, MIB = 1 << 20 };

static char bytes[64 * MIB];

static void pass_blocks(int length)
{
    for (int passed = 0; passed < length; passed += BLOCK)
        REQUIRE(write(client, bytes, BLOCK) == BLOCK && recv(server, bytes, BLOCK, MSG_WAITALL) == BLOCK);
}

static void upgrade_within_4_mib(void)
{
    connect_pair();
    pass_blocks(4 * MIB);
    unsigned long long before = tcp_bytes(client);
    pass_blocks(MIB);
    REQUIRE(tcp_bytes(client) - before == (is_preloaded() ? 0 : MIB));
}

static void *read_steadily(void *pause)
{
    static char sink[BLOCK];
    while (read(server, sink, sizeof sink) > 0)
        usleep(*(int *)pause);
    return NULL;
}

/* Whether the reader is worth waiting for or not, it cannot take it all before the time-out. */
static void time_out_while_the_reader_goes_on(void)
{
    int pauses[] = { 200, 5000 };
    for (int index = 0; index < 2; index++) {
        pthread_t reader;
        struct timeval limit = { .tv_usec = 30000 };
        connect_pair();
        prove_ring();
        pass_blocks(32 * MIB);
        REQUIRE(setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0);
        REQUIRE(pthread_create(&reader, NULL, read_steadily, &pauses[index]) == 0);
        /* A sender that is starved of processor time may never have to wait, and then has no time-out. */
        ssize_t written = sizeof bytes;
        for (int attempt = 0; attempt < 4 && written == sizeof bytes; attempt++)
            written = write(client, bytes, sizeof bytes);
        REQUIRE(written > 0 && written < (ssize_t)sizeof bytes);
        REQUIRE(shutdown(client, SHUT_WR) == 0 && pthread_join(reader, NULL) == 0);
    }
}

const struct scenario scenarios[] = {
    { SCENARIO(upgrade_within_4_mib), .test = "a_stream_upgrades_within_4_mib",
        .not_on_nic = "a NIC upgrades in the background, within no promised number of bytes" },
    { SCENARIO(time_out_while_the_reader_goes_on), .test = "a_send_timeout_ends_a_write_to_a_reader_that_goes_on" },
    { 0 },
};
