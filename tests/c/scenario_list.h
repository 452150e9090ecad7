/* How a C program declares its scenarios, lists them for the tests, and finds the one to run. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct scenario {
    /* The argument that makes the program run this scenario. */
    const char *name;
    void (*run)(void);
    /* The name of its differential test, or null if another suite runs the scenario. */
    const char *test;
    /* The options of src/scenario.rs. */
    bool nic_sample, native, c_api;
    const char *not_on_nic;
};

#define SCENARIO(function) .name = #function, .run = function

/* Each file's list, which ends with an empty entry. */
extern const struct scenario scenarios[];

/* Prints the lines that `Scenario::parse` reads, and exits without running a scenario's destructors. */
static void list_scenarios(void)
{
    for (const struct scenario *scenario = scenarios; scenario->name; scenario++) {
        if (!scenario->test)
            continue;
        printf("%s\t%s", scenario->test, scenario->name);
        if (scenario->nic_sample)
            printf("\tnic_sample");
        if (scenario->native)
            printf("\tnative");
        if (scenario->c_api)
            printf("\tc_api");
        if (scenario->not_on_nic)
            printf("\tnot_on_nic=%s", scenario->not_on_nic);
        putchar('\n');
    }
    _exit(fflush(stdout) != 0);
}

/* Returns null if there is no such scenario, and never for `--list`. */
static const struct scenario *find_scenario(const char *name)
{
    if (strcmp(name, "--list") == 0)
        list_scenarios();
    for (const struct scenario *scenario = scenarios; scenario->name; scenario++)
        if (strcmp(scenario->name, name) == 0)
            return scenario;
    return NULL;
}
