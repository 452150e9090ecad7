/* Shared objects that are loaded, or first used, once a connection has upgraded. */
#include "connection.h"
#include "transcript.h"

#include "loading.h"

#include <elf.h>
#include <fcntl.h>
#include <iconv.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

static void stay_on_tcp(void)
{
    interleave();
    prove_tcp_by(client, mixed_round_trip);
    connect_pair();
    prove_tcp_by(client, one_round_trip);
}

/* The plug-in's constructor must get the bytes that were on the ring. */
static void *load_inline_calls(const char *path)
{
    char number[16];
    deliver("unread");
    snprintf(number, sizeof number, "%d", server);
    REQUIRE(setenv("READ_AT_LOAD", number, true) == 0);
    void *plugin = use_plugin(dlopen(path, RTLD_NOW));
    REQUIRE(strcmp(find(plugin, "read_at_load"), "unread") == 0);
    return plugin;
}

static void with_inline_calls(void)
{
    load_inline_calls(plugin_path("inline_calls"));
    stay_on_tcp();
}

static void harmless_ones(void)
{
    unsigned long long before = tcp_bytes(client);
    deliver("unread");
    use_plugin(dlopen(plugin_path("through_libc"), RTLD_LAZY));
    /* libc loads a converter by itself. */
    REQUIRE(iconv_open("UTF-16", "UTF-8") != (iconv_t)-1 && !dlopen("absent.so", RTLD_NOW));
    take_text(server, "unread");
    mixed_round_trip();
    REQUIRE(!is_preloaded() || tcp_bytes(client) == before);
}

/* The loader gives the second one the first one's record and address. */
static void in_the_place_of_a_harmless_one(void)
{
    REQUIRE(dlclose(use_plugin(dlopen(plugin_path("through_libc"), RTLD_NOW))) == 0);
    with_inline_calls();
}

static void copy_plugin(const char *name, const char *path)
{
    unlink(path);
    int from = open(plugin_path(name), O_RDONLY), to = open(path, O_WRONLY | O_CREAT | O_EXCL, 0700);
    REQUIRE(sendfile(to, from, NULL, 1 << 20) > 0 && close(from) == 0 && close(to) == 0);
}

/* A plug-in is loaded before any scan, and its file is then replaced by the other's. */
__attribute__((constructor)) static void load_and_replace(int count, char **arguments)
{
    bool is_harmless = count == 2 && strcmp(arguments[1], "harmless_in_memory") == 0;
    if (is_harmless || (count == 2 && strcmp(arguments[1], "harmless_on_disk") == 0)) {
        static char path[64];
        snprintf(path, sizeof path, "/tmp/rsocket-plugin-%d.so", getpid());
        copy_plugin(is_harmless ? "through_libc" : "inline_calls", path);
        use_plugin(dlopen(path, RTLD_NOW));
        copy_plugin(is_harmless ? "inline_calls" : "through_libc", path);
        connect_pair();
        is_harmless ? prove_ring_by(client, mixed_round_trip) : prove_tcp_by(client, one_round_trip);
        REQUIRE(unlink(path) == 0 && fflush(stdout) == 0);
        _exit(0);
    }
}

static void in_a_new_namespace(void)
{
    char bytes[8];
    deliver("unread");
    use_plugin(dlmopen(LM_ID_NEWLM, plugin_path("through_libc"), RTLD_NOW));
    REQUIRE(take(server, bytes, sizeof bytes) == 6 && memcmp(bytes, "unread", 6) == 0);
    stay_on_tcp();
}

static void under_an_auditor(void)
{
    restart_on_tcp(__func__, "LD_AUDIT", plugin_path("auditor"));
}

/* The loader does not mind, and the scan must not take it for clean. */
static void with_broken_unwind_tables(void)
{
    char path[64], noise[64];
    Elf64_Ehdr header;
    Elf64_Phdr segment = { 0 };
    snprintf(path, sizeof path, "/tmp/rsocket-plugin-%d.so", getpid());
    copy_plugin("inline_calls", path);
    int file = open(path, O_RDWR);
    REQUIRE(read(file, &header, sizeof header) == sizeof header && lseek(file, header.e_phoff, SEEK_SET) > 0);
    while (segment.p_type != PT_GNU_EH_FRAME)
        REQUIRE(read(file, &segment, sizeof segment) == sizeof segment);
    memset(noise, 0x7f, sizeof noise);
    REQUIRE(pwrite(file, noise, sizeof noise, segment.p_offset + 4) == sizeof noise && close(file) == 0);
    load_inline_calls(path);
    REQUIRE(unlink(path) == 0);
    stay_on_tcp();
}

static void trusted(void)
{
    REQUIRE(setenv("RSOCKET_INLINE_CALLS", "trust", true) == 0);
    restart_with(__func__, "%1$s %2$s", plugin_path("inline_calls"));
    prove_ring();
}

static void *converse(void *is_over)
{
    while (!__atomic_load_n((bool *)is_over, __ATOMIC_SEQ_CST))
        one_round_trip();
    return NULL;
}

static void while_another_thread_is_busy(void)
{
    static bool is_over;
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, converse, &is_over) == 0);
    for (int load = 0; load < 100; load++)
        REQUIRE(dlclose(use_plugin(dlopen(plugin_path("through_libc"), RTLD_NOW))) == 0);
    use_plugin(dlopen(plugin_path("inline_calls"), RTLD_NOW));
    __atomic_store_n(&is_over, true, __ATOMIC_SEQ_CST);
    REQUIRE(pthread_join(thread, NULL) == 0);
    stay_on_tcp();
}

/* The restarted scenario has proved the ring with liburing loaded. */
static void set_up_liburing(void)
{
    static char ring[1024];
    restart_with(__func__, "%1$s %2$s", "liburing.so.2");
    int (*set_up)(unsigned, void *, unsigned) = find(dlopen("liburing.so.2", RTLD_NOW), "io_uring_queue_init");
    deliver("unread");
    REQUIRE(set_up(4, ring, 0) == 0);
    take_text(server, "unread");
    prove_tcp_by(client, one_round_trip);
}

static void lock_for_reading(const char *path)
{
    REQUIRE(fcntl(open(path, O_RDONLY), F_SETLK, &(struct flock){ .l_type = F_RDLCK }) == 0);
}

/* Closing any descriptor of a file would drop the lock. */
__attribute__((constructor)) static void lock_own_files(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "record_locks_stay") == 0) {
        use_plugin(dlopen(plugin_path("through_libc"), RTLD_NOW));
        lock_for_reading(plugin_path("through_libc"));
        lock_for_reading("/proc/self/exe");
    }
}

static void record_locks_stay(void)
{
    const char *paths[] = { plugin_path("through_libc"), "/proc/self/exe" };
    for (int index = 0; index < 2; index++) {
        struct flock lock = { .l_type = F_WRLCK };
        REQUIRE(fcntl(open(paths[index], O_RDONLY), F_OFD_GETLK, &lock) == 0 && lock.l_type == F_RDLCK);
    }
}

/* With its file gone, the scan can only read its memory. */
__attribute__((constructor)) static void load_and_protect(int count, char **arguments)
{
    if (count == 2 && strcmp(arguments[1], "with_unreadable_code") == 0) {
        char path[64];
        snprintf(path, sizeof path, "/tmp/rsocket-plugin-%d.so", getpid());
        copy_plugin("through_libc", path);
        use_plugin(dlopen(path, RTLD_NOW));
        void *page = (void *)((long)put & -getpagesize());
        REQUIRE(unlink(path) == 0 && mprotect(page, 1, PROT_NONE) == 0);
        connect_pair();
        prove_tcp_by(client, one_round_trip);
        REQUIRE(fflush(stdout) == 0);
        _exit(0);
    }
}

const struct scenario scenarios[] = {
    { SCENARIO(with_inline_calls), .test = "an_object_with_inline_calls_takes_connections_back_before_it_runs" },
    { SCENARIO(harmless_ones), .test = "loading_harmless_objects_puts_no_byte_on_tcp" },
    { SCENARIO(in_the_place_of_a_harmless_one), .test = "an_object_in_the_place_of_an_unloaded_one_is_scanned" },
    { SCENARIO(in_a_new_namespace), .test = "a_second_libc_keeps_the_process_on_tcp" },
    { SCENARIO(under_an_auditor), .test = "an_auditor_keeps_the_process_on_tcp" },
    { SCENARIO(with_broken_unwind_tables), .test = "a_broken_object_keeps_the_process_on_tcp" },
    { SCENARIO(trusted), .test = "trusted_inline_calls_do_not_stop_an_upgrade" },
    { SCENARIO(while_another_thread_is_busy), .test = "objects_come_and_go_while_another_thread_is_busy" },
    { SCENARIO(set_up_liburing), .test = "liburing_counts_once_a_ring_is_set_up" },
    { SCENARIO(record_locks_stay), .test = "the_scan_spares_record_locks_on_loaded_files" },
    /* Constructors run these, before `main` would start a scan. */
    { .name = "harmless_in_memory", .test = "a_harmless_object_whose_file_is_replaced_stays_harmless" },
    { .name = "harmless_on_disk", .test = "replacing_an_objects_file_does_not_hide_its_calls" },
    { .name = "with_unreadable_code", .test = "code_that_cannot_be_read_keeps_the_process_on_tcp" },
    { 0 },
};
