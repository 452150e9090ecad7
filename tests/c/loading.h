/* Plug-ins and restarts, for scenarios that include connection.h first. */
#include <dlfcn.h>

/* The build puts each file of plugins/ beside the scenarios. */
static inline char *plugin_path(const char *name)
{
    char *own = realpath("/proc/self/exe", NULL), *path;
    REQUIRE(own && asprintf(&path, "%.*s/%s.so", (int)(strrchr(own, '/') - own), own, name) > 0);
    return path;
}

static inline void *find(void *handle, const char *name)
{
    void *found = dlsym(handle, name);
    REQUIRE(found);
    return found;
}

/*
 * Starts the scenario again with other preloads, and returns only there. In `order`, the first
 * argument is the present list, and the second is `other`.
 */
static inline void restart_with(const char *scenario, const char *order, const char *other)
{
    char *libraries;
    if (getenv("RESTARTED"))
        return;
    REQUIRE(asprintf(&libraries, order, getenv("LD_PRELOAD") ?: "", other) >= 0);
    REQUIRE(setenv("LD_PRELOAD", libraries, true) == 0 && setenv("RESTARTED", "1", true) == 0);
    REQUIRE(execl("/proc/self/exe", program_invocation_name, scenario, (char *)NULL) == 0);
}

/* As `restart_with`, with a variable that is to keep the new process on TCP. */
static inline void restart_on_tcp(const char *scenario, const char *name, const char *value)
{
    REQUIRE(setenv("STARTS_ON_TCP", "1", true) == 0 && setenv(name, value, true) == 0);
    restart_with(scenario, "%1$s", "");
}

static long (*put)(int, const void *, size_t), (*take)(int, void *, size_t);

static inline void *use_plugin(void *handle)
{
    REQUIRE(handle);
    put = find(handle, "put");
    take = find(handle, "take");
    return handle;
}

/* Each byte goes one way through `put` and `take`, and comes back through libc. */
static inline void mixed_round_trip(void)
{
    static char trip;
    char byte = ++trip;
    REQUIRE(put(client, &byte, 1) == 1 && take(server, &byte, 1) == 1 && byte == trip);
    pass_byte(server, client, byte);
}

/* The two ways to a socket keep their order, and both read what was there before. */
static inline void interleave(void)
{
    char bytes[8];
    put_text(client, "A");
    REQUIRE(put(client, "B", 1) == 1);
    put_text(client, "C");
    REQUIRE(recv(server, bytes, 3, MSG_PEEK | MSG_WAITALL) == 3);
    REQUIRE(take(server, bytes, 2) == 2 && memcmp(bytes, "AB", 2) == 0);
    take_text(server, "C");
}
