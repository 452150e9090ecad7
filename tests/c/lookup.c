/* libc's functions, found in other ways than the program's own calls. Each stays accelerated. */
#include "connection.h"
#include "transcript.h"

#include "loading.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

ssize_t __read(int, void *, size_t), __write(int, const void *, size_t);

static void stay_on_the_ring(void)
{
    unsigned long long before = tcp_bytes(client);
    interleave();
    added_to_tcp(client, mixed_round_trip, WARM_UP_ROUND_TRIPS);
    REQUIRE(!is_preloaded() || tcp_bytes(client) == before);
    connect_pair();
    prove_ring_by(client, mixed_round_trip);
}

static void *libc(void)
{
    return dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
}

static void by_handle(void)
{
    put = find(libc(), "write");
    take = find(libc(), "read");
    REQUIRE(put == write && take == find(RTLD_NEXT, "read") && take == find(RTLD_DEFAULT, "read"));
    stay_on_the_ring();
}

static void by_version(void)
{
    put = dlvsym(libc(), "write", FIRST_VERSION);
    take = dlvsym(RTLD_NEXT, "__read", FIRST_VERSION);
    stay_on_the_ring();
}

static void by_alias(void)
{
    put = __write;
    take = __read;
    stay_on_the_ring();
}

static void without_cancellation(void)
{
    put = dlvsym(libc(), "__write_nocancel", "GLIBC_PRIVATE");
    take = dlvsym(libc(), "__read_nocancel", "GLIBC_PRIVATE");
    stay_on_the_ring();
}

/* The loader fills these before any constructor runs. */
static ssize_t (*const volatile in_data)(int, const void *, size_t) = write;
static __thread ssize_t (*volatile in_thread_data)(int, void *, size_t) = read;

static void from_data(void)
{
    put = in_data;
    take = in_thread_data;
    stay_on_the_ring();
}

static ssize_t (*choose_read(void))(int, void *, size_t)
{
    return read;
}

static ssize_t chosen_read(int, void *, size_t) __attribute__((ifunc("choose_read")));

static void through_a_resolver(void)
{
    put = write;
    take = chosen_read;
    stay_on_the_ring();
}

/* Only the old version gives a script with no first line to the shell. */
static void spawn_as_old_programs_do(void)
{
    int (*spawn)(pid_t *, const char *, void *, void *, char **, char **) = dlvsym(libc(), "posix_spawn", FIRST_VERSION);
    char path[32];
    pid_t child;
    int script = fcntl(memfd_create("script", 0), F_DUPFD, 10);
    snprintf(path, sizeof path, "/proc/self/fd/%d", script);
    /* The shell takes only one digit. */
    REQUIRE(dup2(server, 3) == 3);
    put_text(script, "read line <&3 && test $line = unread");
    deliver("unread\n");
    if (OBSERVE(spawn(&child, path, NULL, NULL, (char *[]){ path, NULL }, environ)) == 0)
        REQUIRE(status_of(child) == 0);
}

static void *found_first[2];

static void find_before_constructors(void)
{
    found_first[0] = dlvsym(RTLD_NEXT, "write", FIRST_VERSION);
    found_first[1] = dlvsym(RTLD_NEXT, "read", FIRST_VERSION);
}

__attribute__((section(".preinit_array"), used)) static void (*early)(void) = find_before_constructors;

static void before_constructors(void)
{
    put = found_first[0];
    take = found_first[1];
    stay_on_the_ring();
}

static void from_a_deep_bound_plugin(void)
{
    use_plugin(dlopen(plugin_path("through_libc"), RTLD_NOW | RTLD_DEEPBIND));
    stay_on_the_ring();
}

static void without_writable_code(void)
{
    enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
    REQUIRE(prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) == 0);
    restart_with(__func__, "%1$s", "");
    from_a_deep_bound_plugin();
}

static void on_signal(int signal)
{
    REQUIRE(signal == SIGUSR1);
}

/* The other library sees each of the program's calls once, and none of ours. */
static void beside_a_wrapper(const char *scenario, const char *order)
{
    restart_with(scenario, order, plugin_path("wrapper"));
    long *reads = find(RTLD_DEFAULT, "wrapped_reads"), *others = find(RTLD_DEFAULT, "wrapped_others");
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL) == 0 && raise(SIGUSR1) == 0);
    REQUIRE(syscall(SYS_write, client, "x", 1) == 1);
    take_text(server, "x");
    connect_pair();
    prove_ring();
    *reads = 0;
    round_trips(10);
    REQUIRE(*reads == 20 && *others == 2);
}

static void wrapper_first(void)
{
    beside_a_wrapper(__func__, "%2$s %1$s");
}

static void wrapper_last(void)
{
    beside_a_wrapper(__func__, "%1$s %2$s");
}

static void *handler_in_kernel(int signal)
{
    void *action[4];
    REQUIRE(syscall(SYS_rt_sigaction, signal, NULL, action, 8) == 0);
    return action[0];
}

static void through_syscall_a_handler_is_the_programs(void)
{
    struct sigaction action;
    void *bare[4];
    REQUIRE(signal(SIGUSR1, on_signal) == SIG_DFL && handler_in_kernel(SIGUSR1) == on_signal);
    REQUIRE(syscall(SYS_rt_sigaction, SIGUSR1, NULL, bare, 8) == 0 && !((long)bare[1] & SA_SIGINFO));
    REQUIRE(syscall(SYS_rt_sigaction, SIGUSR2, bare, NULL, 8) == 0);
    REQUIRE(sigaction(SIGUSR2, NULL, &action) == 0 && action.sa_handler == on_signal);
}

static void *object_of(void *address)
{
    Dl_info info;
    REQUIRE(dladdr(address, &info));
    return info.dli_fbase;
}

static void find_libc_untouched(void)
{
    const char *names[] = { "read", "__write", "close", "sigaction", "signal", "epoll_wait", "fopen", "fork", "socket" };
    for (size_t index = 0; index < sizeof names / sizeof *names; index++)
        REQUIRE(object_of(find(RTLD_DEFAULT, names[index])) == object_of(find(libc(), "getpid")));
    REQUIRE(object_of(in_data) == object_of(find(libc(), "getpid")));
}

static void switched_off(void)
{
    restart_on_tcp(__func__, "RSOCKET_MODE", "off");
    find_libc_untouched();
}

static void left_out(void)
{
    restart_on_tcp(__func__, "RSOCKET_PROGRAMS", "another");
    find_libc_untouched();
}

/* The other library's constructor has libc's own `read` before ours can run. */
static void after_an_earlier_constructor(void)
{
    REQUIRE(setenv("STARTS_ON_TCP", "1", true) == 0);
    restart_with(__func__, "%1$s %2$s", plugin_path("first_wrapper"));
}

/* A program that probes for a function must not find one that libc lacks. */
static void no_new_names(void)
{
    const char *names[] = { "pidfd_spawn", "epoll_pwait2", "io_uring_queue_init", "svcfd_create", "_Fork" };
    for (size_t index = 0; index < sizeof names / sizeof *names; index++)
        printf("%s: %d\n", names[index], dlsym(RTLD_DEFAULT, names[index]) != NULL);
}

const struct scenario scenarios[] = {
    { SCENARIO(by_handle), .test = "dlsym_on_libc_reaches_the_ring" },
    { SCENARIO(by_version), .test = "dlvsym_reaches_the_ring" },
    { SCENARIO(by_alias), .test = "libcs_aliases_reach_the_ring" },
    { SCENARIO(without_cancellation), .test = "libcs_private_forms_reach_the_ring" },
    { SCENARIO(from_data), .test = "pointers_that_the_loader_fills_reach_the_ring" },
    { SCENARIO(before_constructors), .test = "functions_found_before_any_constructor_reach_the_ring" },
    { SCENARIO(from_a_deep_bound_plugin), .test = "a_deep_bound_plugin_reaches_the_ring" },
    { SCENARIO(without_writable_code), .test = "libc_is_redirected_where_no_page_may_become_executable" },
    { SCENARIO(wrapper_first), .test = "an_earlier_preload_sees_each_call_once",
        .not_on_nic = "libibverbs calls libc by name, and so reaches the program's definitions" },
    { SCENARIO(wrapper_last), .test = "a_later_preload_sees_each_call_once",
        .not_on_nic = "libibverbs calls libc by name, and so reaches the program's definitions" },
    { SCENARIO(through_syscall_a_handler_is_the_programs), .test = "the_bare_sigaction_shows_the_programs_handler" },
    { SCENARIO(switched_off), .test = "switched_off_the_library_leaves_libc_alone" },
    { SCENARIO(left_out), .test = "in_a_program_that_is_left_out_the_library_leaves_libc_alone" },
    { SCENARIO(after_an_earlier_constructor), .test = "an_earlier_constructor_keeps_the_process_on_tcp" },
    { SCENARIO(through_a_resolver), .test = "a_function_that_a_resolver_chose_reaches_the_ring" },
    { SCENARIO(spawn_as_old_programs_do), .test = "the_old_posix_spawn_keeps_its_behaviour" },
    { SCENARIO(no_new_names), .test = "a_function_that_libc_lacks_is_not_found" },
    { 0 },
};
