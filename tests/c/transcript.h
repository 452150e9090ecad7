/* Recording what Linux decides, and proving lanes, for scenarios that include connection.h first. */

/* Prints a call and its result. The comparison with the oracle's transcript checks them. */
#define OBSERVE(call) (errno = 0, observe(#call, (long)(call)))

static inline long observe(const char *call, long result)
{
    printf("%s => %ld%s%s\n", call, result, result < 0 ? ", " : "", result < 0 ? strerror(errno) : "");
    return result;
}

static inline void put_text(int socket, const char *text)
{
    REQUIRE(write(socket, text, strlen(text)) == (ssize_t)strlen(text));
}

static inline void take_text(int socket, const char *text)
{
    char received[256];
    ssize_t length = strlen(text);
    REQUIRE(recv(socket, received, length, MSG_WAITALL) == length && memcmp(received, text, length) == 0);
}

/* Returns once the server's end holds `text` unread. */
static inline void deliver(const char *text)
{
    char peeked[256];
    put_text(client, text);
    REQUIRE(recv(server, peeked, strlen(text), MSG_PEEK | MSG_WAITALL) == (ssize_t)strlen(text));
}

/* Runs `body` on the upgraded pair, where it must add nothing to TCP, and then on a new one. */
static inline void after_and_before_upgrade(void (*body)(void))
{
    int watched = dup(client);
    unsigned long long before = tcp_bytes(watched);
    body();
    one_round_trip();
    REQUIRE(!is_preloaded() || tcp_bytes(watched) == before);
    connect_pair();
    body();
    prove_ring();
}

static inline void run_in_thread(void *(*body)(void *), const pthread_attr_t *attributes)
{
    pthread_t thread;
    REQUIRE(pthread_create(&thread, attributes, body, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static inline int status_of(pid_t child)
{
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    return status;
}

static inline void fork_and_reap(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    REQUIRE(child > 0 && status_of(child) == 0);
}

/* After a fork, a set belongs to the process that waits on it next. */
static inline void prove_ring_after_fork(void)
{
    struct epoll_event event;
    REQUIRE(epoll_wait(epoll_set, &event, 1, 0) == 0);
    prove_ring();
}
