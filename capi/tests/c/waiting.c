/* rpoll, rselect and repoll, on rsockets and pipes. The transcript must be that of kernel TCP. */
#include "cases.h"

static long write_soon(long fd) {
    usleep(20000);
    return rwrite(fd, "x", 1);
}

static long write_pipe_soon(long fd) {
    usleep(20000);
    return write(fd, "x", 1);
}

static int closed_number(void) {
    int fd = fcntl(0, F_DUPFD, 500);
    CHECK(close(fd) == 0);
    return fd;
}

static void polling(void) {
    struct pair pair = new_pair();
    int ends[2];
    char byte;
    CHECK(pipe(ends) == 0);
    struct pollfd entries[] = {{-1, POLLIN, 99}, {pair.server, POLLIN | POLLRDNORM, 99},
                               {ends[0], POLLIN, 99}, {pair.server, POLLIN, 99},
                               {pair.client, POLLWRNORM, 99}, {closed_number(), POLLIN, 99}};
    long before = milliseconds();
    SHOW(rpoll(entries, 4, 30));
    SHOW(milliseconds() - before >= 30);
    pthread_t writer = start(write_pipe_soon, ends[1]);
    SHOW(rpoll(entries, 4, -1));
    SHOW(entries[2].revents);
    CHECK(finish(writer) == 1 && read(ends[0], &byte, 1) == 1);
    writer = start(write_soon, pair.client);
    SHOW(rpoll(entries, 3, -1));
    finish(writer);
    SHOW(rpoll(entries, 6, -1));
    for (int index = 0; index < 6; index++)
        SHOW(entries[index].revents);
    volatile nfds_t too_many = -1;
    SHOW(rpoll(NULL, 0, 1));
    SHOW(rpoll(nothing, 1, 0));
    SHOW(rpoll(nothing, too_many, 0));
}

static fd_set set_of(int first, int second) {
    fd_set set;
    FD_ZERO(&set);
    FD_SET(first, &set);
    FD_SET(second, &set);
    return set;
}

static void selecting(void) {
    struct pair pair = new_pair();
    int ends[2], idle = new_socket(0);
    CHECK(pipe(ends) == 0);
    struct timeval limit = {0, 30000};
    /* A socket that is not connected has hung up, which is no exception. */
    fd_set reading = set_of(pair.server, ends[0]), writing, urgent = set_of(pair.server, idle);
    SHOW(rselect(FD_SETSIZE, &reading, NULL, &urgent, &limit));
    printf("%d %d %ld\n", FD_ISSET(pair.server, &reading), FD_ISSET(idle, &urgent), limit.tv_usec);

    pthread_t writer = start(write_soon, pair.client);
    reading = set_of(pair.server, ends[0]), limit.tv_sec = 100;
    SHOW(rselect(FD_SETSIZE, &reading, NULL, NULL, &limit));
    printf("%d %d %d\n", FD_ISSET(pair.server, &reading), FD_ISSET(ends[0], &reading),
           limit.tv_sec > 0 && limit.tv_sec < 100);
    CHECK(finish(writer) == 1 && close(ends[1]) == 0);
    reading = writing = set_of(pair.server, ends[0]);
    SHOW(rselect(1 + (pair.server > ends[0] ? pair.server : ends[0]), &reading, &writing, NULL, NULL));
    printf("%d %d\n", FD_ISSET(pair.server, &writing), FD_ISSET(ends[0], &writing));

    int closed = closed_number();
    reading = set_of(pair.server, closed);
    SHOW(rselect(FD_SETSIZE, &reading, NULL, NULL, NULL));
    SHOW(FD_ISSET(closed, &reading));
    SHOW(rselect(-1, NULL, NULL, NULL, NULL));
    SHOW(rselect(0, NULL, NULL, NULL, &(struct timeval){-1, 0}));
}

/* Old programs give their limit on descriptors, which is far more than a set holds. */
static void selecting_with_a_limit_beyond_the_set(void) {
    struct pair pair = new_pair();
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 && rwrite(pair.client, "x", 1) == 1);
    limit.rlim_cur = limit.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    fd_set sets[32] = {set_of(pair.server, pair.client)};
    memset(sets + 1, 0xff, sizeof sets - sizeof *sets);
    SHOW(rselect(8 * sizeof sets, sets, NULL, NULL, NULL));
    printf("%d %d\n", FD_ISSET(pair.client, sets), FD_ISSET(0, sets + 1));
}

static int watch(int set, int operation, int fd, uint32_t events, uint64_t token) {
    return repoll_ctl(set, operation, fd, &(struct epoll_event){events, {.u64 = token}});
}

/* Each case has at most one member ready, so there is no order to differ. */
static void show_events(int set, int limit) {
    struct epoll_event events[4];
    if (SHOW(repoll_wait(set, events, 4, limit)) > 0)
        printf("%#x for %#lx\n", events[0].events, events[0].data.u64);
}

static void level_triggered(void) {
    struct pair pair = new_pair();
    int ends[2], set = repoll_create(EPOLL_CLOEXEC), listener = listening(new_socket(0));
    char byte;
    CHECK(pipe(ends) == 0);
    SHOW(fcntl(set, F_GETFD));
    SHOW(watch(set, EPOLL_CTL_ADD, pair.server, EPOLLIN | EPOLLRDHUP, 0xfedcba9876543210));
    SHOW(watch(set, EPOLL_CTL_ADD, ends[0], EPOLLIN, 2));
    SHOW(watch(set, EPOLL_CTL_ADD, listener, EPOLLIN, 3));
    show_events(set, 10);
    pthread_t writer = start(write_soon, pair.client);
    show_events(set, -1);
    show_events(set, 0);
    CHECK(finish(writer) == 1 && rread(pair.server, &byte, 1) == 1);
    writer = start(write_pipe_soon, ends[1]);
    show_events(set, -1);
    finish(writer);
    SHOW(repoll_ctl(set, EPOLL_CTL_DEL, ends[0], NULL));
    SHOW(call_on(new_socket(0), listener));
    show_events(set, -1);
    SHOW(raccept(listener, NULL, NULL) >= 0);
    SHOW(rshutdown(pair.client, SHUT_WR));
    show_events(set, -1);
    SHOW(watch(set, EPOLL_CTL_MOD, pair.server, EPOLLOUT, 4));
    show_events(set, -1);
    SHOW(rclose(pair.server));
    show_events(set, 0);
    SHOW(rclose(set));
    show_events(set, 0);
}

static void edges_and_one_shots(void) {
    struct pair pair = new_pair();
    int set = repoll_create(0);
    SHOW(watch(set, EPOLL_CTL_ADD, pair.server, EPOLLIN | EPOLLET, 1));
    for (int round = 0; round < 2; round++) {
        SHOW(rwrite(pair.client, "x", 1));
        show_events(set, -1);
        show_events(set, 10);
    }
    for (int round = 0; round < 2; round++) {
        SHOW(watch(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLONESHOT, 2));
        show_events(set, -1);
        SHOW(rwrite(pair.client, "x", 1));
        show_events(set, 10);
    }
}

/* A program frees a token's memory when it closes the descriptor. */
static void an_event_that_had_no_room_is_not_kept(void) {
    for (int closes = 0; closes < 2; closes++) {
        int ends[2][2], set = repoll_create(0);
        struct epoll_event event;
        char byte;
        for (int index = 0; index < 2; index++) {
            CHECK(pipe(ends[index]) == 0 && write(ends[index][1], "x", 1) == 1);
            CHECK(watch(set, EPOLL_CTL_ADD, ends[index][0], EPOLLIN, index) == 0);
        }
        SHOW(repoll_wait(set, &event, 1, -1));
        for (int index = 0; index < 2; index++)
            CHECK(closes ? close(ends[index][0]) == 0 : read(ends[index][0], &byte, 1) == 1);
        show_events(set, 0);
    }
}

static void room_for_one_event_starves_nobody(void) {
    int set = repoll_create(0), seen = 0;
    struct epoll_event event;
    for (int index = 0; index < 4; index++) {
        struct pair pair = new_pair();
        int ends[2];
        CHECK(watch(set, EPOLL_CTL_ADD, pair.server, EPOLLIN, 1 << index) == 0);
        CHECK(repoll_wait(set, &event, 1, 5) >= 0 && rwrite(pair.client, "x", 1) == 1);
        CHECK(pipe(ends) == 0 && write(ends[1], "x", 1) == 1);
        CHECK(watch(set, EPOLL_CTL_ADD, ends[0], EPOLLIN, 16 << index) == 0);
    }
    for (long start = milliseconds(); seen != 0xff; seen |= event.data.u64)
        CHECK(repoll_wait(set, &event, 1, 0) == 1 && milliseconds() - start < PATIENCE_MS);
}

static void sockets_with_nothing_to_report_hide_no_descriptor(void) {
    int ends[2], set = repoll_create(0);
    struct pair pairs[3];
    struct epoll_event event;
    CHECK(pipe(ends) == 0 && watch(set, EPOLL_CTL_ADD, ends[0], EPOLLIN, 1) == 0);
    for (int index = 0; index < 3; index++)
        CHECK(watch(set, EPOLL_CTL_ADD, (pairs[index] = new_pair()).server, EPOLLRDHUP, 0) == 0);
    SHOW(repoll_wait(set, &event, 1, 10));
    for (int index = 0; index < 3; index++)
        SHOW(rwrite(pairs[index].client, "x", 1));
    SHOW(write(ends[1], "x", 1));
    SHOW(repoll_wait(set, &event, 1, 0));
}

static int waiting_call, cleanups;

static void clean_up(void *fd) {
    cleanups += rfcntl((long)fd, F_GETFL) >= 0;
}

static long wait_for_ever(long fd) {
    static char bytes[1 << 20];
    struct pollfd entry = {fd, POLLIN, 0};
    fd_set reading = set_of(fd, fd);
    pthread_cleanup_push(clean_up, (void *)fd);
    switch (waiting_call) {
    case 0: rread(fd, bytes, 1); break;
    case 1: rpoll(&entry, 1, -1); break;
    case 2: rselect(fd + 1, &reading, NULL, NULL, NULL); break;
    case 3: raccept(fd, NULL, NULL); break;
    case 4:
        while (rwrite(fd, bytes, sizeof bytes) > 0)
            ;
    }
    pthread_cleanup_pop(0);
    return 0;
}

static long wait_for_an_event(long set) {
    struct epoll_event event;
    return repoll_wait(set, &event, 1, -1);
}

static int is_cancelled(pthread_t thread, int pause) {
    struct timespec limit = {time(NULL) + PATIENCE_MS / 1000, 0};
    void *result;
    usleep(pause);
    CHECK(pthread_cancel(thread) == 0 && pthread_timedjoin_np(thread, &result, &limit) == 0);
    return result == PTHREAD_CANCELED;
}

static void a_wait_can_be_cancelled_and_its_socket_goes_on(void) {
    for (int pause = 0; pause <= 20000; pause += 20000) {
        struct pair pair = new_pair();
        int listener = listening(new_socket(0)), set = repoll_create(0);
        for (waiting_call = 0; waiting_call < 5; waiting_call++)
            SHOW(is_cancelled(start(wait_for_ever, waiting_call == 3 ? listener : pair.server), pause));
        SHOW(cleanups);
        SHOW(watch(set, EPOLL_CTL_ADD, pair.server, EPOLLIN, 1));
        SHOW(is_cancelled(start(wait_for_an_event, set), pause));
        pthread_t writer = start(write_soon, pair.client);
        show_events(set, -1);
        SHOW(finish(writer));
        SHOW(join(new_socket(0), listener).server >= 0);
    }
}

static long read_with_cancellation_off(long fd) {
    char byte;
    CHECK(pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL) == 0);
    CHECK(pthread_cancel(pthread_self()) == 0);
    return rread(fd, &byte, 1);
}

static void a_thread_may_put_off_its_cancellation(void) {
    struct pair pair = new_pair();
    pthread_t reader = start(read_with_cancellation_off, pair.server);
    SHOW(write_soon(pair.client));
    SHOW(finish(reader));
}

static void bad_epoll_arguments(void) {
    int set = repoll_create(0), fd = new_socket(0), file = open("/dev/null", O_RDONLY);
    volatile int none = 0;
    struct epoll_event event;
    SHOW(repoll_create(1));
    SHOW(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_DEL, fd, EPOLLIN, 0));
    SHOW(repoll_ctl(set, EPOLL_CTL_ADD, fd, nothing));
    SHOW(watch(set, 99, fd, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, set, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, file, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, -1, EPOLLIN, 0));
    SHOW(watch(set, EPOLL_CTL_ADD, closed_number(), EPOLLIN, 0));
    SHOW(watch(fd, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(watch(-1, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(repoll_wait(set, &event, none, 0));
    SHOW(repoll_wait(set, nothing, 1, 0));
    SHOW(repoll_wait(fd, &event, 1, 0));
    SHOW(rlisten(set, 1));
}

MAIN(CASE(polling), CASE(selecting), CASE(level_triggered), CASE(edges_and_one_shots),
     CASE(selecting_with_a_limit_beyond_the_set), CASE(an_event_that_had_no_room_is_not_kept),
     CASE(room_for_one_event_starves_nobody), CASE(a_wait_can_be_cancelled_and_its_socket_goes_on),
     CASE(sockets_with_nothing_to_report_hide_no_descriptor),
     CASE(a_thread_may_put_off_its_cancellation), CASE(bad_epoll_arguments))
