/* The library runs on a stack of its own, which the program must neither notice nor pay much for. */
#include "connection.h"
#include "transcript.h"
#include "isolation.h"

#include <limits.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { SLEEPERS = 500, THREAD_STACK = 128 << 10 };

static long status_kib(const char *field)
{
    char line[128];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kib = atol(line + strlen(field));
    REQUIRE(fclose(status) == 0 && kib >= 0);
    return kib;
}

static void *upgrade_a_new_pair(void *unused)
{
    connect_pair();
    for (int trip = 0; trip < 10 * WARM_UP_ROUND_TRIPS; trip++)
        one_round_trip();
    return unused;
}

static void upgrade_on_the_smallest_stack(void)
{
    pthread_attr_t smallest;
    REQUIRE(pthread_attr_init(&smallest) == 0 && pthread_attr_setstacksize(&smallest, PTHREAD_STACK_MIN) == 0);
    run_in_thread(upgrade_a_new_pair, &smallest);
    prove_ring();
}

static void alarm_soon(void (*handler)(int), int flags)
{
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = handler, .sa_flags = flags }, NULL) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 20000 }, { 0, 2000 } }, NULL) == 0);
}

static void stop_alarms(void)
{
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL) == 0);
}

static char *volatile handlers_frame;
static sigjmp_buf before_read;

static void note_frame(int signal)
{
    (void)signal;
    handlers_frame = __builtin_frame_address(0);
    one_round_trip();
}

static void note_frame_and_jump(int signal)
{
    note_frame(signal);
    siglongjmp(before_read, 1);
}

static void require_handler_below(char *frame)
{
    REQUIRE(handlers_frame < frame && frame - handlers_frame < 32 << 10);
}

static void interrupt_reads(void)
{
    char byte;
    alarm_soon(note_frame, 0);
    OBSERVE(read(server, &byte, 1));
    stop_alarms();
    require_handler_below(&byte);
    for (volatile int turn = 0; turn < 100; turn++) {
        if (sigsetjmp(before_read, true) == 0) {
            alarm_soon(note_frame_and_jump, 0);
            REQUIRE(read(server, &byte, 1) == -2);
        }
        stop_alarms();
        require_handler_below(&byte);
    }
}

/* Under a filter, the library lets handlers run in the middle of its sleep. */
static void run_handlers_on_the_callers_stack(void)
{
    interrupt_reads();
    prove_ring();
    filter_call(SYS_memfd_create, SECCOMP_RET_ERRNO | EPERM);
    interrupt_reads();
}

static void ignore(int signal)
{
    (void)signal;
}

static void read_between_marks(int signal)
{
    volatile char marks[1024];
    char byte;
    for (size_t index = 0; index < sizeof marks; index++)
        marks[index] = signal;
    alarm_soon(ignore, SA_ONSTACK);
    OBSERVE(read(server, &byte, 1));
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 500 }, { 0, 500 } }, NULL) == 0);
    REQUIRE(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_ONSTACK | SA_RESTART }, NULL) == 0);
    for (int trip = 0; trip < 5000; trip++)
        one_round_trip();
    stop_alarms();
    for (size_t index = 0; index < sizeof marks; index++)
        REQUIRE(marks[index] == signal);
}

static void nest_signals_on_an_alternate_stack(void)
{
    static char alternate[128 << 10];
    sigset_t mask;
    REQUIRE(sigaltstack(&(stack_t){ .ss_sp = alternate, .ss_size = sizeof alternate }, NULL) == 0);
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = read_between_marks, .sa_flags = SA_ONSTACK }, NULL) == 0);
    REQUIRE(raise(SIGUSR1) == 0 && sigprocmask(SIG_BLOCK, NULL, &mask) == 0);
    OBSERVE(sigisemptyset(&mask));
    prove_ring();
}

static pthread_t sleepers[SLEEPERS];
static char *sleepers_stacks;
static sem_t awake;

static void *sleep_in_read(void *unused)
{
    char byte;
    int socket = server;
    REQUIRE(recv(socket, &byte, 1, MSG_DONTWAIT) == -1 && sem_post(&awake) == 0);
    REQUIRE(read(socket, &byte, 1) == 1);
    return unused;
}

/* The sleepers' stacks are mapped beforehand, so that what the threads add is the library's. */
static void prepare_for_sleepers(void)
{
    sleepers_stacks = mmap(NULL, SLEEPERS * THREAD_STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    REQUIRE(sleepers_stacks != MAP_FAILED && sem_init(&awake, 0, 0) == 0);
    madvise(sleepers_stacks, SLEEPERS * THREAD_STACK, MADV_NOHUGEPAGE);
}

static void start_sleepers(void)
{
    pthread_attr_t attributes;
    REQUIRE(pthread_attr_init(&attributes) == 0);
    for (int index = 0; index < SLEEPERS; index++) {
        REQUIRE(pthread_attr_setstack(&attributes, sleepers_stacks + index * THREAD_STACK, THREAD_STACK) == 0);
        REQUIRE(pthread_create(&sleepers[index], &attributes, sleep_in_read, NULL) == 0 && sem_wait(&awake) == 0);
    }
}

static void wake_sleepers(void)
{
    static const char bytes[SLEEPERS];
    REQUIRE(write(client, bytes, SLEEPERS) == SLEEPERS);
    for (int index = 0; index < SLEEPERS; index++)
        REQUIRE(pthread_join(sleepers[index], NULL) == 0);
}

static void cancel_sleepers(void)
{
    for (int index = 0; index < SLEEPERS; index++)
        REQUIRE(pthread_cancel(sleepers[index]) == 0 && pthread_join(sleepers[index], NULL) == 0);
}

static void sleep_in_many_threads(void)
{
    enum { SLACK_KIB = 8 << 10, PAGES_EACH = 5 };
    prepare_for_sleepers();
    /* The first cancellation loads the unwinder and makes an arena. */
    start_sleepers();
    cancel_sleepers();
    REQUIRE(madvise(sleepers_stacks, SLEEPERS * THREAD_STACK, MADV_DONTNEED) == 0);
    long size = status_kib("VmSize:"), resident = status_kib("RssAnon:");
    start_sleepers();
    REQUIRE(status_kib("RssAnon:") - resident < SLEEPERS * PAGES_EACH * (getpagesize() >> 10));
    pid_t child = fork();
    if (child == 0)
        _exit(status_kib("VmSize:") > size + SLACK_KIB);
    OBSERVE(status_of(child));
    wake_sleepers();
    REQUIRE(status_kib("VmSize:") < size + SLACK_KIB);
    start_sleepers();
    cancel_sleepers();
    REQUIRE(status_kib("VmSize:") < size + SLACK_KIB);
    prove_ring_after_fork();
}

static void sleep_after_mlockall(void)
{
    prepare_for_sleepers();
    REQUIRE(mlockall(MCL_FUTURE) == 0);
    long locked = status_kib("VmLck:");
    start_sleepers();
    REQUIRE(status_kib("VmLck:") - locked < 2 << 10);
    wake_sleepers();
    prove_ring();
}

static void sleep_under_an_address_space_limit(void)
{
    enum { ROOM = 64 << 20 };
    prepare_for_sleepers();
    rlim_t limit = status_kib("VmSize:") * 1024 + ROOM;
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){ limit, limit }) == 0);
    start_sleepers();
    void *most = mmap(NULL, ROOM / 4 * 3, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(most != MAP_FAILED && munmap(most, ROOM / 4 * 3) == 0);
    /* No stack is left for this thread, so the upgrade waits for the main one. */
    int first_client = client, first_server = server;
    upgrade_on_the_smallest_stack();
    client = first_client, server = first_server;
    wake_sleepers();
    prove_ring();
}

const struct scenario scenarios[] = {
    { SCENARIO(upgrade_on_the_smallest_stack), .test = "a_thread_with_the_smallest_stack_upgrades_a_connection" },
    { SCENARIO(run_handlers_on_the_callers_stack),
        .test = "handlers_run_on_the_stack_of_the_call_that_they_interrupt" },
    { SCENARIO(nest_signals_on_an_alternate_stack), .test = "a_second_signal_spares_the_frames_on_an_alternate_stack" },
    { SCENARIO(sleep_in_many_threads), .test = "threads_in_read_cost_little_and_leave_nothing_behind",
        .not_on_nic = "hundreds of threads take too long in the lab" },
    { SCENARIO(sleep_after_mlockall), .test = "mlockall_locks_no_stack_of_the_librarys",
        .not_on_nic = "hundreds of threads take too long in the lab" },
    { SCENARIO(sleep_under_an_address_space_limit), .test = "threads_in_read_leave_the_program_its_address_space",
        .not_on_nic = "hundreds of threads take too long in the lab" },
    { 0 },
};
