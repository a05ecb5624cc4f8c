/* Preloaded into the ranks of a tunnelled run, so that Gloo, NCCL and torch's store talk through the node's relay.
 *
 * RANKDECK_TUNNEL holds the node's address: one of a block of loopback addresses that belongs to the run. It is read
 * at each call, as a launcher starts before it is known. While it is unset or empty, every call passes through.
 * agent/tunnel/local.py is the other end of `ask_relay`.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    if (!own_address(&own) || !read_endpoint(&target, fd, address, size))
        return REAL(connect)(fd, address, size);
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

static bool is_store(in_port_t port, const void *caller) {
    const char *master_port = getenv("MASTER_PORT");
    if (port && master_port && atoi(master_port) == ntohs(port))
        return true;
    /* conda's torch leaves the listening to a libuv of its own. */
    Dl_info code;
    return dladdr(caller, &code) && (strstr(code.dli_fname, "/libtorch") || strstr(code.dli_fname, "/libuv.so"));
}

/* Keeps torch's store, which asks for every address, off the LAN. The script's own servers are left alone. */
int bind(int fd, const struct sockaddr *address, socklen_t size) {
    in_addr_t own;
    struct endpoint place;
    if (!own_address(&own) || !read_endpoint(&place, fd, address, size) || get_ipv4(&place) != INADDR_ANY ||
        !is_store(*place.port, __builtin_return_address(0)))
        return REAL(bind)(fd, address, size);
    set_ipv4(&place, own);
    return REAL(bind)(fd, &place.any, place.size);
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
