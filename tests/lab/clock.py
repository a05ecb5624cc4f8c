"""A wrong date for one host. Time namespaces cannot shift it, so a preloaded library does."""

import subprocess

SOURCE = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += OFFSET;
    return status;
}
"""


def shift_clock(host, seconds):
    """From now on, SSH logins to `host` read a date that is `seconds` ahead."""
    compiler = ["cc", "-shared", "-fPIC", f"-DOFFSET={seconds}", "-xc", "-", "-o", host.home / "clock.so"]
    subprocess.run(compiler, input=SOURCE, text=True, check=True)
    host.write(".ssh/environment", "LD_PRELOAD=/home/ops/clock.so\n")
