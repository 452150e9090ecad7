/* Full buffers, long backlogs, kept ports and peers that die. The transcript must be that of kernel TCP,
 * on the C library and in native mode. Both ends are on this host. */
#include "cases.h"

enum { RECORDS = 30000, CALLERS = 300 };

static long read_a_byte(int fd) {
    char byte;
    return rread(fd, &byte, 1);
}

static int send_a_byte(int fd) {
    return rsend(fd, "x", 1, MSG_NOSIGNAL);
}

static void linger_for_no_time(int fd, int is_on) {
    CHECK(rsetsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){is_on, 0}, 8) == 0);
}

static void send_records(int fd) {
    unsigned char *bytes = pattern(3 * RECORDS);
    for (int index = 0; index < RECORDS; index++)
        CHECK(rsend(fd, bytes + 3 * index, 3, MSG_DONTWAIT) == 3);
}

static void receive_records(int fd) {
    static unsigned char got[3 * RECORDS];
    SHOW(rrecv(fd, got, sizeof got, MSG_WAITALL));
    SHOW(memcmp(got, pattern(sizeof got), sizeof got));
}

static void tiny_writes_need_no_reader(void) {
    struct pair pair = new_pair();
    send_records(pair.client);
    SHOW(events_now(pair.client));
    receive_records(pair.server);
    send_records(pair.client);
    SHOW(rshutdown(pair.client, SHUT_WR));
    receive_records(pair.server);
    SHOW(read_a_byte(pair.server));
    send_records(pair.server);
    SHOW(rclose(pair.server));
    receive_records(pair.client);
    SHOW(read_a_byte(pair.client));
}

static void a_writable_socket_takes_a_whole_write(void) {
    static char block[20000];
    for (int size = 100; size <= 20000; size = size * 5 + 1) {
        struct pair pair = new_pair();
        while (events_now(pair.client) & POLLOUT)
            CHECK(rsend(pair.client, block, size, MSG_DONTWAIT) == size);
        SHOW(rclose(pair.client) | rclose(pair.server));
    }
}

enum ending { BY_EXIT, BY_QUICK_EXIT, BY_KILL, BY_EXEC };
enum leaving { NOTHING, TINY_WRITES, ZERO_LINGER, LINGER_UNDONE, UNREAD_BYTE };

static void play_peer(struct address at, enum ending ending, enum leaving leaving) {
    int fd = new_socket(SOCK_CLOEXEC);
    CHECK(rconnect(fd, &at.any, at.length) == 0 && await(fd, POLLIN));
    CHECK(leaving == UNREAD_BYTE || read_a_byte(fd) == 1);
    if (leaving == TINY_WRITES)
        send_records(fd);
    if (leaving == ZERO_LINGER || leaving == LINGER_UNDONE)
        linger_for_no_time(fd, 1);
    if (leaving == LINGER_UNDONE)
        linger_for_no_time(fd, 0);
    if (ending == BY_EXIT)
        exit(0);
    if (ending == BY_KILL)
        raise(SIGKILL);
    if (ending == BY_EXEC)
        execlp("true", "true", NULL);
    _exit(0);
}

static void a_peer_ends_without_closing(void) {
    for (enum ending ending = BY_EXIT; ending <= BY_EXEC; ending++) {
        for (enum leaving leaving = NOTHING; leaving <= UNREAD_BYTE; leaving++) {
            int listener = listening(new_socket(0));
            printf("ending %d, leaving %d\n", ending, leaving);
            struct address at = name_of(listener);
            if (fork() == 0)
                play_peer(at, ending, leaving);
            int fd = raccept(listener, NULL, NULL);
            CHECK(send_a_byte(fd) == 1 && wait(NULL) > 0);
            if (leaving == TINY_WRITES)
                receive_records(fd);
            SHOW(read_a_byte(fd));
            SHOW(events_now(fd));
            CHECK(rclose(fd) == 0 && rclose(listener) == 0);
        }
    }
}

static void show_peer(int fd) {
    struct address at = {.length = sizeof at.v6};
    SHOW(rgetpeername(fd, &at.any, &at.length));
}

static void one_write_follows_the_peers_close(void) {
    struct pair pair = new_pair();
    CHECK(rclose(pair.server) == 0 && await(pair.client, POLLRDHUP));
    show_peer(pair.client);
    SHOW(send_a_byte(pair.client));
    SHOW(await(pair.client, POLLERR));
    SHOW(read_a_byte(pair.client));
    show_peer(pair.client);
    SHOW(number(pair.client, SOL_SOCKET, SO_ERROR));
    SHOW(send_a_byte(pair.client));
}

static void both_ends_shut_down(void) {
    struct pair pair = new_pair();
    SHOW(rshutdown(pair.client, SHUT_WR));
    SHOW(read_a_byte(pair.server));
    show_peer(pair.client);
    SHOW(rshutdown(pair.server, SHUT_WR));
    SHOW(read_a_byte(pair.client));
    SHOW(events_now(pair.client));
    show_peer(pair.client);
    SHOW(rshutdown(pair.client, SHUT_RDWR));
}

static void a_reset_follows_an_end_of_file(void) {
    struct pair pair = new_pair();
    SHOW(rshutdown(pair.client, SHUT_WR));
    SHOW(read_a_byte(pair.server));
    linger_for_no_time(pair.client, 1);
    SHOW(rclose(pair.client));
    SHOW(await(pair.server, POLLERR));
    SHOW(read_a_byte(pair.server));
    SHOW(send_a_byte(pair.server));
}

static int bind_to(int fd, struct address at) {
    return rbind(fd, &at.any, at.length);
}

static void a_bound_port_is_kept_until_the_close(void) {
    int probe = bound(new_socket(0)), server = bound(new_socket(0)), fd = new_socket(0);
    struct address at = name_of(probe);
    CHECK(rclose(probe) == 0 && bind_to(fd, at) == 0);
    for (int round = 0; round < 2; round++) {
        SHOW(call_on(fd, server));
        SHOW(bind_to(new_socket(0), at));
    }
    SHOW(rlisten(server, 1));
    SHOW(call_on(fd, server));
    SHOW(name_of(fd).v4.sin_port == at.v4.sin_port);

    int listener = new_socket(0);
    at = name_of(probe = bound(new_socket(0)));
    CHECK(rclose(probe) == 0 && bind_to(listener, at) == 0 && rlisten(listener, 1) == 0);
    SHOW(rshutdown(listener, SHUT_RD));
    SHOW(bind_to(new_socket(0), at));
}

static void a_long_backlog_is_filled_before_any_accept(void) {
    int listener = bound(new_socket(0));
    CHECK(rlisten(listener, CALLERS) == 0);
    for (int index = 0; index < CALLERS; index++) {
        int fd = new_socket(0);
        CHECK(call_on(fd, listener) == 0 && rwrite(fd, &index, sizeof index) == sizeof index);
        CHECK(rclose(fd) == 0);
    }
    for (int index = 0, got; index < CALLERS; index++) {
        int fd = raccept(listener, NULL, NULL);
        CHECK(rread(fd, &got, sizeof got) == sizeof got && got == index && rclose(fd) == 0);
    }
    SHOW(events_now(listener));
}

MAIN(CASE(a_peer_ends_without_closing), CASE(tiny_writes_need_no_reader),
     CASE(a_writable_socket_takes_a_whole_write), CASE(one_write_follows_the_peers_close),
     CASE(both_ends_shut_down), CASE(a_reset_follows_an_end_of_file),
     CASE(a_bound_port_is_kept_until_the_close), CASE(a_long_backlog_is_filled_before_any_accept))
