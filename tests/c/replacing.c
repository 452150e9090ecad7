/* `dup2` and `close` on an fd that another thread is using. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <stdatomic.h>

enum { RECORDS = 20000, END = -1 };

static int target, sources[2];
static atomic_bool is_done;

static void *alternate(void *unused)
{
    for (int turn = 0; !is_done; turn++)
        REQUIRE(dup2(sources[turn % 2], target) == target);
    return unused;
}

/* Returns how many records came. Each must be greater than the one before. */
static void *take_rising_records(void *socket)
{
    long count = 0;
    for (int last = END, record;; last = record, count++) {
        REQUIRE(recv((long)socket, &record, sizeof record, MSG_WAITALL) == sizeof record);
        if (record == END)
            return (void *)count;
        REQUIRE(record > last);
    }
}

/* Writes to an fd that names each source in turn. Returns how many records the far ends got. */
static long write_while_replaced(int first, int second, const int *far_ends, int count)
{
    pthread_t replacer, readers[2];
    long total = 0;
    sources[0] = first, sources[1] = second, target = dup(first), is_done = false;
    for (int end = 0; end < count; end++)
        REQUIRE(pthread_create(&readers[end], NULL, take_rising_records, (void *)(long)far_ends[end]) == 0);
    REQUIRE(pthread_create(&replacer, NULL, alternate, NULL) == 0);
    for (int record = 0; record < RECORDS; record++)
        REQUIRE(write(target, &record, sizeof record) == sizeof record);
    is_done = true;
    REQUIRE(pthread_join(replacer, NULL) == 0);
    for (int end = 0; end < count; end++) {
        void *received;
        REQUIRE(write(sources[end], &(int){ END }, sizeof(int)) > 0 && pthread_join(readers[end], &received) == 0);
        total += (long)received;
    }
    return total;
}

static void with_the_same_connection(void)
{
    REQUIRE(write_while_replaced(client, client, &server, 1) == RECORDS);
    prove_ring();
}

static void with_another_connection(void)
{
    int first = client, first_server = server;
    connect_pair();
    prove_ring();
    REQUIRE(write_while_replaced(first, client, (int[]){ first_server, server }, 2) == RECORDS);
}

static void with_another_file(void)
{
    REQUIRE(write_while_replaced(client, open("/dev/null", O_WRONLY), &server, 1) <= RECORDS);
}

static void *replace_once(void *unused)
{
    REQUIRE(dup2(sources[0], target) == target);
    return unused;
}

/* The old file gives its bytes in order, up to the moment at which the new one gives end of file. */
static void read_while_replaced(void)
{
    static unsigned char bytes[2000];
    sources[0] = open("/dev/null", O_RDONLY);
    for (size_t at = 0; at < sizeof bytes; at++)
        bytes[at] = at % 251;
    for (int round = 0; round < 100; round++) {
        pthread_t replacer;
        unsigned char byte;
        size_t at = 0;
        REQUIRE(write(client, bytes, sizeof bytes) == sizeof bytes);
        target = dup(server);
        REQUIRE(pthread_create(&replacer, NULL, replace_once, NULL) == 0);
        while (at < sizeof bytes && read(target, &byte, 1) == 1)
            REQUIRE(byte == bytes[at++]);
        REQUIRE(pthread_join(replacer, NULL) == 0 && close(target) == 0);
        while (at < sizeof bytes)
            REQUIRE(read(server, &byte, 1) == 1 && byte == bytes[at++]);
    }
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(with_the_same_connection), .test = "dup2_of_the_same_connection_keeps_a_writers_order" },
    { SCENARIO(with_another_connection), .test = "dup2_of_another_connection_keeps_a_writers_order" },
    { SCENARIO(with_another_file), .test = "dup2_of_another_file_keeps_a_writers_order" },
    { SCENARIO(read_while_replaced), .test = "dup2_keeps_a_readers_order" },
    { 0 },
};
