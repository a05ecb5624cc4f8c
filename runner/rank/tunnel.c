/* Preloaded into launchers and ranks, to decide whom Gloo, NCCL, MPI and torch's store talk to.
 *
 * RANKDECK_ADMIT lists the addresses that may connect to them, with spaces in between.
 * RANKDECK_TUNNEL sends their traffic through the node's relay, whose end is agent/tunnel/local.py. It holds the
 * node's address, one of a block of loopback addresses that belongs to the run.
 *
 * Both are read at each call, as a launcher starts before they are known. While they are unset, calls pass through.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define INTERFACE "rankdeck0"
#define BLOCK_MASK htonl(0xfffffc00)
/* The function of that name which this library stands in front of. */
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

/* A copy of an IPv4 or IPv6 socket address. `port` points into it. */
struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
    in_port_t *port;
};

static bool own_address(in_addr_t *own) {
    const char *text = getenv("RANKDECK_TUNNEL");
    return text && inet_pton(AF_INET, text, own) == 1;
}

/* False unless `fd` is a TCP socket and `address` is an IP address. */
static bool read_endpoint(struct endpoint *copy, int fd, const struct sockaddr *address, socklen_t size) {
    int type;
    socklen_t type_size = sizeof type;
    if (!address || size < sizeof copy->v4 || getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) != 0)
        return false;
    bool is_v6 = address->sa_family == AF_INET6;
    copy->size = is_v6 ? sizeof copy->v6 : sizeof copy->v4;
    if (type != SOCK_STREAM || !(is_v6 || address->sa_family == AF_INET) || size < copy->size)
        return false;
    memcpy(&copy->any, address, copy->size);
    copy->port = is_v6 ? &copy->v6.sin6_port : &copy->v4.sin_port;
    return true;
}

/* torch's store uses IPv6 sockets, where an IPv4 address is written ::ffff:a.b.c.d. */
static in_addr_t get_ipv4(const struct endpoint *endpoint) {
    if (endpoint->any.sa_family == AF_INET)
        return endpoint->v4.sin_addr.s_addr;
    const struct in6_addr *ip = &endpoint->v6.sin6_addr;
    return IN6_IS_ADDR_V4MAPPED(ip) || IN6_IS_ADDR_UNSPECIFIED(ip) ? ip->s6_addr32[3] : INADDR_NONE;
}

static void set_ipv4(struct endpoint *endpoint, in_addr_t ip) {
    if (endpoint->any.sa_family == AF_INET)
        endpoint->v4.sin_addr.s_addr = ip;
    else
        endpoint->v6.sin6_addr = (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), ip}};
}

static bool is_master_port(in_port_t port) {
    const char *master_port = getenv("MASTER_PORT");
    return port && master_port && atoi(master_port) == ntohs(port);
}

/* Whether the code at `caller` lies in a file whose path contains `name`. */
static bool is_in(const void *caller, const char *name) {
    Dl_info code;
    return dladdr(caller, &code) && strstr(code.dli_fname, name);
}

static bool is_on_one_machine(void) {
    const char *admitted = getenv("RANKDECK_ADMIT");
    return admitted && strcmp(admitted, "127.0.0.1") == 0;
}

/* Only an address of this machine can be bound. */
static bool is_this_machine(struct endpoint place) {
    place.v4.sin_port = 0; /* IPv6 has its port in the same place. */
    int fd = socket(place.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool is_bound = REAL(bind)(fd, &place.any, place.size) == 0;
    close(fd);
    return is_bound;
}

/* Has the relay connect to `port` of `peer`, and replaces `port` with the local one that stands for it.
 * If the peer refused, that is 0, which the kernel refuses in turn. False where the peer cannot be reached. */
static bool ask_relay(in_addr_t peer, in_port_t *port) {
    struct sockaddr_un relay = {.sun_family = AF_UNIX};
    int length = snprintf(relay.sun_path + 1, sizeof relay.sun_path - 1, "rankdeck-%s", getenv("RANKDECK_TUNNEL"));
    socklen_t size = (socklen_t)offsetof(struct sockaddr_un, sun_path) + 1 + (socklen_t)length;
    struct {
        in_addr_t peer;
        in_port_t port;
        uint16_t lane;
    } request = {peer, *port, 0};

    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool answered = TEMP_FAILURE_RETRY(REAL(connect)(fd, (struct sockaddr *)&relay, size)) == 0 &&
                    TEMP_FAILURE_RETRY(send(fd, &request, sizeof request, MSG_NOSIGNAL)) == sizeof request &&
                    TEMP_FAILURE_RETRY(recv(fd, port, sizeof *port, MSG_WAITALL)) == sizeof *port;
    close(fd);
    return answered;
}

/* Sends a connection to another node of the run through the relay. Even one that does not block waits a round trip. */
int connect(int fd, const struct sockaddr *address, socklen_t size) {
    in_addr_t own;
    struct endpoint target, source;
    if (!read_endpoint(&target, fd, address, size))
        return REAL(connect)(fd, address, size);
    if (!own_address(&own)) {
        /* `bind` has moved the store to 127.0.0.1, but a script may call it by the machine's name. */
        if (is_on_one_machine() && is_master_port(*target.port) && is_this_machine(target))
            set_ipv4(&target, htonl(INADDR_LOOPBACK));
        return REAL(connect)(fd, &target.any, target.size);
    }
    in_addr_t peer = get_ipv4(&target);
    if ((peer & BLOCK_MASK) != (own & BLOCK_MASK))
        return REAL(connect)(fd, address, size);

    /* A repeated call only asks how the first is getting on, and must not open a second connection. */
    struct tcp_info info;
    socklen_t info_size = sizeof info;
    bool is_repeat = getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0 && info.tcpi_state != TCP_CLOSE;
    if (peer != own && !is_repeat && !ask_relay(peer, target.port)) {
        errno = EHOSTUNREACH;
        return -1;
    }
    /* The source would be 127.0.0.1, which mirrored WSL2 sends through Windows. A bound socket stays as it is. */
    read_endpoint(&source, fd, address, size);
    set_ipv4(&source, own);
    *source.port = 0;
    REAL(bind)(fd, &source.any, source.size);
    return REAL(connect)(fd, &target.any, target.size);
}

/* Keeps torch's store, which asks for every address, on loopback where no other machine needs to reach it. */
int bind(int fd, const struct sockaddr *address, socklen_t size) {
    const void *caller = __builtin_return_address(0);
    in_addr_t own = htonl(INADDR_LOOPBACK);
    struct endpoint place;
    if (!read_endpoint(&place, fd, address, size) || get_ipv4(&place) != INADDR_ANY)
        return REAL(bind)(fd, address, size);
    /* conda's torch leaves the listening to a libuv of its own. */
    if (own_address(&own) ? is_master_port(*place.port) || is_in(caller, "/libtorch") || is_in(caller, "/libuv.so")
                          : is_master_port(*place.port) && is_on_one_machine())
        set_ipv4(&place, own);
    return REAL(bind)(fd, &place.any, place.size);
}

/* Writes the IP address as Python does, an IPv4 one in its plain form. */
static void write_address(const struct endpoint *endpoint, char text[INET6_ADDRSTRLEN]) {
    in_addr_t ip = get_ipv4(endpoint);
    if (ip != INADDR_NONE)
        inet_ntop(AF_INET, &ip, text, INET6_ADDRSTRLEN);
    else
        inet_ntop(AF_INET6, &endpoint->v6.sin6_addr, text, INET6_ADDRSTRLEN);
}

static bool is_admitted(const char *address) {
    const char *list = getenv("RANKDECK_ADMIT");
    size_t length = strlen(address);
    for (const char *at = list; at && (at = strstr(at, address)); at++)
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return !list || strncmp(address, "127.", 4) == 0 || strcmp(address, "::1") == 0;
}

/* Whether a listener is the store's, Gloo's, NCCL's or Open MPI's, and not a server of the script's own. */
static bool is_for_training(in_port_t port, const void *caller) {
    static const char *const libraries[] = {"/libtorch", "/libgloo", "/libnccl",  "/libmpi.",
                                            "/mca_",     "/libopen-", "/libprrte", NULL};
    for (const char *const *name = libraries; *name; name++)
        if (is_in(caller, *name))
            return true;
    /* conda's store calls from libuv, which others use too, but in a thread of this name. */
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    return is_master_port(port) || strncmp(thread, "pt_tcpstore", 11) == 0;
}

/* Whether the connection `fd` must be refused. The first refusal of a process is printed. */
static bool is_refused(int fd, const void *caller) {
    static bool has_told;
    struct sockaddr_storage far, near;
    socklen_t near_size = sizeof near;
    struct endpoint from, to;
    char peer[INET6_ADDRSTRLEN], own[INET6_ADDRSTRLEN];
    if (getsockname(fd, (struct sockaddr *)&near, &near_size) != 0 ||
        !read_endpoint(&to, fd, (struct sockaddr *)&near, near_size))
        return false;
    /* Unlike getpeername, this also answers once the peer has reset the connection. It wants the exact size. */
    socklen_t far_size = to.size;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &far, &far_size) != 0 ||
        !read_endpoint(&from, fd, (struct sockaddr *)&far, far_size))
        return is_for_training(*to.port, caller);
    write_address(&from, peer);
    write_address(&to, own);
    if (is_admitted(peer) || strcmp(peer, own) == 0 || !is_for_training(*to.port, caller))
        return false;
    if (!has_told)
        dprintf(STDERR_FILENO, "rankdeck: refused a connection from %s, which is not a node of this run. "
                               "To let it in, name it in the job's `env` as RANKDECK_ADMIT.\n", peer);
    return has_told = true;
}

/* Accepts the next connection that is not refused. Without privileges, the kernel cannot be asked to filter them. */
static int accept_admitted(int listener, struct sockaddr *address, socklen_t *size, int flags, const void *caller) {
    socklen_t room = size ? *size : 0;
    for (;;) {
        int fd = REAL(accept4)(listener, address, size, flags);
        if (fd < 0 || !is_refused(fd, caller))
            return fd;
        /* This resets the connection, and discards what has arrived on it. */
        REAL(connect)(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
        /* Without libuv, the store has one thread that must not wait here. It takes this for a client that left. */
        if (!(fcntl(listener, F_GETFL) & O_NONBLOCK) && is_in(caller, "/libtorch_cpu"))
            return fd;
        close(fd);
        if (size)
            *size = room;
    }
}

int accept(int listener, struct sockaddr *address, socklen_t *size) {
    return accept_admitted(listener, address, size, 0, __builtin_return_address(0));
}

int accept4(int listener, struct sockaddr *address, socklen_t *size, int flags) {
    return accept_admitted(listener, address, size, flags, __builtin_return_address(0));
}

struct interface {
    struct ifaddrs entry;
    struct sockaddr_in address, netmask;
    char name[sizeof INTERFACE];
};

/* Adds an interface with the node's address to the end of the list, for Gloo and NCCL to choose by name. */
int getifaddrs(struct ifaddrs **list) {
    in_addr_t own;
    int status = REAL(getifaddrs)(list);
    if (status != 0 || !own_address(&own))
        return status;
    struct interface *added = malloc(sizeof *added);
    if (!added) {
        REAL(freeifaddrs)(*list);
        errno = ENOMEM;
        return -1;
    }
    *added = (struct interface){
        .entry = {.ifa_name = added->name,
                  .ifa_flags = IFF_UP | IFF_RUNNING,
                  .ifa_addr = (struct sockaddr *)&added->address,
                  .ifa_netmask = (struct sockaddr *)&added->netmask},
        .address = {.sin_family = AF_INET, .sin_addr = {own}},
        .netmask = {.sin_family = AF_INET, .sin_addr = {BLOCK_MASK}},
        .name = INTERFACE,
    };
    while (*list)
        list = &(*list)->ifa_next;
    *list = &added->entry;
    return 0;
}

void freeifaddrs(struct ifaddrs *list) {
    struct ifaddrs **last = &list;
    while (*last && (*last)->ifa_next)
        last = &(*last)->ifa_next;
    bool is_added = *last && (char *)*last + offsetof(struct interface, name) == (*last)->ifa_name &&
                    strcmp((*last)->ifa_name, INTERFACE) == 0;
    if (is_added) {
        free(*last);
        *last = NULL;
    }
    REAL(freeifaddrs)(list);
}
