/* TCP_INFO and the output queue's ioctls speak of the whole stream, whichever lane it took. */
#include "connection.h"
#include "relatives.h"
#include "transcript.h"

#include "isolation.h"

#include <linux/sockios.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define EVENTUALLY(condition)                                                       \
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS; !(condition); usleep(1000)) \
    REQUIRE(time(NULL) < deadline && #condition)

/* The kernel's tick is at most 10 ms, and two clocks are read by it. */
enum { TRIPS = 100, TICKS_MILLISECONDS = 25 };

static struct tcp_info info_of(int socket)
{
    struct tcp_info info;
    REQUIRE(getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof info }) == 0);
    return info;
}

static unsigned long long sent_once(struct tcp_info info)
{
    return info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
}

static int queue_of(int socket, int request)
{
    int bytes;
    REQUIRE(ioctl(socket, request, &bytes) == 0);
    return bytes;
}

static void require_trips_since(struct tcp_info before, unsigned trips)
{
    EVENTUALLY(info_of(client).tcpi_bytes_acked - before.tcpi_bytes_acked == trips);
    struct tcp_info now = info_of(client);
    REQUIRE(sent_once(now) - sent_once(before) == trips);
    REQUIRE(now.tcpi_bytes_received - before.tcpi_bytes_received == trips);
    REQUIRE(now.tcpi_data_segs_out - before.tcpi_data_segs_out >= trips);
    REQUIRE(now.tcpi_data_segs_in - before.tcpi_data_segs_in >= trips);
    REQUIRE(now.tcpi_segs_out - before.tcpi_segs_out >= trips && now.tcpi_segs_in - before.tcpi_segs_in >= trips);
    REQUIRE(now.tcpi_delivered - before.tcpi_delivered >= trips);
}

static struct tcp_info stable_info(void)
{
    EVENTUALLY(queue_of(client, SIOCOUTQ) == 0);
    return info_of(client);
}

static void counts(void)
{
    struct tcp_info before = stable_info();
    round_trips(TRIPS);
    require_trips_since(before, TRIPS);
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    REQUIRE(status_of(child) == 0);
    round_trips(TRIPS);
    require_trips_since(before, 2 * TRIPS);
    prove_ring_after_fork();
    REQUIRE(info_of(server).tcpi_bytes_received == sent_once(info_of(client)));
    REQUIRE(sent_once(info_of(client)) - sent_once(before) >= 2 * TRIPS + PROOF_ROUND_TRIPS);
}

static void any_length(void)
{
    enum { AT = offsetof(struct tcp_info, tcpi_bytes_received) };
    unsigned long long before = info_of(client).tcpi_bytes_received;
    round_trips(TRIPS);
    unsigned long long expected = before + TRIPS;
    for (socklen_t room = 0; room < 400; room++) {
        unsigned char bytes[401];
        socklen_t length = room;
        memset(bytes, 0xee, sizeof bytes);
        REQUIRE(syscall(SYS_getsockopt, client, IPPROTO_TCP, TCP_INFO, bytes + 1, &length) == 0);
        REQUIRE(length == room || (length < room && length >= AT + sizeof expected));
        for (size_t index = length + 1; index < sizeof bytes; index++)
            REQUIRE(bytes[index] == 0xee);
        if (length > AT)
            REQUIRE(memcmp(bytes + 1 + AT, &expected, length - AT < sizeof expected ? length - AT : sizeof expected) == 0);
    }
}

static void other_holders(void)
{
    struct tcp_info before = info_of(server);
    round_trips(TRIPS);
    deliver("unread");
    pid_t child = fork();
    REQUIRE(info_of(server).tcpi_bytes_received - before.tcpi_bytes_received == TRIPS + 6);
    if (child == 0)
        _exit(0);
    REQUIRE(status_of(child) == 0);
    /* A stream's reads miss the hooks, so the unread bytes call for a proxy. */
    FILE *stream = fdopen(server, "r");
    REQUIRE(stream && fgetc(stream) == 'u');
    round_trips(TRIPS);
    REQUIRE(info_of(server).tcpi_bytes_received - before.tcpi_bytes_received == 2 * TRIPS + 6);
    REQUIRE(sent_once(info_of(server)) - sent_once(before) == 2 * TRIPS);
}

/* Bytes cross the ring, wait unread through `change`, and then cross TCP. */
static void count_across(void (*change)(void), const char *unread)
{
    EVENTUALLY(queue_of(server, SIOCOUTQ) == 0);
    struct tcp_info before = info_of(server);
    round_trips(TRIPS);
    if (*unread)
        deliver(unread);
    change();
    REQUIRE(info_of(server).tcpi_bytes_received - before.tcpi_bytes_received == TRIPS + strlen(unread));
    if (*unread)
        take_text(server, unread);
    for (int trip = 0; trip < TRIPS; trip++)
        one_round_trip();
    REQUIRE(info_of(server).tcpi_bytes_received - before.tcpi_bytes_received == 2 * TRIPS + strlen(unread));
    REQUIRE(sent_once(info_of(server)) - sent_once(before) == 2 * TRIPS);
    EVENTUALLY(info_of(server).tcpi_bytes_acked - before.tcpi_bytes_acked == 2 * TRIPS);
}

static void leave_the_network(void)
{
    REQUIRE(unshare(with_privilege(CLONE_NEWNET)) == 0);
}

static void enter_a_deadly_sandbox(void)
{
    filter_call(SYS_socket, SECCOMP_RET_KILL_PROCESS);
}

static void proxy_in_another_network(void)
{
    require_namespaces(CLONE_NEWNET);
    count_across(leave_the_network, "unread");
}

static void sandbox(void)
{
    count_across(enter_a_deadly_sandbox, "");
}

static void proxy_in_a_sandbox(void)
{
    count_across(enter_a_deadly_sandbox, "unread");
}

static void proxy_of_an_ended_connection(void)
{
    struct tcp_info before = info_of(server);
    deliver("unread");
    REQUIRE(fdopen(server, "r"));
    take_text(server, "unread");
    REQUIRE(close(client) == 0 && read(server, &(char){ 0 }, 1) == 0 && shutdown(server, SHUT_WR) == 0);
    usleep(QUIET_MICROSECONDS);
    OBSERVE(info_of(server).tcpi_bytes_received - before.tcpi_bytes_received);
}

static void print_counts(int socket)
{
    struct tcp_info info = info_of(socket);
    printf("received %llu\n", (unsigned long long)info.tcpi_bytes_received - strtoull(getenv("RECEIVED"), NULL, 10));
    printf("sent %llu\n", sent_once(info) - strtoull(getenv("SENT"), NULL, 10));
}

__attribute__((constructor)) static void count_as_an_inheritor(void)
{
    if (getenv("SENT")) {
        print_counts(STDIN_FILENO);
        exit(0);
    }
}

static void set_number(const char *name, unsigned long long number)
{
    char text[24];
    snprintf(text, sizeof text, "%llu", number);
    REQUIRE(setenv(name, text, 1) == 0);
}

static void other_programs(void)
{
    for (int way = 0; way < 4; way++) {
        connect_pair();
        prove_ring();
        set_number("RECEIVED", info_of(server).tcpi_bytes_received);
        set_number("SENT", sent_once(info_of(server)));
        round_trips(TRIPS);
        if (way & 1)
            deliver("unread");
        if (way & 2) {
            int channel[2];
            REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
            send_descriptor(channel[0], server);
            print_counts(receive_descriptor(channel[1]));
            continue;
        }
        pid_t child = fork();
        if (child == 0) {
            REQUIRE(dup2(server, STDIN_FILENO) == 0);
            execv("/proc/self/exe", inheritor_arguments);
            _exit(1);
        }
        join(child);
    }
}

static long milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* The bounds come from the clock, so they hold however slow the machine is. */
static void require_last_write_between(long earliest, long latest)
{
    long least = milliseconds() - latest - TICKS_MILLISECONDS;
    struct tcp_info writer = info_of(client), reader = info_of(server);
    long most = milliseconds() - earliest + TICKS_MILLISECONDS;
    REQUIRE(writer.tcpi_last_data_sent >= least && writer.tcpi_last_data_sent <= most);
    REQUIRE(writer.tcpi_last_ack_recv <= most && reader.tcpi_last_data_recv <= most);
    /* A NIC does not say when bytes came. */
    REQUIRE(reader.tcpi_last_data_recv >= least || nic_address());
    REQUIRE(writer.tcpi_last_data_recv >= least);
}

static void times(void)
{
    usleep(300000);
    long earliest = milliseconds();
    put_text(client, "unread");
    long latest = milliseconds();
    usleep(300000);
    require_last_write_between(earliest, latest);
    /* The time outlasts the rings. */
    REQUIRE(shutdown(client, SHUT_RD) == 0);
    take_text(server, "unread");
    require_last_write_between(earliest, latest);
}

static long fill(void)
{
    static char block[16 << 10];
    long total = 0;
    for (ssize_t sent; (sent = send(client, block, sizeof block, MSG_DONTWAIT)) > 0;)
        total += sent;
    return total;
}

static bool adds_up(struct tcp_info writer_before, struct tcp_info reader_before, long written, long taken)
{
    struct tcp_info writer = info_of(client), reader = info_of(server);
    long queued = queue_of(client, SIOCOUTQ), unsent = queue_of(client, SIOCOUTQNSD);
    return queued + queue_of(server, FIONREAD) == written - taken && unsent == writer.tcpi_notsent_bytes &&
           (long)(writer.tcpi_bytes_acked - writer_before.tcpi_bytes_acked) == written - queued &&
           (long)(sent_once(writer) - sent_once(writer_before)) == written - unsent &&
           (long)(reader.tcpi_bytes_received - reader_before.tcpi_bytes_received) == written - queued;
}

/* Reading makes room on the ring while TCP is still full, so the next ring bytes wait behind it. */
static void output_queue(void)
{
    static char block[16 << 10];
    struct tcp_info writer = stable_info(), reader = info_of(server);
    long written = 0, taken = 0;
    for (int round = 0; round < 4; round++) {
        /* On a NIC, a write that needs TCP is refused for one round trip. */
        EVENTUALLY((written += fill()) >= taken + (long)sizeof block);
        EVENTUALLY(adds_up(writer, reader, written, taken));
        REQUIRE(recv(server, block, sizeof block, MSG_WAITALL) == sizeof block);
        taken += sizeof block;
    }
}

const struct scenario scenarios[] = {
    { SCENARIO(counts), .test = "tcp_info_counts_both_lanes" },
    { SCENARIO(any_length), .test = "tcp_info_is_cut_to_any_length" },
    { SCENARIO(other_holders), .test = "tcp_info_counts_ring_bytes_in_a_child_and_on_a_proxy_socket" },
    { SCENARIO(other_programs), .test = "tcp_info_counts_ring_bytes_after_exec_and_passing" },
    { SCENARIO(proxy_in_another_network), .test = "tcp_info_counts_once_on_a_proxy_in_another_network" },
    { SCENARIO(sandbox), .test = "tcp_info_counts_ring_bytes_in_a_sandbox" },
    { SCENARIO(proxy_in_a_sandbox), .test = "tcp_info_counts_once_on_a_proxy_in_a_sandbox" },
    { SCENARIO(proxy_of_an_ended_connection), .test = "tcp_info_counts_once_when_the_real_socket_has_gone" },
    { SCENARIO(times), .test = "tcp_info_times_bytes_that_nobody_has_read" },
    { SCENARIO(output_queue), .test = "the_output_queue_holds_ring_bytes_that_wait_for_tcp" },
    { 0 },
};
