/* Who may have a port below 1024. It starts as root in a network namespace of its own, and prints
 * what it sees, which in native mode must be what it sees on the kernel's TCP. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenario_list.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define SHOW(call) show(#call, (call))

enum { USER = 70001 };

static void fail(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s does not hold (errno: %s)\n", line, condition, strerror(errno));
    _exit(1);
}

static void show(const char *call, int result)
{
    printf("%s: %s\n", call, result < 0 ? strerrorname_np(errno) : "ok");
}

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
}

static int bound_to(int port)
{
    struct sockaddr_in address = loopback(port);
    int bound = socket(AF_INET, SOCK_STREAM, 0);
    return bind(bound, &address, sizeof address) == 0 ? bound : -1;
}

static void call(int client, int port)
{
    struct sockaddr_in address = loopback(port);
    REQUIRE(connect(client, &address, sizeof address) == 0 && write(client, "x", 1) == 1);
}

static void answer(int listener)
{
    struct sockaddr_in peer;
    char byte;
    int server = accept(listener, &peer, &(socklen_t){ sizeof peer });
    REQUIRE(server >= 0 && read(server, &byte, 1) == 1 && byte == 'x');
    printf("a call from port %d\n", ntohs(peer.sin_port) < 1024 ? ntohs(peer.sin_port) : 0);
}

static void serve_itself(void)
{
    int listener = bound_to(443);
    REQUIRE(listen(listener, 1) == 0);
    call(bound_to(700), 443);
    answer(listener);
}

static void without_the_right(void)
{
    REQUIRE(bound_to(80) >= 0 && setuid(USER) == 0);
    SHOW(bound_to(22));
    SHOW(bound_to(80));
    SHOW(bound_to(1023));
    SHOW(bound_to(1024));
}

static void in_a_user_namespace(void)
{
    REQUIRE(unshare(CLONE_NEWUSER) == 0);
    SHOW(bound_to(22));
}

static void with_only_the_capability(void)
{
    struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
    struct __user_cap_data_struct sets[2] = { { 1 << CAP_NET_BIND_SERVICE, 1 << CAP_NET_BIND_SERVICE, 0 } };
    REQUIRE(prctl(PR_SET_KEEPCAPS, 1) == 0 && setuid(USER) == 0 && syscall(SYS_capset, &header, sets) == 0);
    serve_itself();
}

static void after_dropping_privileges(void)
{
    int early = bound_to(22), late = bound_to(23), client = bound_to(701);
    REQUIRE(listen(early, 1) == 0 && setuid(USER) == 0 && listen(late, 1) == 0);
    call(client, 22);
    answer(early);
    REQUIRE(shutdown(late, SHUT_RD) == 0 && listen(late, 1) == 0);
    call(bound_to(0), 23);
    answer(late);
}

static void in_a_worker(void)
{
    int listener = bound_to(25), ready[2], status;
    char byte;
    REQUIRE(pipe(ready) == 0);
    pid_t worker = fork();
    if (worker == 0) {
        REQUIRE(read(ready[0], &byte, 1) == 1 && setuid(USER) == 0 && listen(listener, 1) == 0);
        call(bound_to(0), 25);
        answer(listener);
        exit(0);
    }
    REQUIRE(close(listener) == 0 && write(ready[1], "", 1) == 1);
    REQUIRE(waitpid(worker, &status, 0) == worker && status == 0);
}

static void beside_a_udp_server(void)
{
    struct sockaddr_in any = { AF_INET, htons(443), { INADDR_ANY }, { 0 } };
    serve_itself();
    SHOW(bind(socket(AF_INET, SOCK_DGRAM, 0), &any, sizeof any));
    any.sin_port = htons(1);
    SHOW(bind(socket(AF_INET, SOCK_DGRAM, 0), &any, sizeof any));
}

static void set_first_unprivileged_port(int port)
{
    FILE *setting = fopen("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w");
    REQUIRE(setting && fprintf(setting, "%d", port) > 0 && fclose(setting) == 0);
}

static void with_a_higher_threshold(void)
{
    set_first_unprivileged_port(3000);
    REQUIRE(setuid(USER) == 0);
    SHOW(bound_to(2999));
    SHOW(bound_to(3000));
}

static void with_a_lower_threshold(void)
{
    set_first_unprivileged_port(443);
    REQUIRE(setuid(USER) == 0);
    SHOW(bound_to(442));
    serve_itself();
}

/* The working folder has no /proc. */
static void lose_proc(void)
{
    REQUIRE(chroot(".") == 0 && access("/proc/self", F_OK) != 0);
}

static void call_and_answer(int listener, int port)
{
    call(bound_to(0), port);
    answer(listener);
}

static void in_a_chroot(void)
{
    int listener = bound_to(22);
    lose_proc();
    REQUIRE(setuid(USER) == 0 && listen(listener, 1) == 0);
    call_and_answer(listener, 22);
    SHOW(bound_to(23));
}

static void in_a_chroot_with_a_lower_threshold(void)
{
    set_first_unprivileged_port(443);
    REQUIRE(seteuid(USER) == 0);
    int listener = bound_to(600);
    REQUIRE(listen(listener, 1) == 0 && seteuid(0) == 0);
    lose_proc();
    REQUIRE(setuid(USER) == 0);
    call_and_answer(listener, 600);
    SHOW(bound_to(442));
    serve_itself();
}

static void after_the_threshold_rises(void)
{
    set_first_unprivileged_port(0);
    REQUIRE(seteuid(USER) == 0);
    int listener = bound_to(80);
    REQUIRE(listen(listener, 1) == 0 && seteuid(0) == 0);
    set_first_unprivileged_port(1024);
    call_and_answer(listener, 80);
}

const struct scenario scenarios[] = {
    { SCENARIO(without_the_right), .test = "without_the_right" },
    { SCENARIO(in_a_user_namespace), .test = "in_a_user_namespace" },
    { SCENARIO(with_only_the_capability), .test = "with_only_the_capability" },
    { SCENARIO(after_dropping_privileges), .test = "after_dropping_privileges" },
    { SCENARIO(in_a_worker), .test = "in_a_worker" },
    { SCENARIO(beside_a_udp_server), .test = "beside_a_udp_server" },
    { SCENARIO(with_a_higher_threshold), .test = "with_a_higher_threshold" },
    { SCENARIO(with_a_lower_threshold), .test = "with_a_lower_threshold" },
    { SCENARIO(in_a_chroot), .test = "in_a_chroot" },
    { SCENARIO(in_a_chroot_with_a_lower_threshold), .test = "in_a_chroot_with_a_lower_threshold" },
    { SCENARIO(after_the_threshold_rises), .test = "after_the_threshold_rises" },
    { 0 },
};

int main(int count, char **arguments)
{
    const struct scenario *scenario = count == 2 ? find_scenario(arguments[1]) : NULL;
    REQUIRE(scenario);
    setvbuf(stdout, NULL, _IOLBF, 0);
    scenario->run();
    return 0;
}
