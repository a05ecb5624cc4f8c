"""Real Podman on test hosts."""

import json
import subprocess


def give_podman(lab, host):
    """Podman for root, with an image that borrows the host's /usr and this venv, so that nothing is pulled."""
    borrowed = sorted({"/usr", "/etc/alternatives", *lab.exposed})
    volumes = json.dumps([f"{path}:{path}:ro" for path in borrowed])
    settings = f"""
        [containers]
        cgroups = "disabled"
        default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
        volumes = {volumes}
        [engine]
        runtime = "crun"
        events_logger = "none"
        cgroup_manager = "cgroupfs"
    """
    script = """
        mount -t cgroup2 none /sys/fs/cgroup
        mount -t tmpfs tmpfs /etc/containers
        mount -t tmpfs tmpfs /var/lib
        cat > /etc/containers/containers.conf
        printf '[storage]\\ndriver="vfs"\\ngraphroot="/var/lib/c"\\nrunroot="/run/c"' > /etc/containers/storage.conf
        echo '{"default": [{"type": "insecureAcceptAnything"}]}' > /etc/containers/policy.json
        mkdir -p /tmp/image/usr /tmp/image/etc /tmp/image/tmp && cd /tmp/image
        for name in bin lib lib64 sbin; do ln -s usr/$name $name; done
        echo inside > marker
        tar c . | TMPDIR=/tmp podman import - localhost/trainer
    """
    host.root("sh", "-ec", script, input=settings)
    # Rootless Podman needs user namespaces with id maps, which test hosts lack; log in as root instead.
    passwd = host.etc / "passwd"
    passwd.write_text(passwd.read_text().replace("4242:4242", "0:0"))
    _hand_home_to_root(host)


def _hand_home_to_root(host):
    subprocess.run(["chown", "-R", "0:0", host.home], check=True)


def write(host, *details):
    """As `host.write`, whose owner sshd would no longer accept."""
    host.write(*details)
    _hand_home_to_root(host)


def containers(host):
    return host.root("podman", "ps", "--all", "--quiet", "--filter=label=rankdeck.keeper").stdout.split()
