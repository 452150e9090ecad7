/* Programs that lower their own limits, and then give a socket to a reader beyond the hooks. */
#include "connection.h"
#include "transcript.h"
#include "isolation.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

static void limit(int resource, rlim_t value)
{
    REQUIRE(setrlimit(resource, &(struct rlimit){ value, value }) == 0);
}

/* Such a user has no other process, so `RLIMIT_NPROC` counts this scenario's alone. */
static void become_a_new_user(void)
{
    if (geteuid() != 0) {
        puts("warning: only root can change its user");
        exit(0);
    }
    REQUIRE(setuid(2000000 + getpid()) == 0);
}

static void upgrade_as_a_new_user(void)
{
    become_a_new_user();
    connect_pair();
    prove_ring();
}

static void read_by_a_stream(const char *expected)
{
    char line[32];
    FILE *input = fdopen(server, "r");
    REQUIRE(input && fgets(line, sizeof line, input) && strcmp(line, expected) == 0);
    one_round_trip();
}

static void lower_between_two_arrivals(void (*lower)(void))
{
    deliver("before, ");
    lower();
    put_text(client, "after\n");
    read_by_a_stream("before, after\n");
}

/* The calls give the connection time to upgrade again, or to take the real socket back from its relay. */
static void lower_long_before_an_arrival(void (*lower)(void))
{
    deliver("before");
    lower();
    take_text(server, "before");
    round_trips(5 * WARM_UP_ROUND_TRIPS);
    deliver("after\n");
    read_by_a_stream("after\n");
}

static void in_a_child(void (*order)(void (*)(void)), void (*lower)(void))
{
    pid_t child = fork();
    if (child == 0) {
        alarm(TIMEOUT_SECONDS);
        upgrade_as_a_new_user();
        order(lower);
        exit(0);
    }
    REQUIRE(status_of(child) == 0);
}

static void in_both_orders(void (*lower)(void))
{
    in_a_child(lower_between_two_arrivals, lower);
    in_a_child(lower_long_before_an_arrival, lower);
}

static void no_processes(void)
{
    limit(RLIMIT_NPROC, 0);
}

static void no_processes_softly_by_prlimit(void)
{
    struct rlimit now;
    REQUIRE(getrlimit(RLIMIT_NPROC, &now) == 0);
    REQUIRE(prlimit(getpid(), RLIMIT_NPROC, &(struct rlimit){ 1, now.rlim_max }, NULL) == 0);
}

static void one_process_to_spare_by_syscall(void)
{
    REQUIRE(syscall(SYS_prlimit64, 0, RLIMIT_NPROC, &(struct rlimit){ 2, 2 }, NULL) == 0);
}

static void lower_processes(void)
{
    in_both_orders(no_processes);
    in_both_orders(no_processes_softly_by_prlimit);
    in_both_orders(one_process_to_spare_by_syscall);
}

static void limit_softly(int resource, rlim_t value)
{
    struct rlimit now;
    REQUIRE(getrlimit(resource, &now) == 0 && setrlimit(resource, &(struct rlimit){ value, now.rlim_max }) == 0);
}

static void no_fds_softly(void)
{
    limit_softly(RLIMIT_NOFILE, 0);
}

static void no_fds(void)
{
    limit(RLIMIT_NOFILE, 0);
}

static void two_fds_to_spare(void)
{
    int lowest_free = dup(STDIN_FILENO);
    REQUIRE(close(lowest_free) == 0);
    REQUIRE(syscall(SYS_setrlimit, RLIMIT_NOFILE, &(struct rlimit){ lowest_free + 2, lowest_free + 2 }) == 0);
}

static void a_limit_below_the_socket(void)
{
    REQUIRE(dup2(server, 600) == 600 && close(server) == 0);
    server = 600;
    limit(RLIMIT_NOFILE, 512);
}

static void lower_fds(void)
{
    in_both_orders(no_fds);
    in_both_orders(no_fds_softly);
    in_both_orders(two_fds_to_spare);
    in_both_orders(a_limit_below_the_socket);
}

/* A stream takes memory from what the heap has already. */
static void start_the_heap(void)
{
    void *volatile memory = malloc(64 << 10);
    free(memory);
}

static void no_address_space(void)
{
    limit(RLIMIT_AS, 0);
}

static void no_address_space_softly(void)
{
    limit_softly(RLIMIT_AS, 0);
}

static void lower_address_space(void)
{
    start_the_heap();
    in_both_orders(no_address_space);
    in_both_orders(no_address_space_softly);
}

static void openssh_sandbox(void)
{
    limit(RLIMIT_FSIZE, 0);
    limit(RLIMIT_NOFILE, 0);
    limit(RLIMIT_NPROC, 0);
}

static void enter_opensshs_sandbox(void)
{
    in_both_orders(openssh_sandbox);
}

static void limits_that_a_relay_can_do_without(void)
{
    limit(RLIMIT_FSIZE, 0);
    limit(RLIMIT_SIGPENDING, 0);
    limit(RLIMIT_MEMLOCK, 0);
    limit(RLIMIT_CPU, 60);
}

static void lower_other_limits(void)
{
    in_both_orders(limits_that_a_relay_can_do_without);
}

static void change_user_under_a_limit(void)
{
    /* The limit does not bind root, whose connection therefore keeps its ring. */
    no_processes();
    if (geteuid() == 0)
        prove_ring();
    lower_between_two_arrivals(become_a_new_user);
}

static void exec_with_no_processes(void)
{
    upgrade_as_a_new_user();
    deliver("read by the new program\n");
    no_processes();
    REQUIRE(dup2(server, STDIN_FILENO) == STDIN_FILENO && dup2(client, 9) == 9);
    execlp("sh", "sh", "-c", "read first && echo later >&9 && read second && echo $first, $second", NULL);
    REQUIRE(false);
}

static void pass_on_with_no_processes(void)
{
    int channel[2];
    upgrade_as_a_new_user();
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
    deliver("unread");
    no_processes();
    send_fd(channel[0], server);
    server = receive_fd(channel[1]);
    take_text(server, "unread");
    one_round_trip();
}

static void want_the_last_process(void)
{
    upgrade_as_a_new_user();
    deliver("unread");
    limit(RLIMIT_NPROC, 2);
    fork_and_reap();
    take_text(server, "unread");
    connect_pair();
    prove_tcp_by(client, one_round_trip);
    deliver("line\n");
    read_by_a_stream("line\n");
    fork_and_reap();
}

static void *sleep_for_ever(void *unused)
{
    pause();
    return unused;
}

static int start_threads_until_refused(void)
{
    int count = 0;
    for (pthread_t thread; pthread_create(&thread, NULL, sleep_for_ever, NULL) == 0;)
        count++;
    return count;
}

static void want_a_relays_process(void)
{
    upgrade_as_a_new_user();
    /* The relay is then reaped here, and not whenever process 1 comes to it. */
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    deliver("unread");
    /* Unread bytes go to a relay before any filter. */
    filter_call(SYS_reboot, SECCOMP_RET_ERRNO | EPERM);
    limit(RLIMIT_NPROC, 4);
    take_text(server, "unread");
    REQUIRE(start_threads_until_refused() == 3);
    one_round_trip();
}

static void use_up_soft_limits(void)
{
    struct rlimit processes = { 4, 50 }, fds = { 128, 256 };
    upgrade_as_a_new_user();
    REQUIRE(setrlimit(RLIMIT_NPROC, &processes) == 0 && setrlimit(RLIMIT_NOFILE, &fds) == 0);
    deliver("unread\n");
    REQUIRE(start_threads_until_refused() == 3);
    while (dup(STDIN_FILENO) >= 0)
        ;
    read_by_a_stream("unread\n");
    REQUIRE(getrlimit(RLIMIT_NPROC, &processes) == 0 && processes.rlim_cur == 4);
    REQUIRE(getrlimit(RLIMIT_NOFILE, &fds) == 0 && fds.rlim_cur == 128);
}

/* The cgroup is made below the scenario's own, in version 1's hierarchy or else version 2's. */
static bool make_pids_cgroup(char *folder)
{
    char line[512], own[400], file[600];
    FILE *list = fopen("/proc/self/cgroup", "r");
    for (*folder = 0; list && !*folder && fgets(line, sizeof line, list);) {
        if (sscanf(line, "%*d:pids:%399s", own) == 1)
            sprintf(folder, "/sys/fs/cgroup/pids%s/rsocket-test-%d", own, getpid());
        else if (sscanf(line, "0::%399s", own) == 1)
            sprintf(folder, "/sys/fs/cgroup%s/rsocket-test-%d", own, getpid());
    }
    sprintf(file, "%s/pids.max", folder);
    if (mkdir(folder, 0700) != 0)
        return false;
    if (access(file, W_OK) != 0)
        return rmdir(folder), false;
    write_file(file, "2");
    return true;
}

static void start_in_a_small_cgroup(void)
{
    char folder[512], file[600];
    if (!make_pids_cgroup(folder))
        return (void)puts("warning: no pids cgroup can be made here");
    pid_t child = fork();
    if (child == 0) {
        sprintf(file, "%s/cgroup.procs", folder);
        write_file(file, "0");
        execl("/proc/self/exe", "lowered_limits", "in", "cgroup", NULL);
    }
    int status = status_of(child);
    for (int tries = 0; rmdir(folder) != 0; usleep(10000))
        REQUIRE(++tries < 100 * TIMEOUT_SECONDS);
    REQUIRE(status == 0);
}

/* This constructor runs before `main`, which requires the ring. */
__attribute__((constructor)) static void run_in_the_cgroup(int count, char **arguments)
{
    if (count != 3 || strcmp(arguments[1], "in") != 0)
        return;
    connect_pair();
    prove_tcp_by(client, one_round_trip);
    deliver("line\n");
    read_by_a_stream("line\n");
    fork_and_reap();
    exit(0);
}

static void lower_with_room_to_spare(void)
{
    struct rlimit processes;
    upgrade_as_a_new_user();
    deliver("unread");
    unsigned long long before = tcp_bytes(client);
    limit(RLIMIT_NPROC, 50);
    limit(RLIMIT_NOFILE, 256);
    limit(RLIMIT_AS, 1ul << 40);
    take_text(server, "unread");
    REQUIRE(round_trips(1) == before || !is_preloaded());
    REQUIRE(getrlimit(RLIMIT_NPROC, &processes) == 0);
    REQUIRE(setrlimit(RLIMIT_NPROC, &(struct rlimit){ 0, processes.rlim_max }) == 0);
    prove_tcp_by(client, one_round_trip);
    REQUIRE(setrlimit(RLIMIT_NPROC, &processes) == 0);
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(lower_processes), .test = "a_lower_limit_on_processes_costs_no_reset",
        .not_on_nic = "the service thread of a NIC counts as one more of the user's processes" },
    { SCENARIO(lower_fds), .test = "a_lower_limit_on_fds_costs_no_reset" },
    { SCENARIO(lower_address_space), .test = "a_lower_limit_on_address_space_costs_no_reset" },
    { SCENARIO(enter_opensshs_sandbox), .test = "opensshs_rlimit_sandbox_costs_no_reset" },
    { SCENARIO(lower_other_limits), .test = "other_lower_limits_cost_no_reset_or_signal" },
    { SCENARIO(change_user_under_a_limit), .test = "a_change_to_a_user_with_no_processes_costs_no_reset" },
    { SCENARIO(exec_with_no_processes), .test = "a_new_program_gets_unread_bytes_with_no_process_to_spare" },
    { SCENARIO(pass_on_with_no_processes), .test = "a_passed_socket_has_its_unread_bytes_with_no_process_to_spare" },
    { SCENARIO(want_the_last_process), .test = "the_last_process_is_the_programs",
        .not_on_nic = "the service thread of a NIC counts as one more of the user's processes" },
    { SCENARIO(want_a_relays_process), .test = "an_idle_relay_gives_its_process_to_the_program",
        .not_on_nic = "the service thread of a NIC counts as one more of the user's processes" },
    { SCENARIO(use_up_soft_limits), .test = "soft_limits_that_are_used_up_cost_no_reset",
        .not_on_nic = "the service thread of a NIC counts as one more of the user's processes" },
    { SCENARIO(start_in_a_small_cgroup), .test = "the_last_process_of_a_cgroup_is_the_programs" },
    { SCENARIO(lower_with_room_to_spare), .test = "a_limit_with_room_to_spare_keeps_the_ring" },
    { 0 },
};
