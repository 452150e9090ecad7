/* Near RLIMIT_NOFILE, a program gets as many fds, and the same ones, as it would on TCP. */
#include "connection.h"
#include "transcript.h"
#include "relatives.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <netdb.h>
#include <pwd.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>

enum { LIMIT = 256, PAIRS = 24, THREADS = 4 };

static int clients[PAIRS], servers[PAIRS];
/* The program's lowest free fd, once its connections are made. */
static int first;
static atomic_int opened;

static void set_limit(rlim_t most)
{
    struct rlimit limits;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limits) == 0);
    limits.rlim_cur = most;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limits) == 0);
}

/* Makes pairs whose descriptors in the library are all below the limit. */
static void make_pairs(int count)
{
    set_limit(LIMIT);
    /* Whoever started the test may have left some open. */
    REQUIRE(close_range(LIMIT / 4, LIMIT, 0) == 0);
    for (int pair = 0; pair < count; pair++) {
        struct sockaddr_in address;
        int listener = open_listener(&address);
        client = clients[pair] = dial(&address);
        REQUIRE((server = servers[pair] = accept(listener, NULL, NULL)) >= 0 && close(listener) == 0);
        prove_ring();
    }
    REQUIRE((first = fcntl(0, F_DUPFD, server)) >= 0 && close(first) == 0);
}

static void close_files(void)
{
    REQUIRE(close_range(first, LIMIT, 0) == 0);
}

/* Each fd must follow the last, or the one before it if `make` takes two. Only a hole may come first. */
static void fill_by(const char *name, int (*make)(void))
{
    int fd, last = make(), count = 1;
    while (errno = 0, (fd = make()) >= 0) {
        REQUIRE(errno == 0 && (last < first || fd - last <= 2));
        last = fd, count++;
    }
    printf("%s: %d, up to %d, then %s\n", name, count, last, strerror(errno));
    REQUIRE(last >= LIMIT - 2);
}

static char name[64];
static int two[2];
static sigset_t no_signals;

static int of_stream(FILE *stream)
{
    return stream ? fileno(stream) : -1;
}

static int of_directory(DIR *directory)
{
    return directory ? dirfd(directory) : -1;
}

static int temporary(int suffix)
{
    char path[] = "/tmp/room-XXXXXX.x";
    path[strlen(path) - 2 + suffix] = 0;
    int fd = suffix ? mkostemps(path, suffix, O_CLOEXEC) : mkstemp(path);
    return fd < 0 || unlink(path) ? -1 : fd;
}

static int shared_memory(void)
{
    int fd = shm_open(name, O_CREAT | O_EXCL | O_RDWR, 0600);
    return fd < 0 || shm_unlink(name) ? -1 : fd;
}

/* The compiler cannot know them, and so calls the fortified forms. */
static volatile int read_only = O_RDONLY;

#define MAKERS(X) \
    X(open, open("/dev/null", O_RDONLY)) \
    X(fortified_open, open64("/dev/null", read_only)) \
    X(openat, openat(AT_FDCWD, "/dev/null", O_RDONLY)) \
    X(fortified_openat, openat(AT_FDCWD, "/dev/null", read_only)) \
    X(creat, creat("/dev/null", 0)) \
    X(opendir, of_directory(opendir("/"))) \
    X(mkstemp, temporary(0)) \
    X(mkostemps, temporary(2)) \
    X(pipe, pipe(two) ? -1 : two[1]) \
    X(socketpair, socketpair(AF_UNIX, SOCK_STREAM, 0, two) ? -1 : two[1]) \
    X(eventfd, eventfd(0, 0)) \
    X(timerfd, timerfd_create(CLOCK_MONOTONIC, 0)) \
    X(signalfd, signalfd(-1, &no_signals, 0)) \
    X(memfd, memfd_create("room", 0)) \
    X(shm_open, shared_memory()) \
    X(fcntl, fcntl(0, F_DUPFD_CLOEXEC, 0)) \
    X(bare_openat, syscall(SYS_openat, AT_FDCWD, "/dev/null", O_RDONLY)) \
    X(bare_pipe2, syscall(SYS_pipe2, two, 0) ? -1 : two[1]) \
    X(bare_dup, syscall(SYS_dup, 0)) \
    X(bare_fcntl, syscall(SYS_fcntl, 0, F_DUPFD, 0)) \
    X(bare_pidfd_open, syscall(SYS_pidfd_open, getpid(), 0)) \
    X(fopen, of_stream(fopen("/dev/null", "r"))) \
    X(tmpfile, of_stream(tmpfile()))

#define DEFINE(name, call) static int by_##name(void) { return call; }
MAKERS(DEFINE)

/* Makes as many calls as would take every fd up to `last` on TCP, whatever they return. */
static void fill_up_to(int last)
{
    int fd;
    while ((fd = by_open()) < first)
        REQUIRE(fd >= 0);
    while (fd++ < last)
        by_open();
}

static void every_way_to_open(void)
{
    snprintf(name, sizeof name, "/room-%d", getpid());
    make_pairs(1);
#define TRY(name, call) deliver(#name), fill_by(#name, by_##name), take_text(server, #name), close_files(), prove_ring();
    MAKERS(TRY)
}

/* libc opens this stream's file past the hooks, so only the failure shows that the fds have run out. */
static void fill_unseen(void)
{
    static FILE *(*open_inside)(FILE *, const char *, const char *, int);
    REQUIRE((open_inside = dlsym(RTLD_DEFAULT, "_IO_file_fopen")));
    for (FILE *stream; (stream = fdopen(0, "r")) && (stream->_fileno = -1, open_inside(stream, "/dev/null", "r", 1));)
        ;
    REQUIRE(errno == EMFILE);
}

static void retry_after_an_unseen_shortage(void)
{
    int (*makers[])(void) = { by_open, by_mkstemp, by_mkostemps, by_pipe, by_opendir, by_bare_openat, by_fopen };
    make_pairs(2);
    for (size_t index = 0; index < sizeof makers / sizeof *makers; index++) {
        fill_unseen();
        /* On TCP the table is full, and here a call must succeed for as long as the library has fds. */
        while (errno = 0, makers[index]() >= 0)
            REQUIRE(errno == 0);
        REQUIRE(errno == EMFILE);
        for (int fd = first; fd < LIMIT - 1; fd++)
            REQUIRE(fcntl(fd, F_GETFD) >= 0);
        close_files();
        prove_ring();
    }
}

static int count_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    return (void)path, (void)status, (void)place, kind == FTW_DNR;
}

/* With a few fds left on TCP. */
static void files_opened_inside_libc(void)
{
    struct addrinfo *addresses;
    struct dirent **entries;
    glob_t matches;
    make_pairs(PAIRS);
    fill_up_to(LIMIT - 8);
    OBSERVE(getpwnam("root") != NULL);
    OBSERVE(getaddrinfo("localhost", "80", NULL, &addresses));
    OBSERVE(scandir("/", &entries, NULL, NULL) > 0);
    OBSERVE(glob("/etc/pass*", 0, NULL, &matches));
    OBSERVE(nftw("/proc/sys/net/core", count_entry, 4, 0));
    OBSERVE(dlopen("libm.so.6", RTLD_NOW) != NULL);
    OBSERVE(freopen("/dev/null", "r", stdin) != NULL);
    OBSERVE(pclose(popen("exit 3", "r")));
}

static void many_passed_at_once(void)
{
    enum { PASSED = 150 };
    int channel[2], fds[PASSED] = { 0 };
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fds)];
    } control = { { CMSG_LEN(sizeof fds), SOL_SOCKET, SCM_RIGHTS } };
    struct iovec part = { name, 1 };
    struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control };
    REQUIRE(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel) == 0 && sendmsg(channel[0], &message, 0) == 1);
    make_pairs(PAIRS);
    fill_up_to(LIMIT - PASSED - 1);
    REQUIRE(recvmsg(channel[1], &message, 0) == 1 && !(message.msg_flags & MSG_CTRUNC));
    memcpy(fds, CMSG_DATA(&control.header), sizeof fds);
    REQUIRE(fds[0] == LIMIT - PASSED && fds[PASSED - 1] == LIMIT - 1);
}

static void copies_at_high_fds(void)
{
    make_pairs(PAIRS);
    /* Closing a pair leaves free fds among the library's, above the one that is asked for. */
    REQUIRE(close(clients[1]) == 0 && close(servers[1]) == 0);
    REQUIRE(fcntl(0, F_DUPFD, LIMIT - 30) == LIMIT - 30);
    REQUIRE(fcntl(0, F_DUPFD, LIMIT - 1) == LIMIT - 1);
    for (int lowest = LIMIT - 8; lowest > LIMIT - 80; lowest -= 7)
        REQUIRE(fcntl(0, F_DUPFD, lowest) == lowest);
    OBSERVE(fcntl(0, F_DUPFD, LIMIT - 1));
    OBSERVE(fcntl(0, F_DUPFD, LIMIT - 8));
    prove_ring();
}

static int count_on_rings(void)
{
    int count = 0;
    for (int pair = 0; pair < PAIRS; pair++) {
        client = clients[pair], server = servers[pair];
        /* The first may be a keep-alive. */
        one_round_trip();
        count += added_to_tcp(client, one_round_trip, 2) == 0;
    }
    return count;
}

static void only_as_many_as_needed(void)
{
    make_pairs(PAIRS);
    fill_up_to(LIMIT - 80);
    int left = count_on_rings();
    REQUIRE(!is_preloaded() || (left < PAIRS && left >= PAIRS / 3));
    /* Nor does a count of files that wavers cost any more. */
    for (int round = 0; round < 100; round++) {
        int fd = by_open();
        REQUIRE(count_on_rings() >= left && close(fd) == 0);
    }
}

static void a_lowered_limit(void)
{
    make_pairs(4);
    set_limit(LIMIT / 2);
    while (by_open() >= 0)
        ;
    REQUIRE(errno == EMFILE && fcntl(LIMIT / 2 - 1, F_GETFD) == 0);
    /* The library's fds are beyond the limit, and so in nobody's way. */
    prove_ring();
    set_limit(LIMIT);
    fill_by("open", by_open);
}

static int watching(int fd, int events)
{
    int set = epoll_create1(0);
    REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = events }) == 0);
    return set;
}

static int wait_on(int set)
{
    struct epoll_event event;
    return epoll_wait(set, &event, 1, TIMEOUT_SECONDS * 1000) == 1 ? (int)event.events : 0;
}

static void unread_bytes_in_sets(void)
{
    make_pairs(2);
    int plain = watching(servers[0], EPOLLIN), inner = watching(servers[1], EPOLLIN);
    int outer = epoll_create1(0), later = epoll_create1(0);
    for (int pair = 0; pair < 2; pair++) {
        client = clients[pair], server = servers[pair];
        prove_ring();
        deliver("unread");
    }
    REQUIRE(epoll_ctl(outer, EPOLL_CTL_ADD, inner, &(struct epoll_event){ .events = EPOLLIN }) == 0);
    fill_by("open", by_open);
    OBSERVE(epoll_ctl(later, EPOLL_CTL_ADD, servers[0], &(struct epoll_event){ .events = EPOLLIN }));
    REQUIRE(wait_on(plain) == EPOLLIN && wait_on(later) == EPOLLIN);
    REQUIRE(wait_on(outer) == EPOLLIN && wait_on(inner) == EPOLLIN);
    take_text(servers[0], "unread");
    take_text(servers[1], "unread");
    one_round_trip();
}

static void nesting_near_the_limit(void)
{
    make_pairs(1);
    int set = watching(server, EPOLLIN);
    deliver("unread");
    fill_up_to(LIMIT - 24);
    REQUIRE(poll(&(struct pollfd){ set, POLLIN, 0 }, 1, TIMEOUT_SECONDS * 1000) == 1 && wait_on(set) == EPOLLIN);
    take_text(server, "unread");
}

static void adding_to_a_nested_set(void)
{
    make_pairs(1);
    int inner = epoll_create1(0), outer = watching(inner, EPOLLIN);
    deliver("unread");
    fill_up_to(LIMIT - 24);
    REQUIRE(epoll_ctl(inner, EPOLL_CTL_ADD, server, &(struct epoll_event){ .events = EPOLLIN }) == 0);
    REQUIRE(wait_on(outer) == EPOLLIN && wait_on(inner) == EPOLLIN);
    take_text(server, "unread");
    one_round_trip();
}

static void set_hard_limit(rlim_t most)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ most, most }) == 0);
}

static void use_up_a_hard_limit(rlim_t most)
{
    char line[16];
    make_pairs(2);
    int set = watching(servers[0], EPOLLIN);
    set_hard_limit(most);
    /* A high fd of the program's choice leaves the others free. */
    REQUIRE(most == LIMIT || (dup2(0, most - 1) >= 0 && close(most - 1) == 0));
    for (int pair = 0; pair < 2; pair++) {
        client = clients[pair], server = servers[pair];
        prove_ring();
        deliver("unread\n");
    }
    while (dup(server) >= 0)
        opened++;
    OBSERVE(opened);
    REQUIRE(poll(&(struct pollfd){ set, POLLIN, 0 }, 1, TIMEOUT_SECONDS * 1000) == 1);
    take_text(servers[0], "unread\n");
    REQUIRE(fgets(line, sizeof line, fdopen(server, "r")) && strcmp(line, "unread\n") == 0);
    one_round_trip();
}

static void a_full_table_under_a_hard_limit(void)
{
    use_up_a_hard_limit(LIMIT);
}

/* The library's fds are then beyond the limit, and the program never comes near them. */
static void a_full_table_under_a_lowered_hard_limit(void)
{
    use_up_a_hard_limit(LIMIT / 2);
}

static void a_backlog_under_a_hard_limit(void)
{
    make_pairs(PAIRS);
    set_hard_limit(LIMIT);
    /* Relays are then its children. */
    REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
    for (int pair = 0; pair < PAIRS; pair++)
        put_text(clients[pair], "unread");
    fill_by("open", by_open);
    REQUIRE(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
    for (int pair = 0; pair < PAIRS; pair++)
        take_text(servers[pair], "unread");
}

/* The child's new program needs a relay, and the parent then needs fds to fetch its proxy socket with. */
static void reading_after_a_relay_has_started(void)
{
    struct turn turn = new_turn();
    make_pairs(PAIRS);
    deliver("unread");
    pid_t child = fork();
    if (child == 0) {
        for (int pair = 0; pair < PAIRS - 1; pair++)
            REQUIRE(close(clients[pair]) == 0 && close(servers[pair]) == 0);
        await(turn);
        execlp("true", "true", NULL);
        _exit(1);
    }
    for (int pair = 0; pair < PAIRS - 1; pair++) {
        client = clients[pair], server = servers[pair];
        prove_ring();
    }
    fill_up_to(LIMIT - 8);
    give(turn);
    join(child);
    take_text(servers[PAIRS - 1], "unread");
}

static void *await_event(void *set)
{
    REQUIRE(wait_on((int)(long)set) == EPOLLIN);
    return NULL;
}

static void rearming_under_a_sleeper(void)
{
    pthread_t sleeper;
    make_pairs(1);
    int set = watching(server, EPOLLIN | EPOLLONESHOT);
    struct epoll_event interest = { .events = EPOLLIN | EPOLLONESHOT };
    deliver("unread");
    REQUIRE(wait_on(set) == EPOLLIN && pthread_create(&sleeper, NULL, await_event, (void *)(long)set) == 0);
    fill_by("open", by_open);
    usleep(QUIET_MICROSECONDS);
    REQUIRE(epoll_ctl(set, EPOLL_CTL_MOD, server, &interest) == 0 && pthread_join(sleeper, NULL) == 0);
    take_text(server, "unread");
}

static void *await_text(void *socket)
{
    take_text(*(int *)socket, "wake");
    return NULL;
}

static void threads_asleep_on_rings(void)
{
    pthread_t sleepers[PAIRS];
    make_pairs(PAIRS);
    for (int pair = 0; pair < PAIRS; pair++)
        REQUIRE(pthread_create(&sleepers[pair], NULL, await_text, &servers[pair]) == 0);
    usleep(QUIET_MICROSECONDS);
    /* A child has their doorbells, and not the threads that would close them. */
    pid_t child = fork();
    if (child == 0) {
        fill_by("in a child", by_open);
        _exit(0);
    }
    join(child);
    for (int pair = 0; pair < PAIRS; pair++) {
        put_text(client = clients[pair], "wake");
        REQUIRE(pthread_join(sleepers[pair], NULL) == 0);
        server = servers[pair];
        prove_ring();
        REQUIRE(pthread_create(&sleepers[pair], NULL, await_text, &servers[pair]) == 0);
    }
    usleep(QUIET_MICROSECONDS);
    fill_by("open", by_open);
    for (int pair = 0; pair < PAIRS; pair++) {
        put_text(clients[pair], "wake");
        REQUIRE(pthread_join(sleepers[pair], NULL) == 0);
    }
}

static void *open_all(void *unused)
{
    while (by_open() >= 0)
        opened++;
    /* No thread may be refused while an fd is left. Another's call may still be under way. */
    REQUIRE(errno == EMFILE && by_open() < 0);
    return unused;
}

static void several_threads_at_once(void)
{
    pthread_t threads[THREADS];
    make_pairs(PAIRS);
    for (int thread = 0; thread < THREADS; thread++)
        REQUIRE(pthread_create(&threads[thread], NULL, open_all, NULL) == 0);
    for (int thread = 0; thread < THREADS; thread++)
        REQUIRE(pthread_join(threads[thread], NULL) == 0);
    OBSERVE(opened);
    REQUIRE(fcntl(LIMIT - 1, F_GETFD) == 0);
}

static void fill_in_handler(int signal)
{
    while (by_open() >= 0)
        opened += signal == SIGALRM;
}

static void *open_for_ever(void *path)
{
    return (void *)(long)open(path, O_RDONLY);
}

static void handlers_and_cancellation(void)
{
    pthread_t thread;
    void *result;
    snprintf(name, sizeof name, "/tmp/room-%d", getpid());
    make_pairs(2);
    REQUIRE(mkfifo(name, 0600) == 0 && pthread_create(&thread, NULL, open_for_ever, name) == 0);
    usleep(QUIET_MICROSECONDS);
    REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && unlink(name) == 0);
    REQUIRE(result == PTHREAD_CANCELED && signal(SIGALRM, fill_in_handler) != SIG_ERR);
    ualarm(1000, 0);
    while (opened == 0)
        one_round_trip();
    OBSERVE(opened);
    REQUIRE(fcntl(LIMIT - 1, F_GETFD) == 0);
}

/* All connections become busy at once, and the library has fds for only a few. */
static void a_crowd_near_the_limit(void)
{
    enum { CROWD = 75 };
    int ends[CROWD][2], on_rings = 0;
    struct sockaddr_in address;
    make_pairs(0);
    int listener = open_listener(&address);
    for (int pair = 0; pair < CROWD; pair++) {
        ends[pair][0] = dial(&address);
        REQUIRE((ends[pair][1] = accept(listener, NULL, NULL)) >= 0);
    }
    for (int round = 0; round < WARM_UP_ROUND_TRIPS; round++)
        for (int side = 0; side < 2; side++) {
            for (int pair = 0; pair < CROWD; pair++)
                put_text(ends[pair][side], "x");
            for (int pair = 0; pair < CROWD; pair++)
                take_text(ends[pair][!side], "x");
        }
    for (int pair = 0; pair < CROWD; pair++) {
        client = ends[pair][0], server = ends[pair][1];
        on_rings += added_to_tcp(client, one_round_trip, 4) < 4;
    }
    REQUIRE(!is_preloaded() || on_rings >= 5);
}

#define NOT_ON_NIC "a connection on a NIC has two fds, which do not fit under the limit"

const struct scenario scenarios[] = {
    { SCENARIO(every_way_to_open),
        .test = "every_function_that_opens_gets_the_same_fds", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(retry_after_an_unseen_shortage),
        .test = "a_call_is_retried_after_a_shortage_that_no_hook_saw", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(files_opened_inside_libc),
        .test = "files_that_libc_opens_for_itself_find_room", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(many_passed_at_once), .test = "a_message_full_of_descriptors_finds_room", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(copies_at_high_fds), .test = "f_dupfd_gets_the_fd_that_it_asks_for", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(only_as_many_as_needed),
        .test = "only_as_many_connections_fall_back_as_are_needed", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(a_lowered_limit), .test = "a_lowered_limit_costs_no_ring", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(unread_bytes_in_sets),
        .test = "epoll_reports_unread_bytes_with_every_fd_taken", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(nesting_near_the_limit),
        .test = "a_set_that_is_first_polled_near_the_limit_reports_unread_bytes", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(adding_to_a_nested_set),
        .test = "unread_bytes_can_be_added_to_a_nested_set_near_the_limit", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(a_full_table_under_a_hard_limit),
        .test = "a_hard_limit_that_is_used_up_costs_no_reset", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(a_full_table_under_a_lowered_hard_limit),
        .test = "a_lowered_hard_limit_that_is_used_up_costs_no_reset", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(a_backlog_under_a_hard_limit),
        .test = "a_busy_server_at_its_hard_limit_starts_no_relays", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(reading_after_a_relay_has_started),
        .test = "a_holder_near_the_limit_can_fetch_its_proxy_socket", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(rearming_under_a_sleeper),
        .test = "a_sleeper_in_epoll_is_woken_with_every_fd_taken", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(threads_asleep_on_rings), .test = "threads_asleep_on_rings_keep_no_fd", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(several_threads_at_once), .test = "several_threads_get_every_fd", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(handlers_and_cancellation),
        .test = "open_stays_cancellable_and_safe_in_a_handler", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(a_crowd_near_the_limit), .test = "some_of_a_crowd_near_the_limit_upgrade", .not_on_nic = NOT_ON_NIC },
    { 0 },
};
