/* Under a limit on memory, the program can have nearly all that it would have on TCP. */
#include "connection.h"
#include "transcript.h"

#include "bulk_pairs.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { CONNECTIONS = 24, SOCKETS = 900, NOBODY = 65534 };

static struct sockaddr_in address;

static void limit(int resource, rlim_t most)
{
    struct rlimit limits;
    REQUIRE(getrlimit(resource, &limits) == 0);
    limits.rlim_cur = most < limits.rlim_max ? most : limits.rlim_max;
    REQUIRE(setrlimit(resource, &limits) == 0);
}

static char *allocate(size_t bytes)
{
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

static void start_alone(bool returns_blocks)
{
    REQUIRE(close(client) == 0 && close(server) == 0);
    start_peer(&address, returns_blocks);
}

/* Returns the first. */
static int open_connections(void)
{
    int first = dial_busy(&address);
    for (int count = 1; count < CONNECTIONS; count++)
        dial_busy(&address);
    return first;
}

static void lock_memory(int flags, bool is_before_upgrade)
{
    start_alone(true);
    limit(RLIMIT_MEMLOCK, 5 * MIB);
    REQUIRE(geteuid() != 0 || seteuid(NOBODY) == 0);
    int first = is_before_upgrade ? -1 : open_connections();
    char *untouched = allocate(BLOCK);
    long shared = status_bytes(getpid(), "RssShmem");
    REQUIRE(mlockall(flags) == 0);
    /* The few pages that forked holders share cannot be told from the program's. */
    REQUIRE(status_bytes(getpid(), "RssShmem") <= shared + 16 * KIB);
    long locked = status_bytes(getpid(), "VmLck");
    REQUIRE(locked < 3 * MIB && (locked > MIB) == !!(flags & MCL_CURRENT));

    unsigned char residence[BLOCK / (4 * KIB)];
    REQUIRE(mincore(untouched, BLOCK, residence) == 0);
    printf("old memory is resident: %d\n", residence[0] & 1);
    first = is_before_upgrade ? open_connections() : first;
    prove_ring_to_peer(pinged);
    prove_ring_to_peer(first);
    REQUIRE(status_bytes(getpid(), "RssShmem") < CONNECTIONS * 32 * KIB);
    send_blocks(first, BLOCK);
    REQUIRE(status_bytes(getpid(), "VmLck") <= locked + BLOCK);

    locked = status_bytes(getpid(), "VmLck");
    REQUIRE(mincore(allocate(MIB), BLOCK, residence) == 0);
    printf("new memory is resident: %d, locked: %ld\n", residence[0] & 1, status_bytes(getpid(), "VmLck") - locked);
}

static void lock_in_every_way(void)
{
    const int ways[] = { MCL_CURRENT, MCL_FUTURE, MCL_CURRENT | MCL_FUTURE, MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT };
    for (size_t way = 0; way < 2 * sizeof ways / sizeof *ways; way++) {
        pid_t child = fork_bound_child();
        if (child == 0) {
            lock_memory(ways[way / 2], way % 2);
            /* Under another user, this child could not signal its death to its peer. */
            _exit(seteuid(getuid()));
        }
        REQUIRE(status_of(child) == 0);
    }
}

static void refuse_to_lock(void)
{
    REQUIRE(geteuid() != 0 || seteuid(NOBODY) == 0);
    OBSERVE(mlockall(0));
    OBSERVE(mlockall(MCL_ONFAULT));
    OBSERVE(mlockall(MCL_CURRENT | 64));
    limit(RLIMIT_MEMLOCK, MIB);
    OBSERVE(mlockall(MCL_CURRENT));
    limit(RLIMIT_MEMLOCK, 0);
    OBSERVE(mlockall(MCL_CURRENT));
    OBSERVE(status_bytes(getpid(), "VmLck"));
    limit(RLIMIT_MEMLOCK, 5 * MIB);
    OBSERVE(mlockall(MCL_FUTURE));
    OBSERVE(mlockall(MCL_CURRENT));
    long locked = status_bytes(getpid(), "VmLck");
    allocate(MIB);
    OBSERVE(status_bytes(getpid(), "VmLck") - locked);
}

static void limit_address_space_first(void)
{
    start_alone(true);
    limit(RLIMIT_AS, status_bytes(getpid(), "VmSize") + 32 * MIB);
    prove_ring_to_peer(open_connections());
    allocate(27 * MIB);
}

static void limit_address_space_later(void)
{
    start_alone(true);
    long before = status_bytes(getpid(), "VmSize");
    open_connections();
    prove_ring_to_peer(pinged);
    limit(RLIMIT_AS, before + 32 * MIB);
    allocate(27 * MIB);
}

static void limit_data_later(void)
{
    /* The reserve is the largest part of what the library has. */
    limit(RLIMIT_DATA, status_bytes(getpid(), "VmData") + (is_preloaded() ? 2 : 4) * MIB);
    allocate(3 * MIB + MIB / 2);
    prove_ring();
}

static char cgroup[512];

static bool set(const char *file, long value)
{
    char path[600];
    sprintf(path, "%s/%s", cgroup, file);
    FILE *stream = fopen(path, "r+");
    return stream && fprintf(stream, "%ld", value) > 0 && fclose(stream) == 0;
}

static bool set_cgroup_limit(long bytes)
{
    return set("memory.limit_in_bytes", bytes) || set("memory.max", bytes);
}

/* Runs `body` in a child, which it moves into a new cgroup below this process's own. Its peer stays outside. */
static void in_cgroup(long bytes, void (*body)(void))
{
    char line[400], *found;
    FILE *own = fopen("/proc/self/cgroup", "r");
    while (fgets(line, sizeof line, own))
        if ((found = strstr(line, ":memory:")))
            sprintf(cgroup, "/sys/fs/cgroup/memory%s/test-%d", strtok(found + 8, "\n"), getpid());
        else if (!*cgroup && strncmp(line, "0::", 3) == 0)
            sprintf(cgroup, "/sys/fs/cgroup%s/test-%d", strtok(line + 3, "\n"), getpid());
    if (mkdir(cgroup, 0755) != 0 || !set_cgroup_limit(bytes)) {
        rmdir(cgroup);
        puts("WARNING: no memory cgroup can be made here, so its limit was not tested");
        return;
    }
    start_alone(false);
    pid_t child = fork_bound_child();
    if (child == 0) {
        REQUIRE(set("cgroup.procs", getpid()));
        body();
        _exit(0);
    }
    int status = status_of(child);
    REQUIRE(rmdir(cgroup) == 0 && status == 0);
}

static void send_on_many(void)
{
    prove_ring_to_peer(dial_busy(&address));
    for (int count = 0; count < 2 * CONNECTIONS; count++) {
        send_blocks(dial_busy(&address), 1);
        REQUIRE(count > 0 || !is_preloaded() || status_bytes(getpid(), "RssShmem") > RING_BYTES / 2);
    }
}

static void send_from_a_small_cgroup(void)
{
    in_cgroup(16 * MIB, send_on_many);
}

static void open_many(void)
{
    limit(RLIMIT_NOFILE, SOCKETS + 100);
    memset(allocate(8 * MIB), 1, 8 * MIB);
    long before = status_bytes(getpid(), "RssAnon");
    for (int count = 0; count < SOCKETS; count++)
        REQUIRE(socket(AF_INET, SOCK_STREAM, 0) >= 0);
    REQUIRE(status_bytes(getpid(), "RssAnon") - before < 400 * KIB);
}

static void open_many_in_a_small_cgroup(void)
{
    in_cgroup(14 * MIB, open_many);
}

static void grow_under_a_lowered_limit(void)
{
    int sockets[CONNECTIONS];
    for (int index = 0; index < CONNECTIONS; index++)
        send_blocks(sockets[index] = dial_busy(&address), 1);
    prove_ring_to_peer(pinged);
    REQUIRE(!is_preloaded() || status_bytes(getpid(), "RssShmem") > CONNECTIONS * RING_BYTES / 2);
    REQUIRE(set_cgroup_limit(32 * MIB));
    /* No connection is ever idle. The library notices a new limit within a second. */
    for (int step = -30; step < 26; step++) {
        for (int index = 0; index < CONNECTIONS; index++)
            pinged = sockets[index], ping(), ping();
        if (step >= 0)
            memset(allocate(MIB), 1, MIB);
        usleep(!is_preloaded() ? 0 : step < 0 ? 35000 : 10000);
    }
}

static void grow_in_a_cgroup(void)
{
    in_cgroup(512 * MIB, grow_under_a_lowered_limit);
}

#define NOT_ON_NIC "it measures shared memory, over too many connections for the lab"

const struct scenario scenarios[] = {
    { SCENARIO(lock_in_every_way), .test = "mlockall_locks_only_the_programs_memory", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(refuse_to_lock), .test = "mlockall_fails_as_on_linux", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(limit_address_space_first),
        .test = "rings_take_little_of_a_limit_on_address_space", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(limit_address_space_later),
        .test = "rings_give_way_to_a_lowered_limit_on_address_space", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(limit_data_later),
        .test = "the_reserve_gives_way_to_a_lowered_limit_on_data", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(send_from_a_small_cgroup),
        .test = "a_small_cgroup_can_send_to_a_peer_with_no_limit", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(open_many_in_a_small_cgroup),
        .test = "a_small_cgroup_pays_for_few_of_its_sockets", .not_on_nic = NOT_ON_NIC },
    { SCENARIO(grow_in_a_cgroup),
        .test = "rings_give_way_to_a_program_that_grows_in_its_cgroup", .not_on_nic = NOT_ON_NIC },
    { 0 },
};
