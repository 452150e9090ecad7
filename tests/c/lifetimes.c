/* Calls made while a process, its allocator or a thread is starting or ending. */
#include "connection.h"
#include "transcript.h"

#include "loading.h"
#include <fcntl.h>
#include <limits.h>

static int early_client, early_server;

static void connect_before_constructors(int count, char **arguments, char **environment)
{
    if (count != 2 || strcmp(arguments[1], "use_an_early_connection") != 0)
        return;
    /* A library's constructor runs after libc's, which sets this. */
    environ = environment;
    connect_pair();
    REQUIRE(signal(SIGPIPE, SIG_IGN) != SIG_ERR && fcntl(client, F_GETFL) == O_RDWR);
    round_trips(WARM_UP_ROUND_TRIPS);
    deliver("early");
    REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 0) == 1);
    early_client = client;
    early_server = server;
}

/* Runs before libc's own constructor. */
__attribute__((section(".preinit_array"), used)) static void (*early)(int, char **, char **) = connect_before_constructors;

static void use_an_early_connection(void)
{
    client = early_client;
    server = early_server;
    take_text(server, "early");
    prove_ring();
}

static void *connect_and_prove(void *unused)
{
    connect_pair();
    prove_ring();
    return unused;
}

/* jemalloc reads files from inside the first `malloc`, and has fork handlers and thread destructors. */
static void restart_with_jemalloc(const char *scenario, const char *order)
{
    restart_with(scenario, order, "libjemalloc.so.2");
    REQUIRE(dlsym(RTLD_DEFAULT, "mallctl"));
    run_in_thread(connect_and_prove, NULL);
    pid_t child = fork();
    if (child == 0) {
        run_in_thread(connect_and_prove, NULL);
        exit(0);
    }
    REQUIRE(status_of(child) == 0);
    prove_ring_after_fork();
}

static void jemalloc_first(void)
{
    restart_with_jemalloc(__func__, "%2$s %1$s");
}

static void jemalloc_last(void)
{
    restart_with_jemalloc(__func__, "%1$s %2$s");
}

static int first_act;

static void *act(void *unused)
{
    struct epoll_event event;
    switch (first_act) {
    case 0:
        REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 0) == 1);
        break;
    case 1:
        REQUIRE(epoll_wait(epoll_set, &event, 1, 20000) == 1);
        break;
    case 2:
        put_text(server, "first");
        take_text(client, "first");
        break;
    case 3:
        REQUIRE(close(dup(server)) == 0);
        break;
    }
    take_text(server, "waiting");
    return unused;
}

static void act_in_new_threads(void)
{
    for (first_act = 0; first_act <= 4; first_act++) {
        deliver("waiting");
        run_in_thread(act, NULL);
    }
}

static void a_threads_first_act(void)
{
    after_and_before_upgrade(act_in_new_threads);
}

static void use_the_pair_and_a_new_one(void)
{
    prove_ring();
    connect_and_prove(NULL);
    REQUIRE(poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1, 1) == 0);
}

static pthread_key_t key;

/* Setting the key again earns another pass, and the last comes after every other destructor. */
static void destroy_key(void *pass)
{
    if ((long)pass < PTHREAD_DESTRUCTOR_ITERATIONS)
        REQUIRE(pthread_setspecific(key, (void *)((long)pass + 1)) == 0);
    else
        use_the_pair_and_a_new_one();
}

static void *set_key(void *unused)
{
    one_round_trip();
    REQUIRE(pthread_key_create(&key, destroy_key) == 0 && pthread_setspecific(key, (void *)1) == 0);
    return unused;
}

static void after_thread_locals_are_gone(void)
{
    run_in_thread(set_key, NULL);
    prove_ring();
}

static bool talks_at_exit;

__attribute__((destructor)) static void talk_in_a_destructor(void)
{
    if (talks_at_exit) {
        take_text(server, "unread");
        use_the_pair_and_a_new_one();
    }
}

static void in_a_destructor(void)
{
    deliver("unread");
    talks_at_exit = true;
}

static void *use_a_small_stack(void *unused)
{
    int ends[2];
    char received[4];
    use_the_pair_and_a_new_one();
    REQUIRE(pipe(ends) == 0);
    deliver("pipe");
    REQUIRE(splice(server, NULL, ends[1], NULL, 4, 0) == 4 && splice(ends[0], NULL, server, NULL, 4, 0) == 4);
    REQUIRE(recv(client, received, 4, MSG_WAITALL) == 4 && close(client) == 0 && close(server) == 0);
    return unused;
}

static void on_a_small_stack(void)
{
    pthread_attr_t small;
    REQUIRE(pthread_attr_init(&small) == 0);
    REQUIRE(pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN > 65536 ? PTHREAD_STACK_MIN : 65536) == 0);
    run_in_thread(use_a_small_stack, &small);
}

const struct scenario scenarios[] = {
    { SCENARIO(use_an_early_connection), .test = "a_connection_from_an_earlier_constructor_upgrades",
        .native = true },
    { SCENARIO(jemalloc_first), .test = "jemalloc_starts_when_loaded_first" },
    { SCENARIO(jemalloc_last), .test = "jemalloc_starts_when_loaded_last" },
    { SCENARIO(a_threads_first_act), .test = "any_call_can_be_a_threads_first_act", .native = true },
    { SCENARIO(after_thread_locals_are_gone), .test = "sockets_work_after_thread_locals_are_gone", .native = true },
    { SCENARIO(in_a_destructor), .test = "sockets_work_in_the_programs_destructor", .native = true },
    { SCENARIO(on_a_small_stack), .test = "sockets_work_on_a_small_stack" },
    { 0 },
};
