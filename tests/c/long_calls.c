/* Lengths at and beyond the most that Linux moves in one call, and addresses that a write must check. */
#include "connection.h"
#include "transcript.h"
#include <limits.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#define LONGEST_CALL 0x7ffff000L
#define TOO_LONG (3L << 30)

/* The compiler would refuse these as constants. */
static volatile size_t all_ones = SIZE_MAX, largest = SSIZE_MAX;
static char *zeros;

static int prepare(void)
{
    int file = fileno(tmpfile());
    zeros = mmap(NULL, TOO_LONG, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(zeros != MAP_FAILED && ftruncate(file, TOO_LONG) == 0);
    return file;
}

static void *discard(void *calls)
{
    for (int call = 0; call < *(int *)calls; call++)
        REQUIRE(recv(server, zeros, TOO_LONG, MSG_WAITALL | MSG_TRUNC) == LONGEST_CALL);
    return NULL;
}

static void cut_at_the_limit(void)
{
    int file = prepare(), calls = 4;
    pthread_t reader;
    struct iovec parts[] = { { zeros, 5 }, { zeros, TOO_LONG }, { zeros, TOO_LONG } };
    unsigned long long before = tcp_bytes(client);
    REQUIRE(pthread_create(&reader, NULL, discard, &calls) == 0);
    REQUIRE(write(client, zeros, LONGEST_CALL) == LONGEST_CALL);
    REQUIRE(send(client, zeros, all_ones, 0) == LONGEST_CALL);
    REQUIRE(writev(client, parts, 3) == LONGEST_CALL);
    REQUIRE(sendfile(client, file, NULL, TOO_LONG) == LONGEST_CALL && lseek(file, 0, SEEK_CUR) == LONGEST_CALL);
    REQUIRE(pthread_join(reader, NULL) == 0);
    REQUIRE(!is_preloaded() || tcp_bytes(client) - before < (unsigned long long)calls * LONGEST_CALL);
    prove_ring();
}

static void overflowing_ranges(void)
{
    int file = prepare(), ends[2];
    char *buffer = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct iovec overflowing[] = { { zeros, largest }, { zeros, largest }, { zeros, largest } };
    struct iovec negative[] = { { zeros, 1 }, { zeros, all_ones } };
    REQUIRE(pipe(ends) == 0 && write(ends[1], "pipe", 4) == 4 && lseek(file, 1, SEEK_SET) == 1);
    OBSERVE(write(client, zeros, largest));
    OBSERVE(write(client, zeros, all_ones));
    OBSERVE(writev(client, overflowing, 3));
    OBSERVE(writev(client, negative, 2));
    OBSERVE(sendfile(client, file, NULL, all_ones));
    OBSERVE(sendfile(client, file, NULL, largest));
    OBSERVE(sendfile(client, file, &(off_t){ LONG_MAX - 1 }, 2));
    OBSERVE(splice(ends[0], NULL, client, NULL, all_ones, 0));
    prove_ring();
    deliver("unread");
    OBSERVE(read(server, buffer, largest));
    OBSERVE(recv(server, buffer, all_ones, 0));
    prove_ring();
}

static void bad_addresses(void)
{
    char name[256] = { 0 };
    struct sockaddr *address = (struct sockaddr *)name;
    struct sockaddr *unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct iovec part = { "m", 1 };
    struct msghdr message = { .msg_name = unreadable, .msg_namelen = 16, .msg_iov = &part, .msg_iovlen = 1 };
    OBSERVE(sendto(client, "x", 1, 0, address, sizeof name));
    OBSERVE(sendto(client, "x", 1, 0, address, -1));
    OBSERVE(sendto(client, "x", 1, 0, unreadable, 16));
    OBSERVE(sendto(client, "t", 1, 0, unreadable, 0));
    OBSERVE(sendmsg(client, &message, 0));
    message.msg_name = name, message.msg_namelen = -1;
    OBSERVE(sendmsg(client, &message, 0));
    message.msg_namelen = sizeof name;
    OBSERVE(sendmsg(client, &message, 0));
    take_text(server, "tm");
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(cut_at_the_limit), .test = "each_call_is_cut_at_the_same_length",
        .not_on_nic = "the lab would take hours over 8 GiB" },
    { SCENARIO(overflowing_ranges), .test = "ranges_that_overflow_fail_as_on_linux" },
    { SCENARIO(bad_addresses), .test = "a_write_with_a_bad_address_moves_nothing" },
    { 0 },
};
