"""Network faults for the test hosts, and ways to look at them."""

import contextlib
import dataclasses

from rankdeck.runner.config import load_config
from rankdeck.runner.network.check import check_network
from rankdeck.runner.nodes.cluster import Cluster

FIREWALLD_REJECT = "reject with icmpx admin-prohibited"
RESET = "meta l4proto tcp reject with tcp reset"


def configure(lab, more="", files=None, nodes=None, **node_lines):
    names = nodes or [host.name for host in lab.hosts]
    text = "".join(f"[nodes.{name}]\n{node_lines.get(name, '')}\n" for name in names)
    project = lab.project({"cluster.toml": f'[defaults]\npython = "{lab.python}"\n{text}{more}', **(files or {})})
    return load_config(project / "cluster.toml")


@contextlib.asynccontextmanager
async def connected(lab, config=None, wsl=()):
    """The nodes in `wsl` pass for WSL2, which a kernel's name alone decides."""
    with lab.as_operator():
        async with Cluster(config or configure(lab)) as cluster:
            await cluster.await_first_contact()
            real = cluster.machine
            cluster.machine = lambda node: dataclasses.replace(real(node), wsl=node in wsl)
            yield cluster


async def check(lab, port=None, thorough=False, wsl=(), **settings):
    async with connected(lab, configure(lab, **settings), wsl) as cluster:
        return await check_network(cluster, list(cluster.nodes), port, thorough=thorough)


def faults(report):
    return [(found.id, found.node, found.severity) for found in report.findings]


def failing(report):
    return {(link.source, link.target): link.word for link in report.links if not link.ok}


def ip(place, *commands):
    """`place` is a host, or the lab for its switch."""
    run = place.switch if hasattr(place, "switch") else place.network.run
    run("ip", "-batch", "-", input="\n".join(commands) + "\n")


def shut(host, verdict="drop", allowed="22, 29500", hook="input"):
    """A firewall as the guides leave it, in a table and chain whose names nobody could guess."""
    host.firewall(
        f"""table inet home_wall {{
            chain guard {{
                type filter hook {hook} priority 0;
                {"iif" if hook == "input" else "oif"} lo accept
                ct state established,related accept
                meta l4proto {{ icmp, ipv6-icmp }} accept
                tcp dport {{ {allowed} }} accept
                {verdict}
            }}
        }}"""
    )


def shut_port(host, port, verdict=RESET):
    host.firewall(f"table inet t {{ chain c {{ type filter hook input priority 0; tcp dport {port} {verdict}; }}; }}")


def dead_end(host, name, address):
    """An interface that is up and leads nowhere."""
    far = f"{name}-x"
    ip(host, f"link add {name} type veth peer name {far}", f"address add {address} dev {name}")
    ip(host, f"link set {far} up", f"link set {name} up")


def plug(lab, host, name, address, bridge="br0"):
    """Another network card, on that bridge of the switch."""
    port = f"{name[:8]}-{host.name}"
    lab.switch("ip", "link", "add", bridge, "type", "bridge", check=False)
    ip(lab, f"link add {port} type veth peer name {name} netns {host.network.path}")
    ip(lab, f"link set {bridge} up", f"link set {port} master {bridge} up")
    ip(host, f"address add {address} dev {name}{' nodad' * (':' in address)}", f"link set {name} up")


def move(lab, host, address, port=22):
    """Tell the operator's ssh where the host now answers."""
    ssh = lab.operator.home / ".ssh"
    alias = f"Host {host.name}\n  HostName {address}\n  Port {port}\n  HostKeyAlias {host.address}\n"
    (ssh / "config").write_text(alias + (ssh / "config").read_text())
    with open(ssh / "known_hosts", "a") as known:
        known.write(f"[{host.address}]:{port} {host.host_key}\n")


def ipv6_only(lab, hosts):
    """Every host gets an IPv6 address, and `hosts` lose their IPv4 one."""
    for host in (lab.operator, *lab.hosts):
        address = f"fd77::{host.address.rpartition('.')[2]}"
        ip(host, f"address add {address}/64 dev eth0 nodad")
        if host in hosts:
            ip(host, f"address del {host.address}/24 dev eth0")
            move(lab, host, address)


def hide_behind(lab, host, router, network):
    """Put `host` at `network`.2 behind `router`, which forwards only SSH and the rendezvous port."""
    ip(host, "link del eth0")
    ip(router, f"link add inner type veth peer name eth0 netns {host.network.path}")
    ip(router, f"address add {network}.1/20 dev inner", "link set inner up")
    ip(host, f"address add {network}.2/20 dev eth0", "link set eth0 up", f"route add default via {network}.1")
    router.network.run("sysctl", "-w", "net.ipv4.ip_forward=1")
    router.firewall(
        f"""table ip nat {{
            chain inward {{
                type nat hook prerouting priority -100;
                iif eth0 tcp dport 2222 dnat to {network}.2:22
                iif eth0 tcp dport 29500 dnat to {network}.2
            }}
            chain outward {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}
        }}"""
    )
    move(lab, host, router.address, 2222)


def narrow(lab, host, size=1300):
    """The switch silently drops larger packets to and from the host, except those of SSH."""
    rules = "".join(f"{way} {host.port} meta length > {size} drop; " for way in ("iifname", "oifname"))
    spare_ssh = "tcp sport 22 accept; tcp dport 22 accept;"
    chain = f"chain c {{ type filter hook forward priority 0; {spare_ssh} {rules} }}"
    lab.switch("nft", "-f", "-", input=f"table bridge narrow {{ {chain}; }}")
    for each in lab.hosts:
        # Otherwise the switch sees merged packets, far larger than any on a wire.
        ip(each, "link set eth0 gso_max_segs 1")


def paste(host, fix):
    """Run a printed fix in a shell on the host. It is root already, so `sudo` only passes the command on."""
    host.root("bash", "-e", "-o", "pipefail", "-c", f'sudo() {{ "$@"; }}\n{fix}')


def enable_ufw(host):
    """With the host's own copy of ufw's settings, so that the machine's stay as they are."""
    host.root(
        "sh",
        "-ec",
        """cp -a /etc/ufw /run/ufw-etc && mount --bind /run/ufw-etc /etc/ufw
        grep -v '^IPT_' /etc/default/ufw >/run/ufw-default && mount --bind /run/ufw-default /etc/default/ufw
        sed -i 's/^LOGLEVEL=.*/LOGLEVEL=off/' /etc/ufw/ufw.conf
        ufw allow 22/tcp && ufw allow 29500/tcp && ufw deny 40000:50000/tcp && ufw --force enable""",
    )


def listening_ports(host):
    lines = host.network.run("ss", "-Hltn").stdout.splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in lines}


def operator_only(lab, host):
    """A firewall that lets nothing in but the operator's SSH."""
    host.firewall(
        f"""table inet wall {{ chain input {{
            type filter hook input priority 0; policy drop;
            iif lo accept; ct state established,related accept; ip saddr {lab.operator.address} tcp dport 22 accept
        }}; }}"""
    )


def keep_apart(lab, *pairs):
    """The switch passes nothing between the two hosts of each pair."""
    ways = [(a, b) for pair in pairs for a, b in (pair, pair[::-1])]
    rules = "".join(f"iifname {a.port} oifname {b.port} drop; " for a, b in ways)
    chain = f"chain c {{ type filter hook forward priority 0; {rules} }}"
    lab.switch("nft", "-f", "-", input=f"table bridge apart {{ {chain}; }}")


def authorized_keys(*hosts):
    return [(host.home / ".ssh/authorized_keys").read_bytes() for host in hosts]
