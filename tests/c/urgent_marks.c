/* Urgent data that arrives while its reader is on the ring and makes no call. */
#include "connection.h"
#include "transcript.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

static void start_again(void)
{
    REQUIRE(close(client) == 0 && close(server) == 0);
    connect_pair();
    prove_ring();
}

/* A final digit is urgent. Returns once the server's kernel has the text. */
static void send_piece(const char *text)
{
    ssize_t length = strlen(text);
    int unacknowledged;
    REQUIRE(send(client, text, length, text[length - 1] <= '9' ? MSG_OOB : 0) == length);
    for (time_t deadline = time(NULL) + TIMEOUT_SECONDS;; usleep(1000)) {
        REQUIRE(ioctl(client, TIOCOUTQ, &unacknowledged) == 0 && time(NULL) < deadline);
        if (unacknowledged == 0)
            return;
    }
}

static void set_inline(int is_on)
{
    REQUIRE(setsockopt(server, SOL_SOCKET, SO_OOBINLINE, &is_on, sizeof is_on) == 0);
}

static int get_inline(void)
{
    int is_on;
    REQUIRE(getsockopt(server, SOL_SOCKET, SO_OOBINLINE, &is_on, &(socklen_t){ sizeof is_on }) == 0);
    return is_on;
}

static int count_unread(void)
{
    int count;
    REQUIRE(ioctl(server, FIONREAD, &count) == 0);
    return count;
}

static int poll_events(void)
{
    struct pollfd entry = { server, POLLIN | POLLPRI, 0 };
    REQUIRE(poll(&entry, 1, 0) >= 0);
    return entry.revents;
}

/* The first buffer takes one byte, so that a mark can lie between the two. */
static void observe_read(int flags)
{
    char text[16] = "";
    struct iovec parts[] = { { text, 1 }, { text + 1, sizeof text - 2 } };
    struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };
    OBSERVE(recvmsg(server, &message, flags | MSG_DONTWAIT));
    puts(text);
}

static void observe_the_rest(void)
{
    for (int round = 0; round < 3; round++) {
        OBSERVE(sockatmark(server));
        OBSERVE(count_unread());
        OBSERVE(poll_events());
        observe_read(0);
    }
}

static void stop_at_an_inline_mark(void)
{
    const char *texts[] = { "a1", "abc1" };
    for (int index = 0; index < 4; index++) {
        set_inline(true);
        send_piece(texts[index / 2]);
        observe_read(index % 2 ? MSG_WAITALL : 0);
        observe_the_rest();
        start_again();
    }
}

static void pass_the_mark(void)
{
    send_piece("1");
    observe_read(0);
    send_piece("ab");
    observe_the_rest();
}

static void fill_every_buffer_past_the_mark(void)
{
    for (int peeks = 0; peeks < 2; peeks++) {
        send_piece("1");
        send_piece("abc");
        observe_read(peeks ? MSG_PEEK : 0);
        observe_the_rest();
        start_again();
    }
}

static void send_two_urgent_bytes(void)
{
    send_piece("1");
    send_piece("cd");
    send_piece("2");
    send_piece("ef");
}

static void outlast_the_senders_rings(void)
{
    for (int uses_stdio = 0; uses_stdio < 2; uses_stdio++) {
        put_text(client, "ab");
        FILE *stream = uses_stdio ? fdopen(dup(client), "w") : NULL;
        REQUIRE(stream || fcntl(client, F_SETFL, O_ASYNC) == 0);
        send_two_urgent_bytes();
        take_text(server, "ab1cd");
        observe_the_rest();
        REQUIRE(!stream || fclose(stream) == 0);
        start_again();
    }
}

static void make_each_call_first(void)
{
    for (int call = 0; call < 7; call++) {
        send_piece("1");
        send_piece("2");
        switch (call) {
        case 0: OBSERVE(sockatmark(server)); break;
        case 1: OBSERVE(count_unread()); break;
        case 2: OBSERVE(poll_events()); break;
        case 3: OBSERVE(get_inline()); break;
        case 4: observe_read(MSG_OOB); break;
        case 5: observe_read(MSG_PEEK); break;
        case 6: set_inline(true); break;
        }
        observe_the_rest();
        start_again();
    }
}

static void keep_the_programs_option(void)
{
    REQUIRE(get_inline() == 0);
    for (int is_on = 1; is_on >= 0; is_on--) {
        set_inline(is_on);
        prove_ring();
        REQUIRE(get_inline() == is_on);
    }
    put_text(client, "ab");
    send_two_urgent_bytes();
    take_text(server, "ab1cd");
    REQUIRE(get_inline() == 0);
}

static void leave_the_option_off_for_a_new_program(void)
{
    char *no_library[] = { "PATH=/usr/bin:/bin", NULL };
    pid_t child = vfork();
    if (child == 0) {
        if (dup2(server, STDIN_FILENO) == STDIN_FILENO && close(server) == 0)
            execle("/bin/sh", "sh", "-c", "test $(head -c 2) = ab", (char *)NULL, no_library);
        _exit(127);
    }
    send_piece("1");
    put_text(client, "ab");
    REQUIRE(status_of(child) == 0);
}

const struct scenario scenarios[] = {
    { SCENARIO(stop_at_an_inline_mark), .test = "a_read_stops_at_an_inline_mark" },
    { SCENARIO(pass_the_mark), .test = "a_read_that_finds_nothing_passes_the_mark" },
    { SCENARIO(fill_every_buffer_past_the_mark), .test = "a_read_from_the_mark_fills_every_buffer" },
    { SCENARIO(outlast_the_senders_rings), .test = "no_urgent_byte_is_lost_once_the_sender_has_left_its_rings" },
    { SCENARIO(make_each_call_first), .test = "every_call_finds_a_superseded_urgent_byte_gone" },
    { SCENARIO(keep_the_programs_option), .test = "the_program_sees_its_own_oob_inline" },
    { SCENARIO(leave_the_option_off_for_a_new_program), .test = "a_new_program_inherits_the_programs_own_oob_inline" },
    { 0 },
};
