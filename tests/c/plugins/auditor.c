/* An auditing library, which the loader gives a namespace and a libc of its own. */
#include <unistd.h>

unsigned la_version(unsigned version)
{
    return getpid() > 0 ? version : 0;
}
