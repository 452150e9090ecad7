/* What has no counterpart on TCP, or differs from it on purpose. */
#include "cases.h"

#include <infiniband/sa.h>

static void what_is_not_offered(void) {
    struct pair pair = new_pair();
    char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    FAILS(rsocket(AF_INET, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
    FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), EAFNOSUPPORT);
    FAILS(rsend(pair.client, "x", 1, MSG_OOB), EOPNOTSUPP);
    FAILS(rsendmsg(pair.client, &message, 0), EOPNOTSUPP);
    FAILS(rfcntl(pair.client, F_DUPFD, 0), EOPNOTSUPP);
    FAILS(set_number(pair.client, SOL_SOCKET, SO_RCVLOWAT, 2), ENOPROTOOPT);
    FAILS(rsetsockopt(pair.client, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3), ENOPROTOOPT);
    struct pollfd set = {repoll_create(0), POLLIN, 0};
    FAILS(rpoll(&set, 1, 0), EINVAL);
}

static void numbers_that_are_not_rsockets(void) {
    int closed = new_socket(0), file = open("/dev/null", O_RDWR);
    CHECK(rclose(closed) == 0);
    FAILS(fcntl(closed, F_GETFD), EBADF);
    int numbers[] = {-1, INT32_MIN, INT32_MAX, 70000, closed, file};
    struct address at = address_of(own_host(), 0);
    struct iovec part = {&at, 1};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
        int fd = numbers[index];
        FAILS(rbind(fd, &at.any, at.length), EBADF);
        FAILS(rlisten(fd, 1), EBADF);
        FAILS(raccept(fd, NULL, NULL), EBADF);
        FAILS(rconnect(fd, &at.any, at.length), EBADF);
        FAILS(rshutdown(fd, SHUT_RDWR), EBADF);
        FAILS(rgetsockname(fd, &at.any, &at.length), EBADF);
        FAILS(rgetpeername(fd, &at.any, &at.length), EBADF);
        FAILS(number(fd, SOL_SOCKET, SO_TYPE), EBADF);
        FAILS(set_number(fd, SOL_RDMA, RDMA_INLINE, 0), EBADF);
        FAILS(rfcntl(fd, F_GETFL), EBADF);
        FAILS(rsend(fd, "x", 1, 0), EBADF);
        FAILS(rsendto(fd, "x", 1, 0, NULL, 0), EBADF);
        FAILS(rsendmsg(fd, &message, 0), EBADF);
        FAILS(rwrite(fd, "x", 1), EBADF);
        FAILS(rwritev(fd, &part, 1), EBADF);
        FAILS(rrecv(fd, &at, 1, 0), EBADF);
        FAILS(rrecvfrom(fd, &at, 1, 0, NULL, NULL), EBADF);
        FAILS(rrecvmsg(fd, &message, 0), EBADF);
        FAILS(rread(fd, &at, 1), EBADF);
        FAILS(rreadv(fd, &part, 1), EBADF);
        FAILS(riomap(fd, &at, 1, PROT_WRITE, 0, 0), EBADF);
        FAILS(riounmap(fd, &at, 1), EBADF);
        FAILS(riowrite(fd, "x", 1, 0, 0), EBADF);
        FAILS(rclose(fd), EBADF);
    }
    CHECK(close(file) == 0);
}

static void no_such_provider(void) {
    const char *providers = getenv("RSOCKET_PROVIDERS");
    char *before = strdup(providers ? providers : "");
    setenv("RSOCKET_PROVIDERS", "carrier-pigeon", 1);
    FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EINVAL);
    setenv("RSOCKET_PROVIDERS", before, 1);
}

/* No card reaches a loopback address. */
static void no_device(void) {
    struct address at = address_of("127.0.0.1", name_of(bound(new_socket(0))).v4.sin_port);
    setenv("RSOCKET_PROVIDERS", "rxe", 1);
    FAILS(rconnect(new_socket(0), &at.any, at.length), ENODEV);
}

static void closing_is_an_end_of_stream_and_raises_no_signal(void) {
    struct pair pair = new_pair();
    struct address from = {.length = sizeof from.v6};
    char byte;
    CHECK(rwrite(pair.client, "ab", 2) == 2);
    CHECK(rrecvfrom(pair.server, &byte, 1, 0, &from.any, &from.length) == 1);
    CHECK(from.length == sizeof from.v4 && from.v4.sin_port == name_of(pair.client).v4.sin_port);
    CHECK(rclose(pair.server) == 0);
    CHECK(rread(pair.client, &byte, 1) == 0);
    CHECK(rwrite(pair.client, "x", 1) == 1);
    FAILS(rwrite(pair.client, "x", 1), EPIPE);
}

static pthread_barrier_t about_to_block;
static int blocking_call;

static long block(long fd) {
    static char bytes[4 << 20];
    struct pollfd entry = {fd, POLLIN, 0};
    pthread_barrier_wait(&about_to_block);
    switch (blocking_call) {
    case 0: return rread(fd, bytes, 1) <= 0;
    case 1: return rwrite(fd, bytes, sizeof bytes) < (long)sizeof bytes;
    case 2: return rpoll(&entry, 1, -1) == 1;
    default: return raccept(fd, NULL, NULL) == -1;
    }
}

static void closing_ends_another_threads_call(void) {
    pthread_barrier_init(&about_to_block, NULL, 2);
    for (int round = 0; round < 24; round++) {
        struct pair pair = new_pair();
        int listener = listening(new_socket(0));
        blocking_call = round % 4;
        int fd = blocking_call == 3 ? listener : pair.server;
        pthread_t blocked = start(block, fd);
        pthread_barrier_wait(&about_to_block);
        usleep(round * round * 20);
        CHECK(rclose(fd) == 0);
        CHECK(finish(blocked));
        CHECK(rclose(fd == listener ? pair.server : listener) == 0 && rclose(pair.client) == 0);
    }
}

static void a_forked_child_leaves_its_parents_sockets_alone(void) {
    struct pair pair = new_pair();
    int listener = listening(new_socket(0)), status;
    struct address at = name_of(listener);
    char byte;
    if (fork() == 0) {
        FAILS(rwrite(pair.client, "c", 1), ECONNABORTED);
        CHECK(rclose(pair.client) == 0 && rclose(listener) == 0);
        int own = new_socket(0);
        CHECK(rconnect(own, &at.any, at.length) == 0 && rwrite(own, "o", 1) == 1);
        exit(0);
    }
    int child = raccept(listener, NULL, NULL);
    CHECK(rread(child, &byte, 1) == 1 && byte == 'o' && rread(child, &byte, 1) == 0);
    CHECK(wait(&status) > 0 && status == 0);
    CHECK(rwrite(pair.client, "p", 1) == 1 && rread(pair.server, &byte, 1) == 1 && byte == 'p');
}

/* Its files then get the numbers of its parent's rsockets, and of the descriptors behind them. */
static void a_forked_child_may_close_all_that_it_inherits(void) {
    struct pair pair = new_pair();
    int set = repoll_create(0), end = open("/dev/null", O_RDONLY) + 20, status;
    for (int polls = 0; polls < 2; polls++) {
        if (fork() == 0) {
            closefrom(3);
            for (int fd = 3; fd < end; fd++)
                CHECK(open("/dev/null", O_RDONLY) == fd);
            if (polls) {
                CHECK(events_now(pair.client) == (POLLIN | POLLOUT));
                CHECK(events_now(set) == (POLLIN | POLLOUT));
                FAILS(rclose(pair.server), EBADF);
            }
            CHECK(close(pair.server) == 0 && new_socket(0) == pair.server);
            CHECK(rpoll(NULL, 0, 1) == 0 && new_pair().server >= 0);
            for (int fd = 3; fd < end; fd++)
                CHECK(fd == pair.server || read(fd, &status, 1) == 0);
            exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
}

static int is_forking_over;

static long connect_and_close(long once) {
    char byte;
    do {
        struct pair pair = new_pair();
        CHECK(rwrite(pair.client, "x", 1) == 1 && rread(pair.server, &byte, 1) == 1);
        CHECK(rclose(pair.client) == 0 && rclose(pair.server) == 0);
    } while (!once && !__atomic_load_n(&is_forking_over, __ATOMIC_RELAXED));
    return 0;
}

static void a_fork_may_come_during_another_threads_calls(void) {
    pthread_t busy = start(connect_and_close, 0);
    for (int round = getenv("CASE_ADDRESS") ? 5 : 100, status; round > 0; round--) {
        if (fork() == 0) {
            for (int fd = 0; fd < 100; fd++)
                rclose(fd);
            exit(connect_and_close(1));
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
    __atomic_store_n(&is_forking_over, 1, __ATOMIC_RELAXED);
    finish(busy);
}

static void a_lack_of_descriptors_loses_no_caller(void) {
    int listener = listening(new_socket(0)), client = new_socket(0);
    struct rlimit usual, none;
    char byte;
    CHECK(call_on(client, listener) == 0 && rwrite(client, "x", 1) == 1);
    await(listener, POLLIN);
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    none = (struct rlimit){3, usual.rlim_max};
    CHECK(setrlimit(RLIMIT_NOFILE, &none) == 0);
    FAILS(raccept(listener, NULL, NULL), EMFILE);
    FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EMFILE);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    CHECK(rread(raccept(listener, NULL, NULL), &byte, 1) == 1);
}

static void a_waiting_caller_gets_its_listeners_later_options(void) {
    int listener = listening(new_socket(0));
    struct timeval limit = {0, 10000};
    char byte;
    CHECK(call_on(new_socket(0), listener) == 0);
    await(listener, POLLIN);
    CHECK(rsetsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    FAILS(rread(raccept(listener, NULL, NULL), &byte, 1), EAGAIN);
}

static int calls_ended;

static long call_while_cancelled(long fd) {
    CHECK(pthread_cancel(pthread_self()) == 0);
    CHECK(rclose(listening(new_socket(0))) == 0 && rclose(fd) == 0);
    calls_ended = 1;
    return rwrite(fd, "x", 1);
}

static void only_calls_that_wait_are_cancellation_points(void) {
    CHECK(finish(start(call_while_cancelled, new_pair().client)) == (long)PTHREAD_CANCELED);
    CHECK(calls_ended);
}

static void high_numbers(void) {
    int first = new_socket(0), last = first;
    while (last < 800)
        CHECK(set_number(last = new_socket(0), SOL_RDMA, RDMA_SQSIZE, 100) == 0);
    CHECK(number(first, SOL_RDMA, RDMA_SQSIZE) != 100 && number(last, SOL_RDMA, RDMA_SQSIZE) == 100);
    int closed = 0;
    for (int fd = last; fd >= first; fd--)
        closed += number(fd, SOL_RDMA, RDMA_SQSIZE) == 100 && rclose(fd) == 0;
    CHECK(closed > 500);
}

static void the_defaults_and_the_least_sizes(void) {
    int fd = new_socket(0), usual[] = {256, 511, 128, 64}, least[] = {1, 47, 0, 64};
    CHECK(number(fd, SOL_SOCKET, SO_RCVBUF) == 512 << 10);
    CHECK(number(fd, SOL_SOCKET, SO_SNDBUF) == 256 << 10);
    for (int name = RDMA_SQSIZE; name <= RDMA_IOMAPSIZE; name++) {
        CHECK(number(fd, SOL_RDMA, name) == usual[name]);
        CHECK(set_number(fd, SOL_RDMA, name, 0) == 0 && number(fd, SOL_RDMA, name) == least[name]);
    }
}

#define LOAD 300000

/* Short writes first, which use up the queues, and then long ones, which use up the buffers. */
static long send_load(long fd) {
    unsigned char *bytes = pattern(LOAD);
    for (long sent = 0, size; sent < LOAD; sent += size) {
        size = sent < 20000 ? 20 : 70000;
        CHECK(rwrite(fd, bytes + sent, size) == size);
    }
    return 0;
}

static int sized(int size) {
    int fd = new_socket(0);
    for (int name = RDMA_SQSIZE; name <= RDMA_IOMAPSIZE; name++)
        CHECK(set_number(fd, SOL_RDMA, name, size) == 0);
    if (size == 0)
        CHECK(!set_number(fd, SOL_SOCKET, SO_RCVBUF, 0) && !set_number(fd, SOL_SOCKET, SO_SNDBUF, 0));
    return fd;
}

static void queues_of_any_size_carry_a_stream(void) {
    int sizes[] = {0, 100, INT32_MAX};
    static unsigned char got[LOAD];
    for (int index = 0; index < 3; index++) {
        struct pair pair = join(sized(sizes[index]), listening(sized(sizes[index])));
        pthread_t sender = start(send_load, pair.client);
        CHECK(rrecv(pair.server, got, LOAD, MSG_WAITALL) == LOAD);
        CHECK(!finish(sender) && !memcmp(got, pattern(LOAD), LOAD));
        for (int name = RDMA_SQSIZE; name <= RDMA_IOMAPSIZE; name++) {
            CHECK(sizes[index] != 100 || number(pair.server, SOL_RDMA, name) == 100);
            FAILS(set_number(pair.client, SOL_RDMA, name, 64), EINVAL);
        }
        CHECK(rclose(pair.client) == 0 && rclose(pair.server) == 0);
    }
    int fd = new_socket(0);
    FAILS(set_number(fd, SOL_RDMA, 5, 1), ENOPROTOOPT);
    FAILS(number(fd, SOL_RDMA, 5), ENOPROTOOPT);
    FAILS(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, "x", 1), EINVAL);
    FAILS(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, nothing, 4), EFAULT);
}

static socklen_t route_of(int fd, struct ibv_path_data *route) {
    socklen_t length = sizeof *route;
    CHECK(rgetsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, &length) == 0);
    return length;
}

static void a_route_has_the_layout_of_libibverbs(void) {
    struct ibv_path_data got, route = {0};
    route.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    route.path = (struct ibv_path_record){
        .dgid.raw = {1, [15] = 2}, .sgid.raw = {3, [15] = 4}, .dlid = htons(5), .slid = htons(6),
        .flowlabel_hoplimit = htonl(0x789ab0c), .tclass = 13, .reversible_numpath = 0x81,
        .pkey = htons(0x800e), .qosclass_sl = htons(15), .mtu = 0x80 | IBV_MTU_2048,
        .rate = 0x80 | 16, .packetlifetime = 0x80 | 17};
    int fd = new_socket(0);
    CHECK(route_of(fd, &got) == 0);
    CHECK(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &route, sizeof route) == 0);
    CHECK(route_of(fd, &got) == sizeof got && !memcmp(&got, &route, sizeof got));
    FAILS(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &route, sizeof route - 1), EINVAL);
    FAILS(number(fd, SOL_RDMA, RDMA_ROUTE), EINVAL);
}

/* Shared memory has no route, and takes no notice of one. */
static void a_route_can_be_given_to_another_connection(void) {
    struct ibv_path_data route = {.path.mtu = IBV_MTU_1024}, got;
    int is_on_nic = getenv("CASE_ADDRESS") != NULL, fd = new_socket(0);
    CHECK(route_of(new_pair().client, &route) == (is_on_nic ? sizeof route : 0));
    route.path.mtu = 0x80 | IBV_MTU_512;
    CHECK(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &route, sizeof route) == 0);
    struct pair pair = join(fd, listening(new_socket(0)));
    CHECK(rwrite(pair.client, "x", 1) == 1 && rread(pair.server, &got, 1) == 1);
    CHECK(!is_on_nic || (route_of(pair.server, &got) && got.path.mtu == route.path.mtu));
}

MAIN(CASE(what_is_not_offered), CASE(numbers_that_are_not_rsockets), CASE(no_such_provider),
     CASE(closing_is_an_end_of_stream_and_raises_no_signal), CASE(closing_ends_another_threads_call),
     CASE(a_forked_child_leaves_its_parents_sockets_alone),
     CASE(a_forked_child_may_close_all_that_it_inherits),
     CASE(a_fork_may_come_during_another_threads_calls),
     CASE(a_lack_of_descriptors_loses_no_caller), CASE(the_defaults_and_the_least_sizes),
     CASE(a_waiting_caller_gets_its_listeners_later_options),
     CASE(only_calls_that_wait_are_cancellation_points), CASE(high_numbers),
     CASE(queues_of_any_size_carry_a_stream), CASE(a_route_has_the_layout_of_libibverbs),
     CASE(a_route_can_be_given_to_another_connection), CASE(no_device))
