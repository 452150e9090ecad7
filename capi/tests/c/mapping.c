/* riomap, riounmap and riowrite. */
#include "cases.h"

#define LARGE 1000003
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

/* What `from` has done to mappings is then known at `to`. */
static void catch_up(int from, int to) {
    char byte;
    CHECK(rwrite(from, "!", 1) == 1 && rread(to, &byte, 1) == 1);
}

/* It makes no call on any socket. */
static void watch(unsigned char *byte, unsigned char value) {
    for (long start = milliseconds(); __atomic_load_n(byte, __ATOMIC_ACQUIRE) != value; usleep(50))
        CHECK(milliseconds() - start < PATIENCE_MS);
}

static unsigned char *pages(size_t count, int protection) {
    void *memory = mmap(NULL, count * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void writes_land_with_no_call_and_touch_nothing_else(void) {
    struct pair pair = new_pair();
    unsigned char *memory = calloc(LARGE + 2, 1), *bytes = pattern(LARGE);
    errno = UNTOUCHED;
    CHECK(riomap(pair.server, memory + 1, LARGE, PROT_WRITE, 0, 7000) == 7000 && errno == UNTOUCHED);
    catch_up(pair.server, pair.client);
    CHECK(riowrite(pair.client, bytes, LARGE, 7000, 0) == LARGE);
    watch(memory + LARGE, bytes[LARGE - 1]);
    CHECK(!memcmp(memory + 1, bytes, LARGE));
    for (unsigned char round = 0; round < 200; round++) {
        CHECK(riowrite(pair.client, &round, 1, 7000, 0) == 1);
        watch(memory + 1, round);
    }
    CHECK(riowrite(pair.client, "abcd", 4, 7000 + LARGE - 2, 0) == 2);
    watch(memory + LARGE, 'b');
    CHECK(memory[0] == 0 && memory[LARGE + 1] == 0);
}

static long read_a_byte(long fd) {
    char byte;
    return rread(fd, &byte, 1);
}

static void writes_land_while_a_thread_reads_and_afterwards(void) {
    struct pair pair = new_pair();
    static unsigned char byte;
    CHECK(riomap(pair.server, &byte, 1, PROT_WRITE, 0, -1) == (off_t)&byte);
    catch_up(pair.server, pair.client);
    for (unsigned char round = 1; round < 100; round++) {
        pthread_t reader = start(read_a_byte, pair.server);
        usleep(round * 5);
        CHECK(riowrite(pair.client, &round, 1, (off_t)&byte, 0) == 1);
        watch(&byte, round++);
        CHECK(rwrite(pair.client, "x", 1) == 1 && finish(reader) == 1);
        CHECK(riowrite(pair.client, &round, 1, (off_t)&byte, 0) == 1);
        watch(&byte, round);
    }
}

static void writes_keep_their_order_with_the_stream_and_its_end(void) {
    struct pair pair = new_pair();
    static int words[2000];
    CHECK(riomap(pair.server, words, sizeof words, PROT_WRITE, 0, 0) == 0);
    catch_up(pair.server, pair.client);
    for (int index = 0; index < 2000; index++) {
        CHECK(riowrite(pair.client, &index, 4, index * 4, 0) == 4);
        if (index < 50) {
            catch_up(pair.client, pair.server);
            CHECK(words[index] == index);
        }
    }
    CHECK(rclose(pair.client) == 0 && read_a_byte(pair.server) == 0);
    for (int index = 0; index < 2000; index++)
        CHECK(words[index] == index);
    CHECK(riounmap(pair.server, words, sizeof words) == 0);
}

static void regions_come_and_go(void) {
    struct pair pair = new_pair();
    static unsigned char memory[65];
    for (int round = 0; round < 3; round++) {
        for (int index = 0; index < 64; index++)
            CHECK(riomap(pair.server, memory + index, 1, PROT_WRITE, 0, index) == index);
        FAILS(riomap(pair.server, memory + 64, 1, PROT_WRITE, 0, 64), ENOMEM);
        catch_up(pair.server, pair.client);
        CHECK(riowrite(pair.client, pattern(99) + round, 65, 0, 0) == 64);
        watch(memory + 63, 64 + round);
        CHECK(!memcmp(memory, pattern(99) + round, 64));
        for (int index = 0; index < 64; index++)
            CHECK(riounmap(pair.server, memory + index, 1) == 0);
        catch_up(pair.server, pair.client);
        FAILS(riowrite(pair.client, "x", 1, 0, 0), EINVAL);
    }
    catch_up(pair.client, pair.server);
}

/* A write that was on its way would crash the process, or change the bytes. */
static void memory_is_left_alone_after_riounmap_or_rclose(void) {
    for (int closes = 0; closes < 2; closes++) {
        struct pair pair = new_pair();
        unsigned char *memory = pages(8, PROT_READ | PROT_WRITE), *bytes = pattern(8 * PAGE);
        CHECK(riomap(pair.server, memory, 8 * PAGE, PROT_WRITE, 0, 0) == 0);
        catch_up(pair.server, pair.client);
        CHECK(riowrite(pair.client, bytes, 8 * PAGE, 0, 0) == 8 * PAGE);
        CHECK((closes ? rclose(pair.server) : riounmap(pair.server, memory, 8 * PAGE)) == 0);
        memset(memory, 0, 8 * PAGE);
        CHECK(mprotect(memory, 8 * PAGE, PROT_READ) == 0);
        riowrite(pair.client, bytes, 8 * PAGE, 0, 0);
        CHECK(rclose(pair.client) == 0 && (closes || read_a_byte(pair.server) <= 0));
        CHECK(memory[0] == 0 && !memcmp(memory, memory + 1, 8 * PAGE - 1));
    }
}

/* If its page had become shared, the child's store would show in the parent. */
static void mapped_pages_stay_private(void) {
    struct pair pair = new_pair();
    unsigned char *memory = pages(1, PROT_READ | PROT_WRITE);
    int status;
    CHECK(riomap(pair.server, memory, PAGE, PROT_WRITE, 0, 0) == 0);
    catch_up(pair.server, pair.client);
    if (fork() == 0)
        _exit((*(volatile unsigned char *)memory = 9) != 9);
    CHECK(wait(&status) > 0 && status == 0 && memory[0] == 0);
    CHECK(riowrite(pair.client, "x", 1, 1, 0) == 1);
    watch(memory + 1, 'x');
}

static void a_killed_writer_ends_the_stream(void) {
    int listener = listening(new_socket(0));
    struct address at = name_of(listener);
    static unsigned char byte;
    pid_t writer = fork();
    if (writer == 0) {
        int fd = new_socket(0);
        CHECK(rconnect(fd, &at.any, at.length) == 0 && read_a_byte(fd) == 1);
        CHECK(riowrite(fd, "x", 1, 0, 0) == 1);
        _exit(read_a_byte(fd));
    }
    int fd = raccept(listener, NULL, NULL);
    CHECK(riomap(fd, &byte, 1, PROT_WRITE, 0, 0) == 0 && rwrite(fd, "m", 1) == 1);
    watch(&byte, 'x');
    CHECK(kill(writer, SIGKILL) == 0 && wait(NULL) == writer);
    if (getenv("CASE_ADDRESS"))
        FAILS(read_a_byte(fd), ECONNRESET);
    else
        CHECK(read_a_byte(fd) == 0);
    FAILS(riomap(fd, &byte, 1, PROT_WRITE, 0, 1), EPIPE);
    CHECK(riounmap(fd, &byte, 1) == 0);
}

static void bad_arguments(void) {
    struct pair pair = new_pair();
    unsigned char *memory = pages(3, PROT_READ | PROT_WRITE);
    CHECK(mprotect(memory + PAGE, PAGE, PROT_NONE) == 0);
    FAILS(riomap(pair.server, nothing, 1, PROT_WRITE, 0, 0), EFAULT);
    FAILS(riomap(pair.server, (void *)PAGE, 1, PROT_WRITE, 0, 0), EFAULT);
    FAILS(riomap(pair.server, memory + 1, PAGE, PROT_WRITE, 0, 0), EFAULT);
    FAILS(riomap(pair.server, pages(1, PROT_READ), 1, PROT_WRITE, 0, 0), EFAULT);
    FAILS(riomap(pair.server, memory, 0, PROT_WRITE, 0, 0), EINVAL);
    FAILS(riomap(pair.server, memory, -1, PROT_WRITE, 0, 0), EINVAL);
    FAILS(riomap(pair.server, memory, 1, PROT_READ, 0, 0), EINVAL);
    FAILS(riomap(pair.server, memory, 1, PROT_WRITE, 0, -2), EINVAL);
    FAILS(riomap(new_socket(0), memory, 1, PROT_WRITE, 0, 0), ENOTCONN);
    FAILS(riounmap(pair.server, memory, 1), EINVAL);

    CHECK(riomap(pair.server, memory, 10, PROT_WRITE, 0, 100) == 100);
    CHECK(riomap(pair.server, memory + 10, 10, PROT_NONE, 0, 200) == 200);
    FAILS(riomap(pair.server, memory + 20, 10, PROT_WRITE, 0, 109), EINVAL);
    FAILS(riounmap(pair.server, memory, 9), EINVAL);
    catch_up(pair.server, pair.client);
    FAILS(riowrite(pair.client, nothing, 1, 100, 0), EFAULT);
    FAILS(riowrite(pair.client, "x", 1, 110, 0), EINVAL);
    FAILS(riowrite(pair.client, "x", 1, 200, 0), EINVAL);
    FAILS(riowrite(pair.client, "x", 1, -1, 0), EINVAL);
    CHECK(riowrite(pair.client, NULL, 0, 100, 0) == 0);
    CHECK(riounmap(pair.server, memory + 10, 10) == 0 && rshutdown(pair.client, SHUT_WR) == 0);
    FAILS(riowrite(pair.client, "x", 1, 100, 0), EPIPE);
}

MAIN(CASE(writes_land_with_no_call_and_touch_nothing_else),
     CASE(writes_land_while_a_thread_reads_and_afterwards),
     CASE(writes_keep_their_order_with_the_stream_and_its_end), CASE(regions_come_and_go),
     CASE(memory_is_left_alone_after_riounmap_or_rclose), CASE(mapped_pages_stay_private),
     CASE(a_killed_writer_ends_the_stream), CASE(bad_arguments))
