/* `vfork`, `clone`, fork handlers and socket calls during exit, which Rust cannot express soundly. */
#include "connection.h"

#include <sched.h>
#include <stdatomic.h>

static void reap(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/* The child shares this process's memory, but not its descriptor table. */
static void close_in_vfork_child(void)
{
    int status;
    char unread;
    REQUIRE(write(client, "u", 1) == 1);
    pid_t child = vfork();
    if (child == 0) {
        close(server);
        dup2(STDOUT_FILENO, client);
        close_range(3, ~0U, 0);
        execl("/bin/sh", "sh", "-c", "exit 5", (char *)NULL);
        _exit(127);
    }
    REQUIRE(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 5);
    REQUIRE(read(server, &unread, 1) == 1 && unread == 'u');
    prove_ring();
}

static int write_from_child(void *text)
{
    return write(client, text, strlen(text)) != (ssize_t)strlen(text);
}

static void write_from_cloned_child(void)
{
    static char stack[1 << 18] __attribute__((aligned(16)));
    char both[12];
    reap(clone(write_from_child, stack + sizeof stack, SIGCHLD, "child "));
    REQUIRE(write(client, "parent", 6) == 6);
    REQUIRE(recv(server, both, 12, MSG_WAITALL) == 12 && memcmp(both, "child parent", 12) == 0);
}

static pthread_mutex_t early_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool forks_done;

static void take_early_lock(void)
{
    pthread_mutex_lock(&early_lock);
}

static void release_early_lock(void)
{
    pthread_mutex_unlock(&early_lock);
}

static void register_early(void)
{
    pthread_atfork(take_early_lock, release_early_lock, release_early_lock);
}

/* Runs before the library's constructor, as the constructors of other libraries can. */
__attribute__((section(".preinit_array"), used)) static void (*preinit)(void) = register_early;

static void *talk_under_early_lock(void *unused)
{
    while (!forks_done) {
        take_early_lock();
        pass_byte(client, server, 'x');
        release_early_lock();
        usleep(10);
    }
    return unused;
}

static void fork_beside_an_earlier_handler(void)
{
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, talk_under_early_lock, NULL) == 0);
    for (int round = 0; round < (nic_address() ? 20 : 300); round++) {
        pid_t child = fork();
        if (child == 0)
            _exit(0);
        reap(child);
    }
    forks_done = true;
    pthread_join(thread, NULL);
}

static void close_in_child_after_parent_modifies(void)
{
    int go[2];
    char byte;
    struct epoll_event event = { .events = EPOLLIN, .data.u64 = 2 };
    REQUIRE(write(client, "u", 1) == 1 && pipe(go) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(read(go[0], &byte, 1) != 1 || close(server) != 0);
    REQUIRE(epoll_ctl(epoll_set, EPOLL_CTL_MOD, server, &event) == 0);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 20000) == 1 && read(server, &byte, 1) == 1);
    REQUIRE(write(go[1], "g", 1) == 1);
    reap(child);
    REQUIRE(write(client, "v", 1) == 1);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 20000) == 1 && event.data.u64 == 2);
}

static void echo_until_told(int socket)
{
    char byte;
    while (read(socket, &byte, 1) == 1 && write(socket, &byte, 1) == 1 && byte == 0)
        ;
}

static int accepted;

static void hear_an_echo(void)
{
    pass_byte(accepted, accepted, 0);
}

static int accept_and_upgrade(int listener)
{
    accepted = accept(listener, NULL, NULL);
    prove_ring_by(accepted, hear_an_echo);
    pass_byte(accepted, accepted, 1);
    return accepted;
}

/* A peer that leaves with nothing unread is no cause for a reset, however soon we write to it. */
static void write_just_after_the_peer_exits(void)
{
    for (int round = 0; round < (nic_address() ? 2 : 10); round++) {
        char byte = 0;
        struct sockaddr_in address;
        int listener = open_listener(&address);
        pid_t child = fork();
        if (child == 0) {
            echo_until_told(dial(&address));
            round % 2 ? _exit(0) : exit(0);
        }
        int socket = accept_and_upgrade(listener);
        reap(child);
        REQUIRE(write(socket, "x", 1) == 1 && read(socket, &byte, 1) == 0);
        REQUIRE(close(socket) == 0 && close(listener) == 0);
    }
}

static int exiting_socket;
static ssize_t answer_bytes;

/* An exit handler that was registered early runs after the library's destructor. */
static void answer_at_exit(int status, void *unused)
{
    static char answer[1 << 20];
    (void)status, (void)unused;
    if (exiting_socket && (read(exiting_socket, answer, 3) != 3
                           || (answer_bytes && write(exiting_socket, answer, answer_bytes) != answer_bytes)))
        _exit(1);
}

static void register_exit_handler(void)
{
    on_exit(answer_at_exit, NULL);
}

__attribute__((section(".preinit_array"), used)) static void (*early)(void) = register_exit_handler;

static void exit_with_unread_bytes(ssize_t answered)
{
    static char answer[2 << 20];
    answer_bytes = answered;
    struct sockaddr_in address;
    int listener = open_listener(&address);
    pid_t child = fork();
    if (child == 0) {
        exiting_socket = dial(&address);
        echo_until_told(exiting_socket);
        REQUIRE(poll(&(struct pollfd){ .fd = exiting_socket, .events = POLLIN }, 1, 20000) == 1);
        exit(0);
    }
    int socket = accept_and_upgrade(listener);
    REQUIRE(write(socket, "bye", 3) == 3);
    reap(child);
    REQUIRE(recv(socket, answer, sizeof answer, MSG_WAITALL) == answered);
    REQUIRE(read(socket, answer, 1) == 0);
}

static void read_and_answer_during_exit(void)
{
    exit_with_unread_bytes(1 << 20);
}

static void read_during_exit(void)
{
    exit_with_unread_bytes(0);
}

const struct scenario scenarios[] = {
    { SCENARIO(close_in_vfork_child), .test = "a_vfork_child_closes_only_its_own_descriptors" },
    { SCENARIO(write_from_cloned_child), .test = "a_cloned_childs_bytes_come_before_its_parents" },
    { SCENARIO(fork_beside_an_earlier_handler), .test = "an_earlier_fork_handler_does_not_deadlock_with_ours" },
    { SCENARIO(close_in_child_after_parent_modifies), .test = "a_childs_close_leaves_its_parents_registration_alone" },
    { SCENARIO(write_just_after_the_peer_exits), .test = "a_peer_that_exits_without_closing_gives_end_of_file" },
    { SCENARIO(read_and_answer_during_exit), .test = "bytes_read_during_exit_cause_no_reset", .nic_sample = true },
    { SCENARIO(read_during_exit), .test = "bytes_read_during_exit_with_no_answer_cause_no_reset" },
    { 0 },
};
