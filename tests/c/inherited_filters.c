/* Programs that start other processes under a filter which they inherit, and which kills for a call that they never make. */
#include "connection.h"
#include "transcript.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void run_under_filter(unsigned call, const char *part)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, steps }) == 0);
        REQUIRE(execl("/proc/self/exe", "inherited_filters", "child", part, NULL) == 0);
    }
    REQUIRE(status_of(child) == 0);
}

static void start_children(void)
{
    pid_t child;
    REQUIRE(epoll_create1(0) >= 0 && socket(AF_INET, SOCK_STREAM, 0) >= 0);
    fork_and_reap();
    REQUIRE(posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){ "true", NULL }, environ) == 0);
    REQUIRE(status_of(child) == 0);
    connect_pair();
}

static void start_children_and_upgrade(void)
{
    start_children();
    prove_ring();
}

static void start_children_on_tcp(void)
{
    start_children();
    prove_tcp_by(client, one_round_trip);
}

/* A probe that became the namespace's first process would end it. */
static void start_a_pid_namespace(void)
{
    REQUIRE(epoll_create1(0) >= 0 && socket(AF_INET, SOCK_STREAM, 0) >= 0);
    OBSERVE(unshare(CLONE_NEWUSER | CLONE_NEWPID));
    fork_and_reap();
}

/* This constructor runs before `main`, which would upgrade a connection first. */
__attribute__((constructor)) static void run_part(int count, char **arguments)
{
    if (count != 3 || strcmp(arguments[1], "child") != 0)
        return;
    alarm(TIMEOUT_SECONDS);
    if (strcmp(arguments[2], "start_children_and_upgrade") == 0)
        start_children_and_upgrade();
    else if (strcmp(arguments[2], "start_children_on_tcp") == 0)
        start_children_on_tcp();
    else
        start_a_pid_namespace();
    exit(0);
}

static void spare_calls(void)
{
    const unsigned calls[] = { SYS_shmget, SYS_shmat, SYS_shmctl, SYS_get_robust_list };
    for (size_t index = 0; index < sizeof calls / sizeof *calls; index++)
        run_under_filter(calls[index], "start_children_and_upgrade");
    run_under_filter(SYS_shmget, "start_a_pid_namespace");
}

static void needed_calls(void)
{
    run_under_filter(SYS_eventfd2, "start_children_on_tcp");
    run_under_filter(SYS_memfd_create, "start_children_on_tcp");
}

const struct scenario scenarios[] = {
    { SCENARIO(spare_calls), .test = "an_inherited_filter_that_kills_for_a_spare_call_keeps_the_ring" },
    { SCENARIO(needed_calls), .test = "an_inherited_filter_that_kills_for_a_needed_call_leaves_tcp" },
    { 0 },
};
