/* Socket options that are turned off again, and calls that touch no bytes: neither keeps a connection on TCP. */
#include "connection.h"
#include "transcript.h"

#include <linux/filter.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

enum { IPT_SO_GET_INFO = 64, UNKNOWN_IP_OPTION = 97 };

static void set(int socket, int level, int name, int value)
{
    REQUIRE(setsockopt(socket, level, name, &value, sizeof value) == 0);
}

static void leave_unread(void)
{
    char byte;
    REQUIRE(write(client, "u", 1) == 1 && recv(server, &byte, 1, MSG_PEEK) == 1);
}

static void take_unread(void)
{
    char byte;
    REQUIRE(read(server, &byte, 1) == 1 && byte == 'u');
}

static void off_again(void)
{
    const struct {
        int level, name, on, off;
    } options[] = { { SOL_SOCKET, SO_TIMESTAMP, 1, 0 }, { SOL_SOCKET, SO_PEEK_OFF, 0, -1 }, { IPPROTO_IP, IP_MINTTL, 1, 0 } };
    for (size_t index = 0; index < sizeof options / sizeof *options; index++) {
        connect_pair();
        prove_ring();
        leave_unread();
        set(server, options[index].level, options[index].name, options[index].on);
        take_unread();
        prove_tcp_by(client, one_round_trip);
        set(server, options[index].level, options[index].name, options[index].off);
        prove_ring();
    }
}

static void one_of_two_off(void)
{
    connect_pair();
    prove_ring();
    set(server, IPPROTO_IP, IP_MINTTL, 1);
    set(server, SOL_SOCKET, SO_TIMESTAMP, 1);
    set(server, SOL_SOCKET, SO_TIMESTAMP, 0);
    prove_tcp_by(client, one_round_trip);
    set(server, IPPROTO_IP, IP_MINTTL, 0);
    prove_ring();
}

static void listeners_filter(void)
{
    struct sockaddr_in address;
    struct sock_fprog filter = { 1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, ~0u) };
    int listener = open_listener(&address);
    set(listener, SOL_SOCKET, SO_TIMESTAMP, 1);
    REQUIRE(setsockopt(listener, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) == 0);
    set(listener, SOL_SOCKET, SO_TIMESTAMP, 0);
    client = dial(&address);
    REQUIRE((server = accept(listener, NULL, NULL)) >= 0);
    prove_tcp_by(client, one_round_trip);
}

static void questions(void)
{
    char answer[256] = { 0 };
    connect_pair();
    prove_ring();
    leave_unread();
    OBSERVE(ioctl(server, FIGETBSZ, answer));
    OBSERVE(ioctl(server, FICLONERANGE, answer));
    OBSERVE(ioctl(server, FIDEDUPERANGE, answer));
    OBSERVE(ioctl(server, FS_IOC_GETFLAGS, answer));
    OBSERVE(getsockopt(server, IPPROTO_IP, IPT_SO_GET_INFO, answer, &(socklen_t){ 4 }));
    OBSERVE(getsockopt(server, IPPROTO_IP, UNKNOWN_IP_OPTION, answer, &(socklen_t){ 4 }));
    take_unread();
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(off_again), .test = "an_option_that_is_turned_off_gives_the_ring_back" },
    { SCENARIO(one_of_two_off), .test = "an_option_that_is_still_on_keeps_tcp" },
    { SCENARIO(listeners_filter), .test = "a_passing_option_does_not_hide_a_listeners_filter" },
    { SCENARIO(questions), .test = "questions_about_files_and_firewalls_keep_the_ring" },
    { 0 },
};
