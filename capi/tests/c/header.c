/* Prints the header's constants. It is C and C++, and takes librdmacm's header first if told to. */
#ifdef AFTER_LIBRDMACM
#include <rdma/rsocket.h>
#endif
#include <rsocket.h>
/* The other order must compile too. */
#include <rdma/rsocket.h>
#include <stdio.h>

int main(void) {
    printf("%d %d %d %d %d %d\n", SOL_RDMA, RDMA_SQSIZE, RDMA_RQSIZE, RDMA_INLINE, RDMA_IOMAPSIZE,
           RDMA_ROUTE);
    return rclose(repoll_create(0));
}
