/* Subreapers and process 1, which adopt orphans, must find no child but their own. */
#include "connection.h"
#include "transcript.h"
#include "isolation.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

enum { RELAYS = 6, REPLY = 1 << 20 };

static volatile sig_atomic_t signals, last_signalled;

static void count_signal(int number, siginfo_t *info, void *context)
{
    (void)number, (void)context;
    signals++;
    last_signalled = info->si_pid;
}

static void count_signals(void)
{
    REQUIRE(sigaction(SIGCHLD, &(struct sigaction){ .sa_sigaction = count_signal, .sa_flags = SA_SIGINFO | SA_RESTART }, NULL) == 0);
}

static sigset_t block_the_signal(void)
{
    sigset_t set;
    REQUIRE(sigemptyset(&set) == 0 && sigaddset(&set, SIGCHLD) == 0 && sigprocmask(SIG_BLOCK, &set, NULL) == 0);
    return set;
}

static void become_subreaper(void)
{
    alarm(TIMEOUT_SECONDS);
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
}

static void require_no_child(void)
{
    siginfo_t info = { .si_pid = 1 };
    REQUIRE(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
    REQUIRE(wait(NULL) == -1 && errno == ECHILD);
    REQUIRE(wait3(NULL, WUNTRACED, NULL) == -1 && errno == ECHILD);
    REQUIRE(syscall(SYS_wait4, -1, NULL, 0, NULL) == -1 && errno == ECHILD);
    REQUIRE(waitid(P_ALL, 0, &info, WEXITED) == -1 && errno == ECHILD && info.si_pid == 0);
    REQUIRE(syscall(SYS_waitid, P_ALL, 0, &info, WEXITED | WNOWAIT, NULL) == -1 && errno == ECHILD);
}

/* `__WALL` shows relays. This returns once one has ended, if there is any, and leaves its zombie. */
static void await_a_relays_end(void)
{
    REQUIRE(waitid(P_ALL, 0, &(siginfo_t){ 0 }, WEXITED | WNOWAIT | __WALL) == 0 || errno == ECHILD);
}

static int count_hidden_children(void)
{
    int count = 0;
    while (waitpid(-1, NULL, __WALL) > 0)
        count++;
    return count;
}

static void close_pair(void)
{
    REQUIRE(close(server) == 0 && close(client) == 0);
}

static void use_a_stream(void)
{
    char line[16];
    deliver("unread\n");
    FILE *input = fdopen(server, "r");
    REQUIRE(fgets(line, sizeof line, input) && strcmp(line, "unread\n") == 0);
    require_no_child();
    REQUIRE(fclose(input) == 0 && close(client) == 0);
}

static void start_a_relay(void)
{
    become_subreaper();
    count_signals();
    use_a_stream();
    await_a_relays_end();
    require_no_child();
    REQUIRE(signals == 0);
}

static void read_a_signalfd(void)
{
    become_subreaper();
    sigset_t set = block_the_signal();
    use_a_stream();
    await_a_relays_end();
    REQUIRE(poll(&(struct pollfd){ signalfd(-1, &set, 0), POLLIN, 0 }, 1, 0) == 0);
}

static pid_t give_unread_bytes_to_a_program(bool uses_vfork)
{
    deliver("unread");
    pid_t child = uses_vfork ? vfork() : fork();
    if (child == 0) {
        dup2(server, STDIN_FILENO);
        execl("/bin/true", "true", NULL);
        _exit(1);
    }
    return child;
}

static void adopt_from(bool uses_vfork)
{
    int status;
    pid_t child = give_unread_bytes_to_a_program(uses_vfork);
    REQUIRE(wait(&status) == child && status == 0);
    require_no_child();
    take_text(server, "unread");
    count_signals();
    close_pair();
    await_a_relays_end();
    require_no_child();
    REQUIRE(signals == 0 && count_hidden_children() == 0);
}

static void adopt_from_a_forked_child(void)
{
    become_subreaper();
    adopt_from(false);
}

static void adopt_from_a_vfork_child(void)
{
    become_subreaper();
    adopt_from(true);
}

/* A child in a session of its own is as hard to tell from a relay as any can be. */
static void wait_beside_a_relay(void)
{
    int release[2];
    siginfo_t info = { .si_pid = 1 };
    become_subreaper();
    REQUIRE(status_of(give_unread_bytes_to_a_program(false)) == 0 && pipe(release) == 0);
    take_text(server, "unread");
    pid_t parent = fork();
    if (parent == 0) {
        close_pair();
        REQUIRE(setsid() > 0 && close(release[1]) == 0);
        _exit(fork() == 0 ? 7 + read(release[0], &info, 1) : 0);
    }
    REQUIRE(wait(NULL) == parent && waitpid(-1, NULL, WNOHANG) == 0);
    REQUIRE(waitid(P_ALL, 0, &info, WEXITED | WNOHANG) == 0 && info.si_pid == 0);
    REQUIRE(close(release[1]) == 0 && waitid(P_ALL, 0, &info, WEXITED | WNOWAIT) == 0 && info.si_status == 7);
    REQUIRE(wait(NULL) == info.si_pid);
    require_no_child();
}

static void share_a_signal_with_a_relay(void)
{
    become_subreaper();
    REQUIRE(status_of(give_unread_bytes_to_a_program(false)) == 0);
    take_text(server, "unread");
    sigset_t set = block_the_signal();
    count_signals();
    close_pair();
    await_a_relays_end();
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    REQUIRE(waitid(P_PID, child, &(siginfo_t){ 0 }, WEXITED | WNOWAIT) == 0 && sigprocmask(SIG_UNBLOCK, &set, NULL) == 0);
    REQUIRE(signals == 1 && last_signalled == child);
}

static void wait_for_the_signal(void)
{
    become_subreaper();
    REQUIRE(status_of(give_unread_bytes_to_a_program(false)) == 0);
    take_text(server, "unread");
    sigset_t set = block_the_signal();
    close_pair();
    await_a_relays_end();
    REQUIRE(sigtimedwait(&set, NULL, &(struct timespec){ 0 }) == -1 && errno == EAGAIN);
}

static void exec_afterwards(void)
{
    become_subreaper();
    deliver("unread");
    REQUIRE(dup2(server, STDIN_FILENO) == STDIN_FILENO && dup2(client, 100) == 100);
    execl("/proc/self/exe", "reapers", "after", "exec", NULL);
    REQUIRE(false);
}

/* This constructor runs before `main`, which would make another connection. */
__attribute__((constructor)) static void run_after_exec(int count, char **arguments)
{
    if (count != 3 || strcmp(arguments[1], "after") != 0)
        return;
    server = STDIN_FILENO, client = 100;
    count_signals();
    take_text(server, "unread");
    require_no_child();
    close_pair();
    await_a_relays_end();
    REQUIRE(signals == 0 && count_hidden_children() == 0);
    exit(0);
}

static void never_wait_for_any_child(void)
{
    become_subreaper();
    for (int round = 0; round < RELAYS; round++) {
        if (round % 2 == 0) {
            REQUIRE(status_of(give_unread_bytes_to_a_program(false)) == 0);
        } else {
            deliver("unread");
            REQUIRE(fcntl(server, F_SETFD, 0) == 0 && system("true") == 0);
        }
        take_text(server, "unread");
        close_pair();
        await_a_relays_end();
        connect_pair();
        prove_ring();
    }
    REQUIRE(count_hidden_children() <= 2);
}

/* `/proc` stays that of the outer namespace. */
static pid_t start_as_process_1(void (*body)(void))
{
    require_namespaces(CLONE_NEWPID);
    pid_t child = syscall(SYS_clone, with_privilege(CLONE_NEWPID) | SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        if (geteuid() == 65534) {
            puts("warning: only root's connections upgrade in this namespace");
            exit(0);
        }
        REQUIRE(getpid() == 1 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        body();
        exit(0);
    }
    alarm(TIMEOUT_SECONDS);
    return child;
}

static void start_and_adopt_relays(void)
{
    connect_pair();
    prove_ring();
    use_a_stream();
    await_a_relays_end();
    connect_pair();
    prove_ring();
    adopt_from(false);
}

static void be_process_1(void)
{
    REQUIRE(status_of(start_as_process_1(start_and_adopt_relays)) == 0);
}

static struct sockaddr_in outside;

static void ask(void)
{
    put_text(server, "?");
    take_text(server, "!");
}

static void reply_by_a_stream(void)
{
    static char reply[REPLY];
    server = dial(&outside);
    prove_ring_by(server, ask);
    put_text(server, ".");
    REQUIRE(recv(server, reply, 1, MSG_PEEK) == 1);
    FILE *stream = fdopen(server, "r+");
    /* The last bytes stay in the buffer, for `exit` to write. */
    REQUIRE(fgetc(stream) == 'x' && fwrite(reply, 1, REPLY - 1, stream) == REPLY - 1 && fputc(0, stream) == 0);
}

static void exit_as_process_1(void)
{
    static char reply[REPLY + 1];
    int listener = open_listener(&outside);
    pid_t child = start_as_process_1(reply_by_a_stream);
    if (geteuid() == 0) {
        int peer = accept(listener, NULL, NULL);
        while (read(peer, reply, 1) == 1 && reply[0] == '?')
            put_text(peer, "!");
        put_text(peer, "x");
        REQUIRE(recv(peer, reply, REPLY + 1, MSG_WAITALL) == REPLY && read(peer, reply, 1) == 0);
    }
    REQUIRE(status_of(child) == 0);
}

/* Children then leave no zombies, and a wait ends when the last has gone. */
static void ignore_the_signal(void)
{
    struct sigaction actions[] = { { .sa_handler = SIG_IGN }, { .sa_flags = SA_NOCLDWAIT } };
    become_subreaper();
    pid_t starter = give_unread_bytes_to_a_program(false);
    REQUIRE(wait(NULL) == starter);
    for (size_t index = 0; index < sizeof actions / sizeof *actions; index++) {
        REQUIRE(sigaction(SIGCHLD, &actions[index], NULL) == 0);
        pid_t slow = fork();
        if (slow == 0)
            usleep(2 * QUIET_MICROSECONDS), _exit(0);
        if (fork() == 0)
            usleep(QUIET_MICROSECONDS), _exit(0);
        REQUIRE(wait(NULL) == -1 && errno == ECHILD);
        REQUIRE(waitpid(slow, NULL, WNOHANG) == -1 && errno == ECHILD);
    }
    take_text(server, "unread");
}

const struct scenario scenarios[] = {
    { SCENARIO(ignore_the_signal), .test = "a_subreaper_that_ignores_sigchld_does_not_wait_for_a_relay" },
    { SCENARIO(start_a_relay), .test = "a_subreaper_sees_nothing_of_a_relay_that_it_starts" },
    { SCENARIO(read_a_signalfd), .test = "a_subreapers_signalfd_shows_no_relay_that_it_starts" },
    { SCENARIO(adopt_from_a_forked_child), .test = "a_subreaper_sees_nothing_of_a_forked_childs_relay" },
    { SCENARIO(adopt_from_a_vfork_child), .test = "a_subreaper_sees_nothing_of_a_vfork_childs_relay" },
    { SCENARIO(wait_beside_a_relay), .test = "a_subreaper_finds_its_own_orphans_beside_a_relay" },
    { SCENARIO(share_a_signal_with_a_relay), .test = "a_signal_that_a_child_shares_with_a_relay_names_the_child" },
    { SCENARIO(wait_for_the_signal), .test = "sigtimedwait_gives_no_relays_signal" },
    { SCENARIO(exec_afterwards), .test = "a_subreapers_next_program_sees_no_relay" },
    { SCENARIO(never_wait_for_any_child), .test = "relays_do_not_pile_up_as_zombies" },
    { SCENARIO(be_process_1), .test = "process_1_sees_no_relay" },
    { SCENARIO(exit_as_process_1), .test = "the_exit_of_process_1_loses_no_relayed_bytes" },
    { 0 },
};
