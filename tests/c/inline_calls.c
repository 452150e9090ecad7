/* The program makes system calls inline, so none of its connections may leave TCP. */
#include "connection.h"
#include "transcript.h"

#include "inline.h"
#include "loading.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static long put_inline(int socket, const void *bytes, size_t length)
{
    return inline_call(SYS_write, socket, (long)bytes, length, 0);
}

static long take_inline(int socket, void *bytes, size_t length)
{
    return inline_call(SYS_read, socket, (long)bytes, length, 0);
}

static void read_and_write(void)
{
    put = put_inline;
    take = take_inline;
    interleave();
}

static void wait_for_input(void)
{
    struct epoll_event event = { .events = EPOLLIN, .data.u64 = 7 };
    int set = inline_call(SYS_epoll_create1, 0, 0, 0, 0);
    REQUIRE(inline_call(SYS_epoll_ctl, set, EPOLL_CTL_ADD, server, (long)&event) == 0);
    put_text(client, "x");
    REQUIRE(inline_call(SYS_epoll_pwait, set, (long)&event, 1, 1000 * TIMEOUT_SECONDS) == 1 && event.data.u64 == 7);
}

/* Closes the client's socket, and writes to the file that gets its fd. */
static void write_to_the_next_file(size_t length)
{
    static char bytes[1 << 20];
    struct stat file;
    REQUIRE(inline_call(SYS_close, client, 0, 0, 0) == 0);
    REQUIRE(fcntl(open("/tmp", O_TMPFILE | O_RDWR, 0600), F_DUPFD, client) >= 0 && fstat(client, &file) == 0);
    REQUIRE(S_ISREG(file.st_mode) && write(client, bytes, length) == (ssize_t)length);
    REQUIRE(fstat(client, &file) == 0 && file.st_size == (off_t)length && read(server, bytes, 1) == 0);
}

static void close_then_open(void)
{
    write_to_the_next_file(12);
}

__attribute__((constructor)) static void before_any_scan(int count, char **arguments)
{
    REQUIRE(setenv("STARTS_ON_TCP", "1", true) == 0 && setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, 256 }) == 0);
    if (count == 2 && strcmp(arguments[1], "close_then_open_before_the_scan") == 0) {
        connect_pair();
        write_to_the_next_file(1 << 20);
    }
}

/* Any descriptor of the library's goes too, and its fd becomes the program's. */
static void close_everything_then_open(void)
{
    struct rlimit limit;
    int last = -1;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0 && inline_call(SYS_close_range, 3, ~0u, 0, 0) == 0);
    for (int fd; (fd = open("/dev/null", O_WRONLY)) >= 0;)
        last = fd;
    REQUIRE(last == (int)limit.rlim_cur - 1 && socket(AF_INET, SOCK_STREAM, 0) < 0);
    for (int fd = 3; fd <= last; fd++)
        REQUIRE(write(fd, "x", 1) == 1 && close(fd) == 0);
}

static void in_a_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        connect_pair();
        prove_tcp_by(client, one_round_trip);
        _exit(0);
    }
    REQUIRE(status_of(child) == 0);
}

const struct scenario scenarios[] = {
    { SCENARIO(read_and_write), .test = "inline_reads_and_writes_keep_their_order" },
    { SCENARIO(wait_for_input), .test = "an_inline_wait_hears_every_byte" },
    { SCENARIO(close_then_open), .test = "after_an_inline_close_a_write_reaches_the_next_file" },
    { .name = "close_then_open_before_the_scan", .run = close_then_open,
        .test = "before_any_scan_a_long_write_reaches_the_next_file" },
    { SCENARIO(close_everything_then_open), .test = "after_an_inline_close_range_every_fd_is_the_programs" },
    { SCENARIO(in_a_child), .test = "the_child_of_a_program_with_inline_calls_stays_on_tcp" },
    { 0 },
};
