// The mirror of README.md, to be linked statically so that nothing can be preloaded into it.
//
// With WITH_LIBURING it is linked to liburing instead. The server then accepts, receives and sends
// through an io_uring, and the client never sets one up.

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static char buffer[1 << 16];

static int open_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    return fd;
}

#ifdef WITH_LIBURING
#include <liburing.h>

// Submits the entry that was just prepared, and returns its result as a system call would.
static int complete(struct io_uring *ring) {
    struct io_uring_cqe *completion;
    CHECK(io_uring_submit(ring) == 1 && io_uring_wait_cqe(ring, &completion) == 0);
    int result = completion->res;
    io_uring_cqe_seen(ring, completion);
    return result < 0 ? (errno = -result, -1) : result;
}

static void answer_all(int listener) {
    struct io_uring ring;
    CHECK((errno = -io_uring_queue_init(1, &ring, 0)) == 0);
    for (;;) {
        io_uring_prep_accept(io_uring_get_sqe(&ring), listener, NULL, NULL, 0);
        int fd = complete(&ring);
        for (;;) {
            io_uring_prep_recv(io_uring_get_sqe(&ring), fd, buffer, sizeof buffer, 0);
            int length = complete(&ring);
            if (length == 0) {
                break;
            }
            CHECK(length > 0);
            io_uring_prep_send(io_uring_get_sqe(&ring), fd, buffer, length, MSG_WAITALL);
            CHECK(complete(&ring) == length);
        }
        close(fd);
    }
}
#else
static void answer_all(int listener) {
    for (;;) {
        int fd = accept(listener, NULL, NULL);
        for (ssize_t length; (length = read(fd, buffer, sizeof buffer)) != 0;) {
            CHECK(length > 0 && write(fd, buffer, length) == length);
        }
        close(fd);
    }
}
#endif

static void serve(const struct sockaddr_in *address) {
    int listener = open_socket();
    CHECK(bind(listener, (const struct sockaddr *)address, sizeof *address) == 0);
    CHECK(listen(listener, 8) == 0);
    answer_all(listener);
}

static void converse(const struct sockaddr_in *address, const char *result) {
    FILE *sent = fopen("sent", "r"), *returned = fopen(result, "w");
    int fd = open_socket();
    CHECK(sent && returned);
    CHECK(connect(fd, (const struct sockaddr *)address, sizeof *address) == 0);
    ssize_t length;
    for (int count = 0; (length = fread(buffer, 1, 1 << count % 17, sent)) > 0; count++) {
        CHECK(write(fd, buffer, length) == length);
        memset(buffer, 0, length);
        CHECK(recv(fd, buffer, length, MSG_WAITALL) == length);
        CHECK(fwrite(buffer, length, 1, returned) == 1);
    }
    CHECK(close(fd) == 0 && fclose(sent) == 0 && fclose(returned) == 0);
}

int main(int count, char **arguments) {
    if (count != 4 || strcmp(arguments[2], "echo") != 0) {
        errx(2, "usage: mirror server|client echo PORT");
    }
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons(atoi(arguments[3])),
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    if (strcmp(arguments[1], "server") == 0) {
        serve(&address);
    }
    converse(&address, "returned-0");
    converse(&address, "returned-1");
    converse(&address, "returned-2");
}
