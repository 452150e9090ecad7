/* Options, ioctls and flags: which keep the ring, and that the others reach its unread bytes. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/net_tstamp.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/uio.h>

enum { UNKNOWN_OPTION = 30000, UNKNOWN_LEVEL = 31000, UNKNOWN_IOCTL = 0x7a7a };

struct setting {
    int level, name, value;
};

static int set(int socket, int level, int name, int value)
{
    return setsockopt(socket, level, name, &value, sizeof value);
}

static int get(int socket, int level, int name)
{
    int value = 0;
    socklen_t length = sizeof value;
    return getsockopt(socket, level, name, &value, &length) == 0 ? value : -errno;
}

static void wait_for_event(int socket, short event)
{
    REQUIRE(poll(&(struct pollfd){ socket, event, 0 }, 1, 1000 * TIMEOUT_SECONDS) == 1);
}

static void new_upgraded_pair(void)
{
    connect_pair();
    prove_ring();
}

/* A pair whose ends have the options from before they are connected. */
static void connect_with(const struct setting *settings, size_t count)
{
    struct sockaddr_in address;
    int listener = open_listener(&address);
    client = socket(AF_INET, SOCK_STREAM, 0);
    for (const struct setting *each = settings; each < settings + count; each++) {
        OBSERVE(set(listener, each->level, each->name, each->value));
        OBSERVE(set(client, each->level, each->name, each->value));
    }
    REQUIRE(connect(client, &address, sizeof address) == 0 && (server = accept(listener, NULL, NULL)) >= 0);
}

static const struct setting ordinary[] = {
    { SOL_SOCKET, SO_ZEROCOPY, 1 },        { SOL_SOCKET, SO_RXQ_OVFL, 1 },     { SOL_SOCKET, SO_SELECT_ERR_QUEUE, 1 },
    { SOL_SOCKET, SO_TIMESTAMP, 0 },       { SOL_SOCKET, SO_TIMESTAMPING, 0 }, { SOL_SOCKET, SO_PEEK_OFF, -1 },
    { SOL_SOCKET, SO_MAX_PACING_RATE, -1 }, { IPPROTO_IP, IP_PKTINFO, 1 },      { IPPROTO_IP, IP_RECVERR, 1 },
    { IPPROTO_IP, IP_TRANSPARENT, 1 },     { IPPROTO_IP, IP_MINTTL, 0 },       { IPPROTO_IP, IP_RECVORIGDSTADDR, 1 },
    { IPPROTO_TCP, TCP_SAVE_SYN, 1 },      { IPPROTO_TCP, TCP_INQ, 1 },        { IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1 },
};
enum { ORDINARY = sizeof ordinary / sizeof *ordinary };

/* Prints the header and control messages of a read of `length` bytes. */
static void read_message(size_t length, size_t control_length, int flags)
{
    char bytes[64];
    union {
        struct cmsghdr header;
        unsigned char bytes[64];
    } control;
    memset(&control, 0xee, sizeof control);
    struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length }, .msg_iovlen = 1 };
    message.msg_control = control_length ? &control : NULL;
    message.msg_controllen = control_length;
    if (OBSERVE(recvmsg(server, &message, flags)) < 0)
        return;
    printf("flags %#x, control %zu:", message.msg_flags, message.msg_controllen);
    for (size_t at = 0; at < 2 * CMSG_SPACE(sizeof(int)); at++)
        printf(" %02x", control.bytes[at]);
    puts("");
}

static void ordinary_options(void)
{
    deliver("unread");
    for (const struct setting *each = ordinary; each < ordinary + ORDINARY; each++)
        OBSERVE(set(server, each->level, each->name, each->value));
    read_message(6, 64, 0);
    prove_ring();
    connect_with(ordinary, ORDINARY);
    prove_ring();
}

/* With no cookie to wait for, `connect` sends nothing, and the first write goes in the SYN. */
static void fast_open(void)
{
    struct sockaddr_in address;
    int listener = open_listener(&address);
    client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(set(listener, IPPROTO_TCP, TCP_FASTOPEN, 4) == 0 && set(listener, IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1) == 0);
    OBSERVE(set(client, IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1));
    OBSERVE(set(client, IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE, 1));
    REQUIRE(connect(client, &address, sizeof address) == 0);
    put_text(client, "early");
    REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
    take_text(server, "early");
    prove_ring();
}

static void new_timeouts(void)
{
    long long timeout[] = { 0, 20000 };
    char byte;
    OBSERVE(recv(server, &byte, 1, MSG_DONTWAIT));
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_RCVTIMEO_NEW, timeout, sizeof timeout) == 0);
    OBSERVE(read(server, &byte, 1));
    timeout[1] = 0;
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_RCVTIMEO_NEW, timeout, sizeof timeout) == 0);
    prove_ring();
}

static void make_refused_calls(void)
{
    int number;
    deliver("unread");
    OBSERVE(set(server, SOL_SOCKET, UNKNOWN_OPTION, 1));
    OBSERVE(set(server, UNKNOWN_LEVEL, 1, 1));
    OBSERVE(get(server, IPPROTO_TCP, UNKNOWN_OPTION));
    OBSERVE(get(server, UNKNOWN_LEVEL, 1));
    OBSERVE(setsockopt(server, IPPROTO_TCP, TCP_ULP, "absent", 6));
    OBSERVE(setsockopt(server, SOL_SOCKET, SO_TIMESTAMP, NULL, sizeof(int)));
    OBSERVE(setsockopt(server, SOL_SOCKET, SO_TIMESTAMP, "\1", 1));
    OBSERVE(set(server, SOL_SOCKET, SO_ATTACH_FILTER, 1));
    OBSERVE(ioctl(server, UNKNOWN_IOCTL, &number));
    take_text(server, "unread");
}

static void refused_calls(void)
{
    after_and_before_upgrade(make_refused_calls);
}

static void count_queued_bytes(void)
{
    REQUIRE(set(server, IPPROTO_TCP, TCP_INQ, 1) == 0);
    deliver("abcdefghijklmnopqrstuvwxyz0123456789");
    read_message(3, 64, MSG_PEEK);
    read_message(0, 64, 0);
    read_message(2, 64, MSG_TRUNC);
    for (size_t room = 0; room <= CMSG_SPACE(sizeof(int)); room++)
        read_message(1, room, 0);

    char bytes[2][2];
    struct {
        struct cmsghdr header;
        int count;
    } controls[2];
    struct iovec parts[] = { { bytes[0], 2 }, { bytes[1], 2 } };
    struct mmsghdr messages[2];
    for (int index = 0; index < 2; index++)
        messages[index].msg_hdr = (struct msghdr){ NULL, 0, parts + index, 1, controls + index, sizeof *controls, 0 };
    REQUIRE(recvmmsg(server, messages, 2, 0, NULL) == 2 && controls[0].count == 7 && controls[1].count == 5);
    read_message(64, 64, 0);
    read_message(64, 64, MSG_DONTWAIT);
    REQUIRE(set(server, IPPROTO_TCP, TCP_INQ, 0) == 0);
    deliver("off");
    read_message(64, 64, 0);
}

static void inq_counts(void)
{
    after_and_before_upgrade(count_queued_bytes);
}

static void inq_at_the_end(void)
{
    for (int ending = 0; ending < 3; ending++) {
        connect_with(&(struct setting){ IPPROTO_TCP, TCP_INQ, 1 }, 1);
        prove_ring();
        deliver("last");
        if (ending == 2)
            REQUIRE(setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger)) == 0);
        REQUIRE((ending == 0 ? shutdown(client, SHUT_WR) : close(client)) == 0);
        wait_for_event(server, POLLRDHUP);
        for (int call = 0; call < 4; call++)
            read_message(2, 64, 0);
    }
}

/* The pair has ring bytes left over, since a process that forks leaves its rings. */
/* The server's end becomes a proxy socket, if it has unread ring bytes. */
static void start_proxy(void)
{
    REQUIRE(set(server, SOL_SOCKET, SO_RCVLOWAT, 2) == 0 && set(server, SOL_SOCKET, SO_RCVLOWAT, 1) == 0);
}

static void stay_on_ring(void)
{
}

/* Runs `body` with `text` unread: on the ring, left over from it, and behind a proxy socket. */
static void with_unread(const char *text, void (*body)(void))
{
    void (*const stages[])(void) = { stay_on_ring, fork_and_reap, start_proxy };
    for (size_t stage = 0; stage < sizeof stages / sizeof *stages; stage++) {
        new_upgraded_pair();
        deliver(text);
        stages[stage]();
        body();
    }
}

static void peek_in_steps(void)
{
    char peeked[4] = "";
    /* Linux has it for TCP since 6.9. */
    bool has_offset = OBSERVE(set(server, SOL_SOCKET, SO_PEEK_OFF, 1)) == 0;
    for (int step = 0; step < 2; step++) {
        REQUIRE(recv(server, peeked, 3, MSG_PEEK) == 3);
        puts(peeked);
    }
    REQUIRE(epoll_wait(epoll_set, &(struct epoll_event){ 0 }, 1, 0) == 1);
    take_text(server, "012");
    OBSERVE(get(server, SOL_SOCKET, SO_PEEK_OFF));
    take_text(server, "3456789");
    if (has_offset)
        prove_tcp_by(client, one_round_trip);
}

static void peek_offset(void)
{
    with_unread("0123456789", peek_in_steps);
}

static void receive_by_mapping(void)
{
    char copied[64] = "";
    void *window = mmap(NULL, 1 << 16, PROT_READ, MAP_SHARED, server, 0);
    struct tcp_zerocopy_receive request = { .address = (uintptr_t)window, .length = 1 << 16 };
    request.copybuf_address = (uintptr_t)copied;
    request.copybuf_len = sizeof copied;
    socklen_t length = sizeof request;
    REQUIRE(window != MAP_FAILED && getsockopt(server, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &request, &length) == 0);
    REQUIRE(request.copybuf_len == 6 && strcmp(copied, "unread") == 0);
    prove_tcp_by(client, one_round_trip);
}

static void zero_copy_receive(void)
{
    with_unread("unread", receive_by_mapping);
}

static void look_at_the_queue(void)
{
    char queued[16] = "";
    /* Repair mode needs CAP_NET_ADMIN. */
    if (OBSERVE(set(server, IPPROTO_TCP, TCP_REPAIR, 1)) == 0) {
        OBSERVE(recv(server, queued, sizeof queued, 0));
        REQUIRE(set(server, IPPROTO_TCP, TCP_REPAIR_QUEUE, TCP_RECV_QUEUE) == 0);
        REQUIRE(recv(server, queued, sizeof queued, MSG_PEEK) == 6 && strcmp(queued, "unread") == 0);
        REQUIRE(set(server, IPPROTO_TCP, TCP_REPAIR, 0) == 0);
    }
    take_text(server, "unread");
    one_round_trip();
}

static void repair_mode(void)
{
    with_unread("unread", look_at_the_queue);
}

static void stamp_a_send(void)
{
    char control[256];
    struct mmsghdr report = { { .msg_control = control, .msg_controllen = sizeof control }, 0 };
    int stamps = SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;
    REQUIRE(set(server, SOL_SOCKET, SO_TIMESTAMPING, stamps) == 0);
    pass_byte(server, client, '!');
    wait_for_event(server, POLLERR);
    REQUIRE(recvmmsg(server, &report, 1, MSG_ERRQUEUE, NULL) == 1);
    REQUIRE(CMSG_FIRSTHDR(&report.msg_hdr)->cmsg_type == SO_TIMESTAMPING);
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

static void timestamps(void)
{
    with_unread("unread", stamp_a_send);
}

/* The key is for the peer's address, and would cut off a proxy socket from its relay. */
static void sign_both_ends(void)
{
    struct tcp_md5sig key = { .tcpm_keylen = 3, .tcpm_key = "key" };
    for (int end = 0; end < 2; end++) {
        socklen_t length = sizeof key.tcpm_addr;
        REQUIRE(getpeername(end ? client : server, (struct sockaddr *)&key.tcpm_addr, &length) == 0);
        REQUIRE(setsockopt(end ? client : server, IPPROTO_TCP, TCP_MD5SIG, &key, sizeof key) == 0);
    }
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

static void filter_everything(void)
{
    struct sock_fprog filter = { 1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0) };
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) == 0);
    take_text(server, "unread");
    put_text(client, "held back");
    REQUIRE(poll(&(struct pollfd){ server, POLLIN, 0 }, 1, QUIET_MICROSECONDS / 1000) == 0);
    REQUIRE(set(server, SOL_SOCKET, SO_DETACH_FILTER, 0) == 0);
    take_text(server, "held back");
}

static void packet_options(void)
{
    with_unread("unread", sign_both_ends);
    with_unread("unread", filter_everything);
}

static void options_of_a_proxy(void)
{
    connect_with(ordinary, ORDINARY);
    prove_ring();
    int cookie = get(server, SOL_SOCKET, SO_COOKIE);
    REQUIRE(set(server, IPPROTO_TCP, TCP_LINGER2, 7) == 0 && fcntl(server, F_SETSIG, SIGUSR1) == 0);
    deliver("unread");
    start_proxy();
    for (const struct setting *each = ordinary; each < ordinary + ORDINARY; each++)
        OBSERVE(get(server, each->level, each->name));
    REQUIRE(get(server, IPPROTO_TCP, TCP_LINGER2) == 7 && fcntl(server, F_GETSIG) == SIGUSR1);
    REQUIRE(get(server, SOL_SOCKET, SO_COOKIE) == cookie && get(server, SOL_SOCKET, SO_OOBINLINE) == 0);
    read_message(6, 64, 0);
    prove_ring();
}

static void autotuned_buffers_of_a_proxy(void)
{
    int receive = get(server, SOL_SOCKET, SO_RCVBUF), send = get(server, SOL_SOCKET, SO_SNDBUF);
    deliver("unread");
    start_proxy();
    REQUIRE(get(server, SOL_SOCKET, SO_RCVBUF) == receive && get(server, SOL_SOCKET, SO_SNDBUF) == send);
    REQUIRE(set(server, SOL_SOCKET, SO_SNDBUF, 50000) == 0);
    OBSERVE(get(server, SOL_SOCKET, SO_SNDBUF));
    take_text(server, "unread");
    prove_ring();
    OBSERVE(get(server, SOL_SOCKET, SO_SNDBUF));
    OBSERVE(get(server, SOL_SOCKET, SO_BUF_LOCK));
}

/* Only root can set these. The second round has given root up by the time that it needs a proxy. */
static void privileged_options_of_a_proxy(void)
{
    static const struct setting settings[] = {
        { SOL_SOCKET, SO_MARK, 5 }, { SOL_SOCKET, SO_PRIORITY, 9 }, { SOL_SOCKET, SO_RCVBUFFORCE, 20 << 20 }, { SOL_SOCKET, SO_SNDBUFFORCE, 21 << 20 },
    };
    static const int names[] = { SO_MARK, SO_PRIORITY, SO_RCVBUF, SO_SNDBUF };
    for (int round = 0; round < 2; round++) {
        int before[4];
        connect_with(settings, 4);
        for (int index = 0; index < 4; index++)
            before[index] = get(server, SOL_SOCKET, names[index]);
        prove_ring();
        deliver("unread");
        if (round == 1)
            OBSERVE(seteuid(65534));
        start_proxy();
        for (int index = 0; index < 4; index++)
            REQUIRE(get(server, SOL_SOCKET, names[index]) == before[index]);
        take_text(server, "unread");
        for (int pause = 0; pause < 5; pause++, usleep(QUIET_MICROSECONDS))
            round_trips(WARM_UP_ROUND_TRIPS);
        for (int index = 0; index < 4; index++)
            REQUIRE(get(server, SOL_SOCKET, names[index]) == before[index]);
    }
}

static void discard_and_fault(void)
{
    char bytes[8] = "";
    void *volatile null = NULL, *volatile unmapped = (void *)8, *volatile kernels = (void *)-4096L;
    volatile size_t endless = SIZE_MAX;
    struct iovec nowhere[] = { { null, 1 }, { unmapped, 1 } }, too_high = { kernels, 1 };
    struct iovec partly[] = { { bytes, 2 }, { null, 2 } };
    struct mmsghdr many[] = { { { .msg_iov = nowhere, .msg_iovlen = 2 }, 0 }, { { .msg_iov = nowhere, .msg_iovlen = 1 }, 0 } };
    deliver("abcdefghijklmnop");
    OBSERVE(recv(server, null, 1, MSG_TRUNC));
    OBSERVE(recvfrom(server, unmapped, 1, MSG_TRUNC, NULL, NULL));
    OBSERVE(recv(server, kernels, 1, MSG_TRUNC));
    OBSERVE(recv(server, kernels, 1, 0));
    OBSERVE(recv(server, null, endless, MSG_TRUNC | MSG_PEEK));
    OBSERVE(recvmsg(server, &many[0].msg_hdr, MSG_TRUNC | MSG_WAITALL));
    OBSERVE(recvmsg(server, &(struct msghdr){ .msg_iov = &too_high, .msg_iovlen = 1 }, MSG_TRUNC));
    OBSERVE(recvmmsg(server, many, 2, MSG_TRUNC, NULL));
    OBSERVE(recvmsg(server, &many[1].msg_hdr, 0));
    OBSERVE(readv(server, partly, 2));
    take_text(server, "hijklmn");
    OBSERVE(readv(server, partly, 2));
    puts(bytes);
    OBSERVE(recv(server, null, 1, MSG_DONTWAIT));
}

static void bad_buffers(void)
{
    after_and_before_upgrade(discard_and_fault);
}

static void read_with_each_flag(void)
{
    char byte;
    for (int bit = 31; bit >= 0; bit--)
        printf("%d: %zd\n", bit, recv(server, &byte, 1, (int)(1u << bit) | MSG_PEEK | MSG_DONTWAIT));
    take_text(server, "unread");
    one_round_trip();
}

static void read_flags(void)
{
    with_unread("unread", read_with_each_flag);
}

const struct scenario scenarios[] = {
    { SCENARIO(ordinary_options), .test = "options_that_ordinary_programs_set_keep_the_ring" },
    { SCENARIO(fast_open), .test = "a_connection_with_data_in_its_syn_upgrades" },
    { SCENARIO(new_timeouts), .test = "the_new_form_of_a_timeout_is_obeyed" },
    { SCENARIO(refused_calls), .test = "a_call_that_linux_refuses_keeps_the_ring" },
    { SCENARIO(inq_counts), .test = "tcp_inq_counts_ring_bytes" },
    { SCENARIO(inq_at_the_end), .test = "tcp_inq_is_inherited_and_counts_the_end_of_file" },
    { SCENARIO(peek_offset), .test = "a_peek_offset_applies_to_unread_bytes" },
    { SCENARIO(zero_copy_receive), .test = "a_zero_copy_receive_takes_unread_bytes" },
    { SCENARIO(repair_mode), .test = "repair_mode_shows_unread_bytes" },
    { SCENARIO(timestamps), .test = "timestamps_start_beside_unread_bytes" },
    { SCENARIO(packet_options), .test = "signatures_and_filters_act_on_the_real_connection" },
    { SCENARIO(options_of_a_proxy), .test = "a_proxy_socket_has_the_programs_options" },
    { SCENARIO(autotuned_buffers_of_a_proxy), .test = "a_proxy_socket_shows_the_real_buffer_sizes" },
    { SCENARIO(privileged_options_of_a_proxy), .test = "privileged_options_outlast_a_proxy_socket" },
    { SCENARIO(bad_buffers), .test = "bad_buffers_discard_or_fault_as_on_linux" },
    { SCENARIO(read_flags), .test = "each_read_flag_sees_unread_bytes" },
    { 0 },
};
