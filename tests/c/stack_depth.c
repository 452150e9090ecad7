/* Prints how much of a painted stack each kind of call takes. tests/system/stack.rs compares the two runs. */
#include "connection.h"
#include "transcript.h"
#include "isolation.h"
#include "loading.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/io_uring.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <ucontext.h>

enum { PAINT = 0xa5, STACK_BYTES = 256 << 10 };

static unsigned char stack[STACK_BYTES] __attribute__((aligned(65536)));
static void (*run_painted)(void), (*step)(void);
static char bytes[1 << 16], *plugin;
static int ends[2];
static pid_t child;
static FILE *stream;

static void print_depth(const char *name, const char *suffix)
{
    size_t untouched = 0;
    while (stack[untouched] == PAINT)
        untouched++;
    printf("%s%s: %zu\n", name, suffix, STACK_BYTES - untouched);
}

static const char *step_name;

static void run_step(void)
{
    pid_t before = getpid();
    step();
    if (getpid() != before) {
        /* Printing goes deeper than any hook, so the count comes first. */
        print_depth(step_name, ", in the child");
        _exit(0);
    }
}

#define MEASURE(function) measure(#function, function)

static void measure(const char *name, void (*function)(void))
{
    memset(stack, PAINT, sizeof stack);
    step = function, step_name = name, child = 0;
    run_painted();
    REQUIRE(child == 0 || status_of(child) == 0);
    print_depth(name, "");
}

static void upgrade(void)
{
    connect_pair();
    for (int trip = 0; trip < 10 * WARM_UP_ROUND_TRIPS; trip++)
        one_round_trip();
}

static void large_transfers(void)
{
    for (int turn = 0; turn < 100; turn++) {
        REQUIRE(send(client, bytes, sizeof bytes, 0) == sizeof bytes);
        REQUIRE(recv(server, bytes, sizeof bytes, MSG_WAITALL) == sizeof bytes);
    }
}

static void vectors(void)
{
    struct iovec part = { bytes, 8 };
    struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };
    REQUIRE(writev(client, &part, 1) == 8 && readv(server, &part, 1) == 8);
    REQUIRE(sendmsg(client, &message, 0) == 8 && recvmsg(server, &message, 0) == 8);
}

static void splices(void)
{
    put_text(client, "pipe");
    REQUIRE(splice(server, NULL, ends[1], NULL, 4, 0) == 4 && splice(ends[0], NULL, client, NULL, 4, 0) == 4);
    REQUIRE(recv(server, bytes, 4, MSG_WAITALL) == 4);
}

static void waits(void)
{
    static fd_set readable;
    static struct epoll_event event;
    FD_SET(server, &readable);
    REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 2) == 0);
    REQUIRE(select(server + 1, &readable, NULL, NULL, &(struct timeval){ 0, 2000 }) == 0);
    REQUIRE(epoll_wait(epoll_set, &event, 1, 2) == 0);
}

static void options(void)
{
    socklen_t length = 256;
    REQUIRE(getsockopt(client, IPPROTO_TCP, TCP_INFO, bytes, &length) == 0 && ioctl(server, FIONREAD, bytes) == 0);
    REQUIRE(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0);
}

static void ignore(int signal)
{
    (void)signal;
}

static void interrupted_read(void)
{
    static struct sigaction action = { .sa_handler = ignore };
    REQUIRE(sigaction(SIGALRM, &action, NULL) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 50000 }, { 0, 5000 } }, NULL) == 0);
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
    REQUIRE(pthread_sigmask(SIG_UNBLOCK, &alarm, NULL) == 0 && read(server, bytes, 1) == -1 && errno == EINTR);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL) == 0);
}

static void load_an_object(void)
{
    REQUIRE(dlopen(plugin, RTLD_NOW));
}

static void closes(void)
{
    REQUIRE(close(dup(server)) == 0 && shutdown(client, SHUT_WR) == 0 && close(client) == 0 && close(server) == 0);
}

static void pass_to_a_process(void)
{
    int channel[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
    send_fd(channel[0], server);
    REQUIRE(close(receive_fd(channel[1])) == 0);
}

static void open_a_stream(void)
{
    REQUIRE((stream = fdopen(dup(server), "r")));
}

static void close_a_stream(void)
{
    REQUIRE(close(server) == 0 && fclose(stream) == 0);
}

static void forks(void)
{
    REQUIRE((child = fork()) >= 0);
}

static char *const words[] = { "true", NULL };

static void vfork_and_exec(void)
{
    if ((child = vfork()) == 0)
        _exit(dup2(server, 0) != 0 || execve("/bin/true", words, environ));
}

static void search_and_exec(void)
{
    if ((child = vfork()) == 0)
        _exit(execlp("true", "true", (char *)NULL));
}

static void spawns(void)
{
    REQUIRE(fcntl(server, F_SETFD, 0) == 0 && posix_spawn(&child, "/bin/true", NULL, NULL, words, environ) == 0);
    REQUIRE(fcntl(server, F_SETFD, FD_CLOEXEC) == 0);
}

static void runs_a_shell(void)
{
    REQUIRE(system("") == 0);
}

static void sets_up_a_ring(void)
{
    static struct io_uring_params parameters;
    long ring = syscall(SYS_io_uring_setup, 4, &parameters);
    syscall(SYS_io_uring_register, ring, IORING_REGISTER_FILES, &server, 1);
    close(ring);
}

static void changes_user(void)
{
    REQUIRE(setuid(getuid()) == 0);
}

static void unshares(void)
{
    /* The last flag makes it fail for any user, but only after the library has prepared for it. */
    unshare(CLONE_NEWNET | CLONE_NEWUSER | CLONE_PTRACE);
}

static void enters_a_sandbox(void)
{
    filter_call(SYS_memfd_create, SECCOMP_RET_ERRNO | EPERM);
}

static void reads_unread_bytes(void)
{
    REQUIRE(recv(server, bytes, 6, MSG_WAITALL) == 6);
    one_round_trip();
}

static void leave_bytes_unread(void)
{
    connect_pair();
    prove_ring();
    deliver("unread");
}

/* The sleep is long enough for the library to shed the large rings, before it or during it. */
static void interrupted_sleep(void)
{
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 50000 }, { 0, 5000 } }, NULL) == 0);
    REQUIRE(pthread_sigmask(SIG_UNBLOCK, &alarm, NULL) == 0 && pause() == -1 && sleep(100) > 0);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL) == 0);
}

static DIR *directory;

static void reads_a_directory(void)
{
    while (readdir(directory)) {}
}

static void gets_entries(void)
{
    rewinddir(directory);
    REQUIRE(getdents64(dirfd(directory), bytes, sizeof bytes) > 0);
    rewinddir(directory);
    REQUIRE(syscall(SYS_getdents64, dirfd(directory), bytes, sizeof bytes) > 0);
}

static void scans_a_directory(void)
{
    static struct dirent **list;
    REQUIRE(scandir("/proc/self/fd", &list, NULL, NULL) > 0);
}

static void globs(void)
{
    static glob_t found;
    REQUIRE(glob("/proc/self/fd/*", 0, NULL, &found) == 0);
}

static void set_soft_limit(int resource, rlim_t soft)
{
    static struct rlimit limit;
    REQUIRE(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = soft < limit.rlim_max ? soft : limit.rlim_max;
    REQUIRE(setrlimit(resource, &limit) == 0);
}

static void sets_soft_limits(void)
{
    set_soft_limit(RLIMIT_AS, 1ul << 40), set_soft_limit(RLIMIT_NPROC, 100000), set_soft_limit(RLIMIT_NOFILE, 256);
}

static void sets_hard_limits(void)
{
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){ 1ul << 40, 1ul << 40 }) == 0);
    REQUIRE(syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }, NULL) == 0);
}

static void opens_to_the_limit(void)
{
    static int opened[256];
    size_t count = 0;
    while ((opened[count] = count % 2 ? open("/dev/null", O_RDONLY) : syscall(SYS_eventfd2, 0, 0)) >= 0)
        count++;
    while (count > 0)
        REQUIRE(close(opened[--count]) == 0);
}

static void locks_memory(void)
{
    /* The library does its part even if the limit then makes the call fail. */
    mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT);
    REQUIRE(munlockall() == 0);
}

static void becomes_a_subreaper(void)
{
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
}

static void waits_for_children(void)
{
    static siginfo_t info;
    REQUIRE(syscall(SYS_waitid, P_ALL, 0, &info, WEXITED | WNOWAIT, NULL) == 0 && wait(NULL) > 0);
}

static void waits_for_a_signal(void)
{
    static sigset_t set;
    static int received;
    REQUIRE(sigaddset(&set, SIGCHLD) == 0 && pthread_sigmask(SIG_BLOCK, &set, NULL) == 0);
    REQUIRE(raise(SIGCHLD) == 0 && sigwait(&set, &received) == 0 && pthread_sigmask(SIG_UNBLOCK, &set, NULL) == 0);
}

static void *return_at_once(void *unused)
{
    return unused;
}

static void starts_a_thread(void)
{
    run_in_thread(return_at_once, NULL);
}

/* These hooks start on the caller's stack, unlike those of system calls. */
static void measure_unshielded_hooks(void)
{
    connect_pair();
    prove_ring();
    large_transfers();
    REQUIRE((directory = opendir("/proc/self/fd")));
    MEASURE(reads_a_directory), MEASURE(gets_entries), MEASURE(scans_a_directory), MEASURE(locks_memory);
    MEASURE(interrupted_sleep), MEASURE(closes), MEASURE(sets_soft_limits);
    leave_bytes_unread();
    MEASURE(globs), MEASURE(reads_unread_bytes), MEASURE(closes);
    leave_bytes_unread();
    MEASURE(opens_to_the_limit), MEASURE(reads_unread_bytes), MEASURE(closes);
    leave_bytes_unread();
    MEASURE(sets_hard_limits), MEASURE(becomes_a_subreaper);
    pass_to_a_process();
    pid_t ended = fork();
    if (ended == 0)
        _exit(0);
    MEASURE(waits_for_children), MEASURE(waits_for_a_signal), MEASURE(reads_unread_bytes), MEASURE(closes);
    MEASURE(starts_a_thread);
}

static void measure_all(void (*runner)(void))
{
    void (*const hand_overs[])(void) = { pass_to_a_process, forks, vfork_and_exec, spawns, sets_up_a_ring, unshares };
    const char *const names[] = { "pass_to_a_process", "fork", "vfork_and_exec", "posix_spawn", "io_uring", "unshare" };
    run_painted = runner, plugin = plugin_path("through_libc");
    REQUIRE(pipe(ends) == 0);
    MEASURE(upgrade);
    prove_ring();
    MEASURE(large_transfers), MEASURE(vectors), MEASURE(splices), MEASURE(waits), MEASURE(options);
    MEASURE(interrupted_read), MEASURE(load_an_object);
    prove_ring();
    MEASURE(changes_user), MEASURE(search_and_exec), MEASURE(runs_a_shell);
    prove_ring();
    MEASURE(closes);
    for (size_t index = 0; index < COUNT(hand_overs); index++) {
        leave_bytes_unread();
        measure(names[index], hand_overs[index]);
        MEASURE(reads_unread_bytes), MEASURE(closes);
    }
    leave_bytes_unread();
    MEASURE(open_a_stream), MEASURE(close_a_stream);
    measure_unshielded_hooks();
    leave_bytes_unread();
    MEASURE(enters_a_sandbox), MEASURE(reads_unread_bytes), MEASURE(waits), MEASURE(interrupted_read);
}

static void run_in_a_coroutine(void)
{
    static ucontext_t caller, coroutine;
    REQUIRE(getcontext(&coroutine) == 0);
    coroutine.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof stack };
    coroutine.uc_link = &caller;
    makecontext(&coroutine, run_step, 0);
    REQUIRE(swapcontext(&caller, &coroutine) == 0);
}

static void *start_step(void *unused)
{
    run_step();
    return unused;
}

/* Static TLS lies on this stack too, and so counts. */
static void run_in_a_thread(void)
{
    pthread_attr_t attributes;
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
    REQUIRE(pthread_sigmask(SIG_BLOCK, &alarm, NULL) == 0 && pthread_attr_init(&attributes) == 0);
    REQUIRE(pthread_attr_setstack(&attributes, stack, sizeof stack) == 0);
    run_in_thread(start_step, &attributes);
}

static void handle_with_step(int signal)
{
    (void)signal;
    run_step();
}

static void run_in_a_handler(void)
{
    REQUIRE(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof stack }, NULL) == 0);
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handle_with_step, .sa_flags = SA_ONSTACK }, NULL) == 0);
    REQUIRE(raise(SIGUSR1) == 0);
}

static void coroutine(void) { measure_all(run_in_a_coroutine); }
static void thread(void) { measure_all(run_in_a_thread); }
static void handler(void) { measure_all(run_in_a_handler); }

const struct scenario scenarios[] = {
    { SCENARIO(coroutine) },
    { SCENARIO(thread) },
    { SCENARIO(handler) },
    { 0 },
};
