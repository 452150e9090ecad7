/* /proc/self/fd lists the program's own fds, and none of the library's. */
#include "connection.h"
#include "transcript.h"

#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static int listed;

static void use(const char *name)
{
    if (name[0] != '.') {
        REQUIRE(fcntl(atoi(name), F_GETFD) >= 0);
        listed++;
    }
}

/* libc has closed the directory, which had a low fd, before the program sees these names. */
static void use_afterwards(const char *name)
{
    if (atoi(name) > 64)
        use(name);
    else
        listed += name[0] != '.';
}

static void by_readdir(const char *path)
{
    DIR *directory = opendir(path);
    for (struct dirent *entry; errno = 0, (entry = readdir(directory));)
        use(entry->d_name);
    REQUIRE(errno == 0 && closedir(directory) == 0);
}

static void by_readdir_r(const char *path)
{
    DIR *directory = opendir(path);
    for (struct dirent64 entry, *found; readdir64_r(directory, &entry, &found) == 0 && found;)
        use(entry.d_name);
    closedir(directory);
}

/* The buffer holds one entry, so that some calls find nothing but the library's. */
static void by_entries(const char *path, ssize_t (*read_some)(int, void *, size_t))
{
    struct dirent64 entry;
    int directory = open(path, O_RDONLY | O_DIRECTORY);
    while (read_some(directory, &entry, 32) > 0)
        use(entry.d_name);
    close(directory);
}

static ssize_t bare_getdents64(int fd, void *buffer, size_t length)
{
    return syscall(SYS_getdents64, fd, buffer, length);
}

static void by_getdents64(const char *path)
{
    by_entries(path, getdents64);
}

static void by_syscall(const char *path)
{
    by_entries(path, bare_getdents64);
}

static void by_scandir(const char *path)
{
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, alphasort);
    for (int index = 0; index < count; index++) {
        use_afterwards(entries[index]->d_name);
        free(entries[index]);
    }
    free(entries);
}

static void each_way(void)
{
    void (*ways[])(const char *) = { by_readdir, by_readdir_r, by_getdents64, by_syscall, by_scandir };
    char own[64];
    snprintf(own, sizeof own, "/proc/%d/task/%d/fd", getpid(), gettid());
    const char *paths[] = { "/proc/self/fd", "/dev/fd", "/proc/thread-self/fd", "/proc/self/fdinfo", own };
    for (size_t path = 0; path < sizeof paths / sizeof *paths; path++)
        for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
            listed = 0;
            ways[way](paths[path]);
            OBSERVE(listed);
        }
    prove_ring();
}

static void in_children(void)
{
    /* Unread bytes keep a descriptor of the library's in the epoll set, across a fork too. */
    deliver("unread");
    for (int shares_memory = 1; shares_memory >= 0; shares_memory--) {
        pid_t child = shares_memory ? vfork() : fork();
        if (child == 0) {
            listed = 0;
            by_syscall("/proc/self/fd");
            _exit(listed);
        }
        OBSERVE(status_of(child));
    }
    take_text(server, "unread");
}

/* libc has read every entry by the time that closing the sockets closes the library's descriptors. */
static void closing_all_that_is_listed(void)
{
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));)
        if (atoi(entry->d_name) > STDERR_FILENO && atoi(entry->d_name) != dirfd(directory))
            REQUIRE(OBSERVE(close(atoi(entry->d_name))) == 0);
}

static int visit(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    if (place->level == 1)
        use(path + place->base);
    return (void)status, (void)kind, 0;
}

static void walks(void)
{
    glob_t matches;
    REQUIRE(glob("/proc/self/fd/*", 0, NULL, &matches) == 0);
    OBSERVE(matches.gl_pathc);
    prove_ring();
    REQUIRE(nftw("/proc/self/fd", visit, 4, FTW_PHYS) == 0);
    OBSERVE(listed);
    prove_ring();
    FTS *walk = fts_open((char *[]){ "/dev/null", "/proc/self/fd", NULL }, FTS_PHYSICAL, NULL);
    for (FTSENT *entry; (entry = fts_read(walk));)
        if (entry->fts_level == 1)
            use_afterwards(entry->fts_name);
    REQUIRE(fts_close(walk) == 0);
    OBSERVE(listed);
    prove_ring();
}

static void other_directories_keep_such_names(void)
{
    enum { NAMES = 16 };
    char folder[] = "/tmp/listings-XXXXXX", name[16];
    struct rlimit limits;
    struct dirent **entries;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limits) == 0 && mkdtemp(folder) && chdir(folder) == 0);
    int top = limits.rlim_cur < 65536 ? limits.rlim_cur : 65536, count = 0;
    for (int number = top - NAMES; number < top; number++) {
        snprintf(name, sizeof name, "%d", number);
        REQUIRE(symlink("nowhere", name) == 0);
    }
    REQUIRE(scandir(".", &entries, NULL, NULL) == NAMES + 2);
    DIR *directory = opendir(".");
    for (struct dirent *entry; (entry = readdir(directory));)
        count += unlink(entry->d_name) == 0;
    REQUIRE(count == NAMES && rmdir(folder) == 0);
}

const struct scenario scenarios[] = {
    { SCENARIO(each_way), .test = "every_listed_descriptor_can_be_used" },
    { SCENARIO(in_children), .test = "a_child_lists_only_the_programs_descriptors" },
    { SCENARIO(closing_all_that_is_listed), .test = "a_loop_can_close_all_that_is_listed" },
    { SCENARIO(walks), .test = "glob_nftw_and_fts_find_only_the_programs_descriptors" },
    { SCENARIO(other_directories_keep_such_names), .test = "other_directories_keep_entries_with_such_names" },
    { 0 },
};
