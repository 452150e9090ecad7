/* Steps that change the process that holds the connection. */
#include "peer.h"
#include <sys/stat.h>
#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { NOBODY = 65534, MOST_ARGUMENTS = 64, REPORTED_DESCRIPTORS = 16 };

static int exit_code_of(pid_t child)
{
    int status;
    checked(waitpid(child, &status, 0));
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static _Noreturn void leave_connection_to(pid_t child)
{
    close(connection);
    _exit(exit_code_of(child));
}

static void fork_to_child_step(void)
{
    pid_t child = checked(fork());
    if (child)
        leave_connection_to(child);
}

static void fork_and_stay_step(void)
{
    pid_t child = checked(fork());
    if (!child)
        exit(close(connection) != 0);
    if (exit_code_of(child) != 0)
        fail("child-failed");
}

/* A low-water mark has a relay take any unread bytes, and the connection takes its socket back later. */
static void pass_through_a_relay_step(void)
{
    for (int mark = 2; mark > 0; mark--)
        checked(setsockopt(connection, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark));
}

/* The arguments with which a new program takes over the connection and the rest of the list. */
static char **successor(void)
{
    static char numbers[3][24];
    static char *arguments[MOST_ARGUMENTS] = { NULL, "adopt", numbers[0], numbers[1], numbers[2] };
    arguments[0] = program_invocation_name;
    sprintf(numbers[0], "%d", connection);
    sprintf(numbers[1], "%" PRIu64, sent);
    sprintf(numbers[2], "%" PRIu64, received);
    for (int index = 5; *words; index++) {
        if (index == MOST_ARGUMENTS - 1)
            fail("too-many-steps");
        arguments[index] = *words++;
    }
    return arguments;
}

static void adopt_step(void)
{
    connection = next_number();
    sent = next_number();
    received = next_number();
}

static void exec_step(void)
{
    checked(execv(program_invocation_name, successor()));
}

static pid_t vfork_successor(void)
{
    char **arguments = successor();
    pid_t child = vfork();
    if (child == 0) {
        execv(arguments[0], arguments);
        _exit(127);
    }
    return checked(child);
}

static void vfork_exec_step(void)
{
    leave_connection_to(vfork_successor());
}

static void vfork_exec_and_hold_step(void)
{
    _exit(exit_code_of(vfork_successor()));
}

static pthread_t parked_thread;
static sem_t unparked;

static void *shut_down_when_told(void *unused)
{
    while (sem_wait(&unparked) != 0) {}
    return shutdown(connection, SHUT_WR) == 0 ? unused : &unparked;
}

static void park_thread_step(void)
{
    checked(sem_init(&unparked, 0, 0));
    if (pthread_create(&parked_thread, NULL, shut_down_when_told, NULL) != 0)
        fail("no-thread");
}

static void shutdown_by_thread_step(void)
{
    void *failure;
    checked(sem_post(&unparked));
    if (pthread_join(parked_thread, &failure) != 0 || failure)
        fail("shutdown-failed");
}

/* Only root can. */
static void setuid_step(void)
{
    checked(setgid(NOBODY));
    checked(setuid(NOBODY));
}

/* BYTES. The limit does not bind root, so root becomes another user. */
static void memlock_step(void)
{
    rlim_t bytes = next_number();
    checked(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes }));
    if (geteuid() == 0)
        setuid_step();
}

/* Reports the connection's fd, and those that the next descriptors get. */
static void descriptors_step(void)
{
    int opened[REPORTED_DESCRIPTORS];
    report(connection);
    for (int index = 0; index < REPORTED_DESCRIPTORS; index++)
        report(opened[index] = checked(open("/dev/null", O_RDONLY)));
    for (int index = 0; index < REPORTED_DESCRIPTORS; index++)
        close(opened[index]);
}

/* Reports how many descriptors are open, and how many shared mappings there are. */
static void holdings_step(void)
{
    uint64_t descriptors = 0, mappings = 0;
    /* A listing leaves the library's out. */
    struct stat status;
    for (int fd = 0, limit = getdtablesize(); fd < limit && fd < 1 << 16; fd++)
        descriptors += fstat(fd, &status) == 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[4096]; fgets(line, sizeof line, maps);)
        mappings += strstr(line, " rw-s ") != NULL;
    fclose(maps);
    report(descriptors);
    report(mappings);
}

/* Shows that the steps before it are done, when the list as a whole will not end. */
static void say_step(void)
{
    puts(next_word());
}

static void exit_step(void)
{
    exit(0);
}

static void exit_at_once_step(void)
{
    _exit(0);
}

const struct step process_steps[] = {
    { "fork-to-child", fork_to_child_step },
    { "fork-and-stay", fork_and_stay_step },
    { "pass-through-a-relay", pass_through_a_relay_step },
    { "exec", exec_step },
    { "vfork-exec", vfork_exec_step },
    { "vfork-exec-and-hold", vfork_exec_and_hold_step },
    { "park-thread", park_thread_step },
    { "shutdown-by-thread", shutdown_by_thread_step },
    { "adopt", adopt_step },
    { "setuid", setuid_step },
    { "memlock", memlock_step },
    { "descriptors", descriptors_step },
    { "holdings", holdings_step },
    { "say", say_step },
    { "exit", exit_step },
    { "_exit", exit_at_once_step },
    { 0 },
};
