"""``two_hosts COUNT DELAY LAUNCHER ...``: runs a launcher on two or more hosts made of namespaces.

Start it in new user, network and host-name namespaces: it is then the first host, and can reach
nothing but the others. Each host's cable is a TUN device, whose packets this process passes on
after DELAY seconds, since not every kernel has netem. Standard error ends with the bytes that the
first host received.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

from pyroute2 import IPRoute

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
MTU = 9000


def address(host):
    return f"10.0.0.{host + 1}"


def new_cable(process):
    """A device in the network of that process, and the file in which its packets come out."""
    file = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH22x", b"cable", IFF_TUN | IFF_NO_PI))
    with IPRoute() as network:
        network.link("set", index=network.link_lookup(ifname="cable")[0], net_ns_pid=process)
    return file


def become(host):
    socket.sethostname(f"host{host}")
    with IPRoute() as network:
        network.link("set", index=network.link_lookup(ifname="lo")[0], state="up")
        (cable,) = network.link_lookup(ifname="cable")
        network.addr("add", index=cable, address=address(host), prefixlen=24)
        network.link("set", index=cable, mtu=MTU, state="up")


def relay(cables, delay):
    by_address = {socket.inet_aton(address(host)): cable for host, cable in enumerate(cables)}
    under_way = deque()
    with suppress(OSError):  # a cable goes with its host
        while True:
            patience = max(0, under_way[0][0] - time.monotonic()) if under_way else None
            for cable in select.select(cables, [], [], patience)[0]:
                packet = os.read(cable, MTU)
                if packet[0] >> 4 == 4 and (target := by_address.get(packet[16:20])):  # IPv4
                    under_way.append((time.monotonic() + delay, target, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])


def placing(launcher, login, count):
    """Its options for putting the ranks on the hosts in turn."""
    hosts = ",".join(map(address, range(count)))
    if "Open MPI" in subprocess.check_output([launcher, "--version"], text=True):
        spread = "--map-by", "node:oversubscribe", "--bind-to", "none"
        return "--mca", "plm_ssh_agent", login, "--host", hosts, *spread
    # UCX looks for cables in /sys, which still shows the real host's.
    network = "-iface", "cable", "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi"
    return "-launcher", "ssh", "-launcher-exec", login, "-hosts", hosts, *network


def launch(count, delay, launcher, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = ["unshare", "--net", "--uts", "--ipc", "sh", "-c", "echo; exec cat"]
    with ExitStack() as stack:
        cables, doors = [], [f'{address(0)}) exec sh -c "$*";;']
        for host in range(1, count):
            process = stack.enter_context(subprocess.Popen(holder, **pipes))
            process.stdout.readline()
            cables.append(new_cable(process.pid))
            enter = f"nsenter --target {process.pid} --net --uts --ipc"
            subprocess.run([*enter.split(), sys.executable, __file__, str(host)], check=True)
            doors.append(f'{address(host)}) exec {enter} sh -c "$*";;')
        cables.insert(0, new_cable(os.getpid()))
        become(0)
        threading.Thread(target=relay, args=(cables, delay), daemon=True).start()
        # It stands for ssh: options, a host, and then a command for the shell there.
        login = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "login"
        login.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
            f"case $host in {' '.join(doors)} esac\nexit 255\n"
        )
        login.chmod(0o700)
        status = subprocess.run([launcher, *placing(launcher, login, count), *arguments]).returncode
        with IPRoute() as network:
            counts = network.link("get", ifname="cable")[0].get_attr("IFLA_STATS64")
        print(counts["rx_bytes"], file=sys.stderr)
    return status


if sys.argv[2:]:
    sys.exit(launch(int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:]))
become(int(sys.argv[1]))
