/* Reads lists of steps, runs them and answers. */
#include "peer.h"
#include <inttypes.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { LONGEST_LINE = 1024 };

int connection = -1;
uint64_t sent, received;
char **words;

static volatile uint64_t *ledger;
static jmp_buf next_list;
static const char *step_name;
static char reported[LONGEST_LINE];

const char *next_word(void)
{
    if (!*words)
        fail("missing-argument");
    return *words++;
}

uint64_t next_number(void)
{
    return strtoull(next_word(), NULL, 0);
}

void report(uint64_t number)
{
    size_t used = strlen(reported);
    snprintf(reported + used, sizeof reported - used, " %" PRIu64, number);
}

void update_ledger(void)
{
    if (ledger) {
        ledger[0] = sent;
        ledger[1] = received;
    }
}

/* A fork takes every lock of the library's, and hands the connection back. */
static void fork_on_request(int signal)
{
    int before = errno;
    pid_t child = fork();
    if (!child)
        _exit(0);
    ledger[2] += waitpid(child, NULL, 0) == child && signal == SIGWINCH;
    errno = before;
}

static void open_ledger(const char *path)
{
    int file = open(path, O_RDWR);
    ledger = mmap(NULL, 3 * sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (ledger == MAP_FAILED) {
        perror(path);
        exit(1);
    }
    close(file);
    signal(SIGWINCH, fork_on_request);
}

void fail(const char *cause)
{
    printf("> failed %s in %s, having sent %" PRIu64 " and received %" PRIu64 "\n", cause, step_name, sent,
           received);
    longjmp(next_list, 1);
}

long checked(long result)
{
    if (result < 0)
        fail(strerrorname_np(errno));
    return result;
}

static const struct step *find_step(void)
{
    const struct step *lists[] = { connect_steps, transfer_steps, process_steps, ending_steps };
    for (size_t list = 0; list < sizeof lists / sizeof *lists; list++)
        for (const struct step *step = lists[list]; step->name; step++)
            if (strcmp(step->name, step_name) == 0)
                return step;
    fail("unknown-step");
}

static void run_list(char **list)
{
    words = list;
    reported[0] = 0;
    if (setjmp(next_list))
        return;
    while (*words) {
        step_name = next_word();
        find_step()->run();
    }
    printf("> ok%s\n", reported);
}

int main(int count, char **arguments)
{
    static char line[LONGEST_LINE], *list[LONGEST_LINE];
    signal(SIGPIPE, SIG_IGN);
    /* No later line may be left in a buffer that fork would copy or exec would lose. */
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (getenv("LEDGER"))
        open_ledger(getenv("LEDGER"));
    if (count > 1)
        run_list(arguments + 1);
    while (fgets(line, sizeof line, stdin)) {
        char **word = list;
        for (*word = strtok(line, " \n"); *word; *word = strtok(NULL, " \n"))
            word++;
        run_list(list);
    }
    return 0;
}
