/* Processes that hold a socket where neither a timeout nor a pid could track them: stopped, or with a duplicate pid. */
#include "connection.h"
#include "relatives.h"

#include <sched.h>
#include <spawn.h>
#include <sys/ptrace.h>

enum { INHERITORS_SOCKET = 100, INHERITORS_CHANNEL, LONG_STOP_SECONDS = 11 };

__attribute__((constructor)) static void act_as_inheritor(void)
{
    if (getenv("IS_INHERITOR")) {
        send_descriptor(INHERITORS_CHANNEL, INHERITORS_SOCKET);
        _exit(0);
    } else if (getenv("IS_LOCKER")) {
        struct flock all = { .l_type = F_WRLCK };
        REQUIRE(fcntl(INHERITORS_SOCKET, F_GETLK, &all) == 0 && all.l_type == F_UNLCK && all.l_len == 0);
        REQUIRE(fcntl(INHERITORS_SOCKET, F_SETLK, &(struct flock){ .l_type = F_WRLCK }) == 0);
        REQUIRE(lockf(INHERITORS_SOCKET, F_TLOCK, 0) == 0);
        _exit(0);
    }
}

/* Lets a traced process run to its next fork, and returns the child. Both are left stopped. */
static pid_t stop_at_fork(pid_t parent)
{
    unsigned long child;
    REQUIRE(waitpid(parent, NULL, 0) == parent && ptrace(PTRACE_SETOPTIONS, parent, 0, PTRACE_O_TRACEFORK) == 0);
    REQUIRE(ptrace(PTRACE_CONT, parent, 0, 0) == 0 && waitpid(parent, NULL, 0) == parent);
    REQUIRE(ptrace(PTRACE_GETEVENTMSG, parent, 0, &child) == 0 && waitpid(child, NULL, __WALL) == (pid_t)child);
    return child;
}

/* Forks a child, whose own child is stopped before it first runs, and then takes a byte. The one between is killed inside its fork. */
static pid_t fork_a_stopped_reader(struct turn done)
{
    pid_t parent = fork();
    if (parent == 0) {
        REQUIRE(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && raise(SIGSTOP) == 0 && fork() == 0);
        take_byte(server, '!');
        give(done);
        _exit(0);
    }
    pid_t reader = stop_at_fork(parent);
    REQUIRE(kill(parent, SIGKILL) == 0 && waitpid(parent, NULL, 0) == parent);
    return reader;
}

static void stop_a_child_for_long(void)
{
    struct turn done = new_turn();
    pid_t reader = fork_a_stopped_reader(done);
    close(done.ends[1]);
    sleep(is_preloaded() ? LONG_STOP_SECONDS : 0);
    prove_tcp_by(client, one_round_trip);
    REQUIRE(write(client, "!", 1) == 1 && ptrace(PTRACE_DETACH, reader, 0, 0) == 0);
    await(done);
    prove_ring();
}

static void kill_both_sides_of_a_fork(void)
{
    pid_t reader = fork_a_stopped_reader(new_turn());
    prove_tcp_by(client, one_round_trip);
    REQUIRE(kill(reader, SIGKILL) == 0 && waitpid(reader, NULL, __WALL) == reader);
    keep_busy();
    prove_prompt_upgrade();
}

/* Runs `body` as process 1, with a new pair, and with its next child to be process 1 too. It needs root. */
static void as_process_one(void (*body)(void))
{
    if (geteuid() != 0) {
        puts("WARNING: no PID namespace was made: that needs root");
        return;
    }
    REQUIRE(unshare(CLONE_NEWPID) == 0);
    pid_t first = fork();
    if (first == 0) {
        connect_pair();
        prove_ring();
        REQUIRE(getpid() == 1);
        body();
        _exit(0);
    }
    join(first);
}

static void take_turns_with_a_forked_child(void)
{
    struct turn started = new_turn(), sent = new_turn();
    pid_t child = syscall(SYS_clone, CLONE_NEWPID | SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        REQUIRE(getpid() == 1);
        give(started);
        await(sent);
        take_byte(server, '!');
        _exit(0);
    }
    await(started);
    prove_tcp_by(client, one_round_trip);
    REQUIRE(write(client, "!", 1) == 1);
    give(sent);
    join(child);
    prove_ring();
}

static void fork_with_the_same_pid(void)
{
    as_process_one(take_turns_with_a_forked_child);
}

static int close_the_socket(void *unused)
{
    (void)unused;
    return getpid() != 1 || close(server) != 0;
}

static void let_a_vfork_child_close_the_socket(void)
{
    static char stack[1 << 18] __attribute__((aligned(16)));
    REQUIRE(write(client, "!", 1) == 1);
    join(clone(close_the_socket, stack + sizeof stack, CLONE_VM | CLONE_VFORK | CLONE_NEWPID | SIGCHLD, NULL));
    take_byte(server, '!');
    prove_ring();
}

static void vfork_with_the_same_pid(void)
{
    as_process_one(let_a_vfork_child_close_the_socket);
}

static void run_inheritor(char *const environment[])
{
    pid_t inheritor;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, server, INHERITORS_SOCKET);
    REQUIRE(posix_spawn(&inheritor, "/proc/self/exe", &actions, NULL, inheritor_arguments, environment) == 0);
    join(inheritor);
}

static void send_on_to_an_old_process(void)
{
    int channel[2];
    struct turn received = new_turn(), sent = new_turn();
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0 && dup2(channel[0], INHERITORS_CHANNEL) == INHERITORS_CHANNEL);
    pid_t elder = fork();
    if (elder == 0) {
        int socket = receive_descriptor(channel[1]);
        give(received);
        await(sent);
        take_byte(socket, '!');
        _exit(0);
    }
    sleep(is_preloaded() ? LONG_STOP_SECONDS : 0);
    connect_pair();
    prove_ring();
    run_inheritor(inheritor_environment);
    await(received);
    keep_busy();
    REQUIRE(write(client, "!", 1) == 1);
    give(sent);
    join(elder);
    prove_tcp();
}

static void lock_an_inherited_socket(void)
{
    setenv("IS_LOCKER", "1", 1);
    run_inheritor(environ);
    prove_tcp();
}

const struct scenario scenarios[] = {
    { SCENARIO(stop_a_child_for_long), .test = "a_child_that_is_stopped_before_it_runs_still_holds_the_socket" },
    { SCENARIO(kill_both_sides_of_a_fork), .test = "killing_both_sides_of_a_fork_does_not_cost_the_ring" },
    { SCENARIO(fork_with_the_same_pid), .test = "a_forked_child_with_its_parents_pid_holds_the_socket" },
    { SCENARIO(vfork_with_the_same_pid), .test = "a_vfork_child_with_its_parents_pid_closes_only_its_own_socket" },
    { SCENARIO(send_on_to_an_old_process), .test = "an_old_process_reads_a_socket_that_an_inheritor_sent_it" },
    { SCENARIO(lock_an_inherited_socket), .test = "a_new_program_can_lock_all_of_an_inherited_socket" },
    { 0 },
};
