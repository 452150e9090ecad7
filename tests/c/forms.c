/* The less usual forms of socket calls: `64` and `_chk` variants, libc's `syscall`, and wrong arguments. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static char buffer[64];
static void *volatile null;
static struct iovec whole = { buffer, sizeof buffer }, word = { "word", 4 };

static int file_with(const char *text)
{
    int file = memfd_create("contents", MFD_CLOEXEC);
    REQUIRE(pwrite(file, text, strlen(text), 0) == (ssize_t)strlen(text));
    return file;
}

static void use_64_forms(void)
{
    off64_t offset = 1;
    REQUIRE(fcntl64(server, F_SETFL, O_NONBLOCK) == 0);
    for (int again = 0; again < 2; again++)
        REQUIRE(read(server, buffer, 1) == -1 && errno == EAGAIN);
    REQUIRE(fcntl64(server, F_SETFL, 0) == 0);
    REQUIRE(preadv64v2(server, &whole, 1, -1, RWF_NOWAIT) == -1 && errno == EAGAIN);
    REQUIRE(sendfile64(client, file_with("-file "), &offset, 16) == 5 && offset == 6);
    REQUIRE(pwritev64v2(client, &word, 1, -1, 0) == 4);
    take_text(fcntl64(server, F_DUPFD_CLOEXEC, 50), "file word");
    deliver("kept");
    OBSERVE(preadv64v2(server, &whole, 1, 0, 0));
    OBSERVE(preadv64v2(server, &whole, 1, -2, 0));
    OBSERVE(pwritev64v2(client, &word, 1, 0, 0));
    OBSERVE(pread64(server, buffer, 1, 0));
    OBSERVE(pwrite64(client, "x", 1, 0));
    OBSERVE(lseek64(server, 0, SEEK_CUR));
    REQUIRE(preadv64v2(server, &whole, 1, -1, 0) == 4 && memcmp(buffer, "kept", 4) == 0);
}

static void large_file_forms(void)
{
    after_and_before_upgrade(use_64_forms);
    /* A flag that the library does not know is left to the kernel, and so is the connection. */
    deliver("kept");
    OBSERVE(preadv64v2(server, &whole, 1, -1, 1 << 30));
    OBSERVE(pwritev64v2(client, &word, 1, -1, 1 << 30));
    take_text(server, "kept");
    prove_tcp_by(client, one_round_trip);
}

/* Through these the compiler cannot choose the fortified forms, as it does for a direct call. */
static int (*volatile plain_dprintf)(int, const char *, ...) = dprintf;
static int (*volatile plain_vdprintf)(int, const char *, va_list);

static int print_list(bool fortified, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int printed = fortified ? vdprintf(client, format, arguments) : plain_vdprintf(client, format, arguments);
    va_end(arguments);
    return printed;
}

static void use_each_dprintf(void)
{
    static char wide[5000];
    plain_vdprintf = vdprintf;
    REQUIRE(dprintf(client, "%d %.1f ", 1, 1.5) == 6 && plain_dprintf(client, "%d %.1f ", 2, 2.5) == 6);
    REQUIRE(print_list(true, "%s ", "three") == 6 && print_list(false, "%s", "four") == 4);
    REQUIRE(dprintf(client, "%s", "") == 0);
    take_text(server, "1 1.5 2 2.5 three four");
    errno = EDOM;
    REQUIRE(dprintf(client, "%m") == (int)strlen(strerror(EDOM)));
    take_text(server, strerror(EDOM));
    REQUIRE(dprintf(client, "%5000d", 7) == sizeof wide);
    REQUIRE(recv(server, wide, sizeof wide, MSG_WAITALL) == sizeof wide && wide[sizeof wide - 1] == '7');
}

static void formatted_forms(void)
{
    after_and_before_upgrade(use_each_dprintf);
    signal(SIGPIPE, SIG_IGN);
    REQUIRE(shutdown(client, SHUT_WR) == 0);
    REQUIRE(dprintf(client, "%d", 1) == -1 && errno == EPIPE);
}

static long overflow(int form)
{
    static volatile size_t two = 2;
    char byte[1];
    struct pollfd entry[1] = { { .fd = server, .events = POLLIN } };
    switch (form) {
    case 0:
        return read(server, byte, two);
    case 1:
        return recv(server, byte, two, 0);
    case 2:
        return recvfrom(server, byte, two, 0, NULL, NULL);
    case 3:
        return poll(entry, two, 0);
    default:
        return ppoll(entry, two, NULL, NULL);
    }
}

static void fortified_forms(void)
{
    REQUIRE(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 }) == 0);
    for (int form = 0; form < 5; form++) {
        pid_t child = fork();
        if (child == 0) {
            connect_pair();
            prove_ring();
            deliver("x");
            REQUIRE(dup2(file_with(""), STDERR_FILENO) == STDERR_FILENO);
            _exit(overflow(form) < 0);
        }
        int status = status_of(child);
        REQUIRE(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    }
}

static void round_trip_by_syscall(void)
{
    struct iovec byte = { buffer, 1 };
    REQUIRE(syscall(SYS_sendto, client, "x", 1, 0, NULL, 0) == 1 && syscall(SYS_readv, server, &byte, 1) == 1);
    REQUIRE(syscall(SYS_writev, server, &byte, 1) == 1);
    REQUIRE(syscall(SYS_recvfrom, client, buffer + 1, 1, 0, NULL, NULL) == 1 && buffer[1] == 'x');
}

static void a_whole_life_through_syscall(void)
{
    struct sockaddr_in address;
    struct mmsghdr message = { .msg_hdr = { .msg_iov = &word, .msg_iovlen = 1 } };
    int listener = open_listener(&address), ends[2], unread;
    client = syscall(SYS_socket, AF_INET, SOCK_STREAM, 0);
    REQUIRE(syscall(SYS_connect, client, &address, sizeof address) == 0);
    server = syscall(SYS_accept4, listener, NULL, NULL, 0);
    prove_ring_by(client, round_trip_by_syscall);

    unsigned long long before = tcp_bytes(client);
    REQUIRE(pipe(ends) == 0 && write(ends[1], "pipe", 4) == 4);
    REQUIRE(syscall(SYS_sendfile, client, file_with("file"), NULL, 4) == 4);
    REQUIRE(syscall(SYS_splice, ends[0], NULL, client, NULL, 4, 0) == 4);
    REQUIRE(syscall(SYS_sendmmsg, client, &message, 1, 0) == 1);
    REQUIRE(syscall(SYS_pwritev2, client, &word, 1, -1L, -1L, 0) == 4);
    REQUIRE(syscall(SYS_recvfrom, server, buffer, 16, MSG_PEEK | MSG_WAITALL, NULL, NULL) == 16);
    REQUIRE(syscall(SYS_ioctl, server, FIONREAD, &unread) == 0 && unread == 16);
    take_text(syscall(SYS_dup, server), "file");
    take_text(syscall(SYS_dup3, server, 60, 0), "pipe");
    take_text(syscall(SYS_fcntl, server, F_DUPFD, 70), "word");
    message.msg_hdr.msg_iov = &whole;
    REQUIRE(syscall(SYS_recvmmsg, server, &message, 1, 0, NULL) == 1 && message.msg_len == 4);
    REQUIRE(syscall(SYS_fcntl, server, F_SETFL, O_NONBLOCK) == 0);
    REQUIRE(syscall(SYS_preadv2, server, &whole, 1, -1L, -1L, 0) == -1 && errno == EAGAIN);
    put_text(server, "bye");
    take_text(client, "bye");
    REQUIRE(!is_preloaded() || tcp_bytes(client) == before);

    REQUIRE(syscall(SYS_close, server) == 0 && syscall(SYS_close_range, ends[1] + 1, ~0U, 0) == 0);
    REQUIRE(read(client, buffer, 1) == 0 && syscall(SYS_shutdown, client, SHUT_WR) == 0);
    REQUIRE(syscall(SYS_read, 60, buffer, 1) == -1 && errno == EBADF);
}

static void use_wrong_arguments(void)
{
    static struct iovec many[IOV_MAX + 1];
    static volatile int negative = -1;
    struct iovec endless = { buffer, SIZE_MAX };
    struct msghdr message = { .msg_iov = many, .msg_iovlen = IOV_MAX + 1 };
    deliver("kept");
    OBSERVE(readv(server, many, IOV_MAX + 1));
    OBSERVE(readv(server, many, negative));
    OBSERVE(readv(server, many, IOV_MAX));
    OBSERVE(readv(server, &endless, 1));
    OBSERVE(readv(server, null, 1));
    OBSERVE(recvmsg(server, &message, 0));
    OBSERVE(recvmsg(server, null, 0));
    OBSERVE(recvmmsg(server, null, 0, 0, NULL));
    OBSERVE(recv(server, buffer, 1, MSG_ERRQUEUE));
    OBSERVE(writev(client, many, IOV_MAX + 1));
    OBSERVE(writev(client, many, negative));
    OBSERVE(writev(client, &endless, 1));
    OBSERVE(writev(client, null, 1));
    OBSERVE(sendmsg(client, &message, 0));
    OBSERVE(sendmsg(client, null, 0));
    OBSERVE(sendmmsg(client, null, 0, 0));
    OBSERVE(shutdown(client, 7));
    OBSERVE(copy_file_range(server, NULL, file_with(""), NULL, 4, 0));
    take_text(server, "kept");
}

static void wrong_arguments(void)
{
    after_and_before_upgrade(use_wrong_arguments);
}

static void null_buffers(void)
{
    deliver("kept");
    REQUIRE(read(server, null, 1) == -1 && errno == EFAULT);
    REQUIRE(write(client, null, 1) == -1 && errno == EFAULT);
    take_text(server, "kept");
    prove_ring();
}

static void use_every_field(void)
{
    char control[64];
    struct sockaddr_in from;
    struct msghdr message = { &from, sizeof from, &word, 1, control, 0, -1 };
    REQUIRE(getpeername(client, &from, &message.msg_namelen) == 0);
    REQUIRE(sendmsg(client, &message, MSG_EOR | MSG_CONFIRM | MSG_DONTROUTE) == 4);
    message.msg_iov = &whole;
    message.msg_controllen = sizeof control;
    REQUIRE(recvmsg(server, &message, MSG_CMSG_CLOEXEC) == 4);
    printf("name %u, control %zu, flags %#x\n", message.msg_namelen, message.msg_controllen, message.msg_flags);
}

static void message_headers(void)
{
    after_and_before_upgrade(use_every_field);
}

static void control(int fd)
{
    int number = 0;
    struct flock lock = { .l_type = F_WRLCK };
    struct f_owner_ex owner;
    struct winsize size = { .ws_row = 42 };
    OBSERVE(ioctl(fd, FIONCLEX));
    OBSERVE(fcntl(fd, F_GETFD));
    OBSERVE(fcntl(fd, F_SETFD, FD_CLOEXEC));
    OBSERVE(fcntl(fd, F_GETFD));
    OBSERVE(fcntl(fd, F_GETFL));
    OBSERVE(close(OBSERVE(fcntl(fd, F_DUPFD, 80))));
    OBSERVE(fcntl(fd, F_GETLK, &lock) ?: lock.l_type);
    OBSERVE(fcntl(fd, F_GETOWN_EX, &owner) ?: owner.pid);
    OBSERVE(fcntl(fd, F_GETPIPE_SZ));
    OBSERVE(fcntl(fd, 9999, 0));
    OBSERVE(ioctl(fd, FIONREAD, &number) ?: number);
    OBSERVE(ioctl(fd, TIOCSWINSZ, &size));
    size.ws_row = 0;
    OBSERVE(ioctl(fd, TIOCGWINSZ, &size) ?: size.ws_row);
    OBSERVE(ioctl(fd, TCXONC, 1));
    OBSERVE(isatty(fd));
}

static void control_each_kind(void)
{
    int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    REQUIRE(terminal >= 0);
    control(file_with("filed"));
    control(terminal);
    deliver("kept");
    control(server);
    take_text(server, "kept");
}

static void control_calls(void)
{
    after_and_before_upgrade(control_each_kind);
}

static long milliseconds(void)
{
    struct timespec now;
    REQUIRE(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void sleep_with_no_descriptors(void)
{
    struct timeval coarse = { .tv_usec = 10000 };
    struct timespec fine = { .tv_nsec = 10000000 };
    deliver("unwatched");
    long start = milliseconds();
    REQUIRE(poll(NULL, 0, 10) == 0 && milliseconds() - start >= 10);
    REQUIRE(select(0, NULL, NULL, NULL, &coarse) == 0 && milliseconds() - start >= 20 && coarse.tv_usec == 0);
    REQUIRE(ppoll(NULL, 0, &fine, NULL) == 0 && milliseconds() - start >= 30);
    REQUIRE(pselect(0, NULL, NULL, NULL, &fine, NULL) == 0 && milliseconds() - start >= 40);
}

const struct scenario scenarios[] = {
    { SCENARIO(large_file_forms), .test = "the_64_forms_reach_the_ring" },
    { SCENARIO(formatted_forms), .test = "each_form_of_dprintf_reaches_the_ring" },
    { SCENARIO(fortified_forms), .test = "the_fortified_forms_still_catch_an_overflow" },
    { SCENARIO(a_whole_life_through_syscall), .test = "a_connection_made_and_used_through_libcs_syscall_upgrades" },
    { SCENARIO(wrong_arguments), .test = "wrong_arguments_fail_as_on_linux" },
    { SCENARIO(null_buffers), .test = "a_null_buffer_gives_efault" },
    { SCENARIO(message_headers), .test = "message_headers_come_back_as_on_linux" },
    { SCENARIO(control_calls), .test = "fcntl_and_ioctl_pass_each_kind_of_argument" },
    { SCENARIO(sleep_with_no_descriptors), .test = "waits_with_no_descriptors_sleep" },
    { 0 },
};
