/* Helpers for scenarios in which a parent, its children and their programs take turns. Include it after
 * connection.h. */
#include <fcntl.h>

/* A pipe on which one process lets another go on. */
struct turn {
    int ends[2];
};

static inline struct turn new_turn(void)
{
    struct turn turn;
    REQUIRE(pipe(turn.ends) == 0);
    return turn;
}

static inline void give(struct turn turn)
{
    REQUIRE(write(turn.ends[1], "", 1) == 1);
}

static inline void await(struct turn turn)
{
    char nothing;
    REQUIRE(read(turn.ends[0], &nothing, 1) == 1);
}

static inline void join(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static inline void take_byte(int socket, char expected)
{
    char received;
    REQUIRE(poll(&(struct pollfd){ socket, POLLIN, 0 }, 1, TIMEOUT_SECONDS * 1000) == 1);
    REQUIRE(read(socket, &received, 1) == 1 && received == expected);
}

/* Makes enough calls, for long enough, that the pair would have upgraded if it could. */
static inline void keep_busy(void)
{
    for (int round = 0; round < 5; round++) {
        round_trips(WARM_UP_ROUND_TRIPS);
        usleep(5000);
    }
}

static inline void send_descriptor(int channel, int fd)
{
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof fd)] = { 0 };
    struct msghdr message = { .msg_iov = &(struct iovec){ "", 1 }, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof space };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    REQUIRE(sendmsg(channel, &message, 0) == 1);
}

static inline int receive_descriptor(int channel)
{
    int fd;
    char nothing;
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(sizeof fd)];
    struct msghdr message = { .msg_iov = &(struct iovec){ &nothing, 1 }, .msg_iovlen = 1, .msg_control = space, .msg_controllen = sizeof space };
    REQUIRE(recvmsg(channel, &message, 0) == 1 && CMSG_FIRSTHDR(&message));
    memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

/* This program again, as an inheritor that lacks the library. It runs the file's constructor, and never `main`. */
static char *const inheritor_arguments[] = { "inheritor", NULL };
static char *const inheritor_environment[] = { "IS_INHERITOR=1", NULL };
