"""The asyncio mirror, in a process that has loaded and run numpy's native libraries."""

import mirror
import numpy

# Large enough for OpenBLAS to use its threads.
matrix = numpy.random.default_rng(1).random((256, 256))
assert numpy.allclose(matrix @ numpy.linalg.inv(matrix), numpy.identity(256))
mirror.main()
