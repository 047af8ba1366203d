"""For the processes that tests start, which would spend seconds collecting garbage among torch's objects."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
