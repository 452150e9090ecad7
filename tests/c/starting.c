/* Each of libc's names for making a process or starting a program. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <linux/sched.h>
#include <pty.h>
#include <spawn.h>
#include <sys/syscall.h>

#define SCRIPT "head -c 6 <&9 >&9"

enum { SHARED = 9, EXEC_FORMS = 9, FORK_FORMS = 4 };

static char *words[] = { "sh", "-c", SCRIPT, NULL };

static int exec_by(int form)
{
    switch (form) {
    case 0:
        return execl("/bin/sh", "sh", "-c", SCRIPT, (char *)NULL);
    case 1:
        return execle("/bin/sh", "sh", "-c", SCRIPT, (char *)NULL, environ);
    case 2:
        return execlp("sh", "sh", "-c", SCRIPT, (char *)NULL);
    case 3:
        return execv("/bin/sh", words);
    case 4:
        return execve("/bin/sh", words, environ);
    case 5:
        return execvpe("sh", words, environ);
    case 6:
        return fexecve(open("/bin/sh", O_RDONLY | O_CLOEXEC), words, environ);
    case 7:
        return execveat(AT_FDCWD, "/bin/sh", words, environ, 0);
    default:
        return syscall(SYS_execve, "/bin/sh", words, environ);
    }
}

static void hear_an_echo(void)
{
    pass_byte(client, client, 0);
}

/* The socket's only holder becomes a program that sends the unread bytes back. */
static void exec_forms(void)
{
    for (int form = 0; form < EXEC_FORMS; form++) {
        struct sockaddr_in address;
        int listener = open_listener(&address);
        pid_t child = fork();
        if (child == 0) {
            char byte = 0;
            REQUIRE(close_range(3, ~0U, 0) == 0 && dup2(dial(&address), SHARED) == SHARED);
            while (byte == 0)
                REQUIRE(read(SHARED, &byte, 1) == 1 && write(SHARED, &byte, 1) == 1);
            REQUIRE(poll(&(struct pollfd){ .fd = SHARED, .events = POLLIN }, 1, 20000) == 1);
            REQUIRE(exec_by(form) == 0);
        }
        client = accept(listener, NULL, NULL);
        prove_ring_by(client, hear_an_echo);
        pass_byte(client, client, 1);
        put_text(client, "unread");
        take_text(client, "unread");
        REQUIRE(status_of(child) == 0 && close(client) == 0 && close(listener) == 0);
    }
}

static pid_t fork_by(int form)
{
    int terminal;
    pid_t child;
    switch (form) {
    case 0:
        return _Fork();
    case 1:
        return forkpty(&terminal, NULL, NULL, NULL);
    case 2:
        child = syscall(SYS_clone3, &(struct clone_args){ .exit_signal = SIGCHLD }, sizeof(struct clone_args));
        /* Containers often refuse it, and its users then do as libc does. */
        if (child >= 0 || errno != ENOSYS)
            return child;
        /* fall through */
    default:
        return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    }
}

static void fork_forms(void)
{
    for (int form = 0; form < FORK_FORMS; form++) {
        deliver("child parent");
        pid_t child = fork_by(form);
        if (child == 0) {
            take_text(server, "child ");
            put_text(server, "answer");
            _exit(0);
        }
        REQUIRE(status_of(child) == 0);
        take_text(server, "parent");
        take_text(client, "answer");
        prove_ring_after_fork();
    }
}

/* The child gets the socket under another fd, and then loses every fd above that. */
static void spawn_with_several_actions(void)
{
    pid_t child;
    posix_spawn_file_actions_t actions;
    REQUIRE(posix_spawn_file_actions_init(&actions) == 0);
    REQUIRE(posix_spawn_file_actions_adddup2(&actions, server, 20) == 0);
    REQUIRE(posix_spawn_file_actions_addclose(&actions, server) == 0);
    REQUIRE(posix_spawn_file_actions_adddup2(&actions, 20, SHARED) == 0);
    REQUIRE(posix_spawn_file_actions_addclosefrom_np(&actions, SHARED + 1) == 0);
    /* The bytes come after the actions were noted, and the same actions serve twice. */
    for (int round = 0; round < 2; round++) {
        deliver("unread, kept");
        REQUIRE(posix_spawnp(&child, "sh", &actions, NULL, words, environ) == 0 && status_of(child) == 0);
        take_text(client, "unread");
        take_text(server, ", kept");
        prove_tcp();
    }
}

static void reuse_actions_for_the_next_connection(void)
{
    enum { NUMBER = 30 };
    pid_t child;
    posix_spawn_file_actions_t actions;
    REQUIRE(dup3(server, NUMBER, O_CLOEXEC) == NUMBER && posix_spawn_file_actions_init(&actions) == 0);
    REQUIRE(posix_spawn_file_actions_adddup2(&actions, NUMBER, SHARED) == 0);
    for (int round = 0; round < 2; round++) {
        deliver("unread");
        REQUIRE(posix_spawnp(&child, "sh", &actions, NULL, words, environ) == 0);
        take_text(client, "unread");
        REQUIRE(status_of(child) == 0 && close(NUMBER) == 0);
        connect_pair();
        REQUIRE(dup3(server, NUMBER, O_CLOEXEC) == NUMBER);
        prove_ring();
    }
}

static void spawn_a_missing_program(void)
{
    pid_t child;
    REQUIRE(fcntl(server, F_SETFD, 0) == 0);
    deliver("unread");
    REQUIRE(posix_spawn(&child, "/nonexistent/program", NULL, NULL, words, environ) == ENOENT);
    REQUIRE(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
    take_text(server, "unread");
    prove_tcp();
}

static void mark_a_range_then_close_it(void)
{
    char byte;
    REQUIRE(fcntl(server, F_SETFD, 0) == 0 && close_range(3, ~0U, CLOSE_RANGE_CLOEXEC) == 0);
    REQUIRE(fcntl(server, F_GETFD) == FD_CLOEXEC);
    REQUIRE(close_range(server, server - 1, 0) == -1 && errno == EINVAL);
    REQUIRE(close_range(server, server, 1 << 20) == -1 && errno == EINVAL);
    prove_ring();
    deliver("unread");
    closefrom(server);
    REQUIRE(read(client, &byte, 1) == -1 && errno == ECONNRESET);
}

const struct scenario scenarios[] = {
    { SCENARIO(exec_forms), .test = "unread_bytes_cross_each_form_of_exec" },
    { SCENARIO(fork_forms), .test = "unread_bytes_cross_each_form_of_fork" },
    { SCENARIO(spawn_with_several_actions), .test = "unread_bytes_follow_a_chain_of_spawn_actions" },
    { SCENARIO(reuse_actions_for_the_next_connection), .test = "spawn_actions_serve_the_next_connection" },
    { SCENARIO(spawn_a_missing_program), .test = "a_failed_spawn_spares_the_holder" },
    { SCENARIO(mark_a_range_then_close_it), .test = "close_range_marks_and_closefrom_closes" },
    { 0 },
};
