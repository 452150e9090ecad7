/* Connections to an echoing child that carry enough for large rings, for scenarios that include transcript.h first. */
#include <sys/prctl.h>

enum { KIB = 1 << 10, MIB = 1 << 20, BLOCK = 64 * KIB, RING_BYTES = 512 * KIB };

/* A field of /proc/PID/status, in bytes. */
static inline long status_bytes(pid_t process, const char *name)
{
    char line[256];
    long kib = -1;
    sprintf(line, "/proc/%d/status", process);
    FILE *status = fopen(line, "r");
    REQUIRE(status);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, name, strlen(name)) == 0)
            kib = atol(line + strlen(name) + 1);
    REQUIRE(fclose(status) == 0 && kib >= 0);
    return kib * KIB;
}

static inline pid_t fork_bound_child(void)
{
    pid_t child = fork();
    REQUIRE(child >= 0 && (child > 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) == 0));
    return child;
}

static inline int without_delay(int socket)
{
    REQUIRE(setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0);
    return socket;
}

/* The child answers each block with the block if `returns_blocks`, and else with its first byte. It echoes a zero at once. */
static inline pid_t start_peer(struct sockaddr_in *address, bool returns_blocks)
{
    static char block[BLOCK];
    int listener = open_listener(address);
    pid_t peer = fork_bound_child();
    if (peer > 0)
        return close(listener), peer;
    int set = epoll_create1(0);
    struct epoll_event event = { .events = EPOLLIN, .data.fd = listener };
    REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, listener, &event) == 0);
    for (;;) {
        if (epoll_wait(set, &event, 1, -1) != 1)
            continue;
        int ready = event.data.fd;
        if (ready == listener) {
            event.data.fd = without_delay(accept(listener, NULL, NULL));
            REQUIRE(epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event) == 0);
        } else if (read(ready, block, 1) != 1) {
            close(ready);
        } else {
            REQUIRE(!block[0] || recv(ready, block + 1, BLOCK - 1, MSG_WAITALL) == BLOCK - 1);
            ssize_t length = block[0] && returns_blocks ? BLOCK : 1;
            REQUIRE(write(ready, block, length) == length);
        }
    }
}

static int pinged;

static inline void ping(void)
{
    char byte = 0;
    REQUIRE(write(pinged, &byte, 1) == 1 && read(pinged, &byte, 1) == 1 && byte == 0);
}

static inline void prove_ring_to_peer(int socket)
{
    pinged = socket;
    prove_ring_by(socket, ping);
}

/* Sends enough to touch every page of a large ring, and checks `answer_length` bytes of each block. */
static inline void send_blocks(int socket, ssize_t answer_length)
{
    static char sent[BLOCK], answer[BLOCK];
    for (int number = 1; number <= 2 * RING_BYTES / BLOCK; number++) {
        memset(sent, number, BLOCK);
        REQUIRE(write(socket, sent, BLOCK) == BLOCK);
        REQUIRE(recv(socket, answer, answer_length, MSG_WAITALL) == answer_length);
        REQUIRE(memcmp(sent, answer, answer_length) == 0);
    }
}

/* A connection that has been busy enough to upgrade, if it may. */
static inline int dial_busy(const struct sockaddr_in *address)
{
    pinged = without_delay(dial(address));
    added_to_tcp(pinged, ping, 2 * PROMISED_ROUND_TRIPS);
    return pinged;
}
