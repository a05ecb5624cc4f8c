"""Runs rankdeck with what macOS lacks taken away. A stand-in: it cannot show what only a real Mac does."""

import asyncio
import ctypes.util  # noqa: F401 - it chooses its code by the platform when it is imported
import fcntl
import os
import re
import resource
import select
import signal
import socket
import sys
import sysconfig
import time

import psutil

LINUX_ONLY = {
    os: r"sched_(?!yield|get_priority).*|pidfd_.*|P_PIDFD|O_(PATH|TMPFILE|DIRECT|NOATIME|LARGEFILE)"
    r"|posix_f(alloc|adv).*|POSIX_FADV_.*|pipe2|splice|copy_file_range|memfd_create|eventfd.*|\w+xattr|fdatasync|getrandom"
    r"|[gs]etres[ug]id|waitid|setns|unshare",
    socket: r"TCP_(CORK|INFO|KEEPIDLE|QUICKACK|USER_TIMEOUT|CONGESTION|DEFER_ACCEPT|SYNCNT)|AF_(NETLINK|PACKET)"
    r"|SO_(PEERCRED|PASSCRED|BINDTODEVICE|MARK|PRIORITY)|SOCK_(CLOEXEC|NONBLOCK)|MSG_(MORE|ERRQUEUE)",
    signal: r"SIG(RTMIN|RTMAX|PWR|POLL|STKFLT)|pidfd_send_signal|sigtimedwait|sigwaitinfo",
    select: r"epoll|EPOLL.*",
    fcntl: r"F_[GS]ETPIPE_SZ|F_[GS]ETLEASE|F_NOTIFY|FICLONE.*",
    resource: r"prlimit",
    time: r"CLOCK_(BOOTTIME|TAI)",
    psutil: r"sensors_(temperatures|fans)|PROCFS_PATH",
}


class KqueueLikeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(asyncio.selector_events.selectors.PollSelector())

    def add_reader(self, file, *callback):
        if os.isatty(file if isinstance(file, int) else file.fileno()):
            raise OSError(22, "Invalid argument")
        super().add_reader(file, *callback)


class Policy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self):
        return KqueueLikeLoop()


if __name__ == "__main__":
    sysconfig.get_config_vars()
    asyncio.set_event_loop_policy(Policy())
    for module, pattern in LINUX_ONLY.items():
        for name in filter(re.compile(pattern).fullmatch, dir(module)):
            delattr(module, name)
    del os.confstr_names["CS_GNU_LIBC_VERSION"]
    sys.platform = "darwin"
    # urllib would now look for a part of Python that only macOS has.
    sys.modules["_scproxy"] = type(sys)("_scproxy")
    vars(sys.modules["_scproxy"]).update(_get_proxy_settings=dict, _get_proxies=dict)

    from rankdeck.tui.cli import main

    main()
