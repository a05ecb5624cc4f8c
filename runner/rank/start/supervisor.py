"""Stands between the launcher and one rank. It tells the keeper how the rank ended, and the launcher nothing.

Told of an exit, torchrun would kill the node's other ranks after its own 30 s, or wait 300 s at its exit
barrier, and mpirun would end the job at once. The keeper owns those deadlines.
"""

import os
import sys
import time

if __name__ == "__main__":
    rank, events = map(int, sys.argv[1:3])
    status = os.waitpid(rank, 0)[1]
    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    os.write(events, b'\n{"event": "exit", "code": %d, "at": %f}\n' % (code, time.clock_gettime(time.CLOCK_BOOTTIME)))
    while True:
        time.sleep(3600)
