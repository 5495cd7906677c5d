"""Two virtual machines on one cable, with no other network. QEMU emulates them without KVM."""

import base64
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.shipping.debian import DEBIAN, chroot, run

PATIENCE = 600
"""Seconds. Emulation is ten to twenty times slower than the host, and the host may be busy."""
_READY = "-- the shell is ready --"
_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rootwait rw init=/lib/systemd/systemd console=ttyS0 quiet no_timer_check "
    # QEMU translates code anew for each address at which it runs, so fix the addresses.
    "norandmaps nokaslr mitigations=off init_on_alloc=0 cryptomgr.notests "
    f"systemd.default_timeout_start_sec={PATIENCE} systemd.getty_auto=no "
    "systemd.journald.forward_to_console"
)

# There is no udev or network manager, as each would add to the time of a boot.
_NETWORK = """\
[Unit]
Before=network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=modprobe -a virtio_pci virtio_net
ExecStart=ip address add ${ADDRESS}/24 dev eth0
ExecStart=ip link set eth0 up
[Install]
WantedBy=multi-user.target
"""
_SHELL_UNIT = """\
[Unit]
After=test-network.service ssh.service
[Service]
User=root
ExecStart=bash /root/shell
[Install]
WantedBy=multi-user.target
"""
# One shell for all scripts, so that variables and jobs last. Each script is a line of base64.
_SHELL = f"""\
exec 3<>/dev/ttyS1 >&3 2>&3
stty raw -echo clocal <&3
set -eu -o pipefail
trap 'echo; echo "{_READY} and has failed: $BASH_COMMAND"' ERR
while echo && echo '{_READY}' && read -r -u 3 line; do
    eval "$(base64 -d <<< "$line")" 3<&-
done
"""
# Both machines have the same disk, so one key lets each log in to the other.
_ACCESS = """
systemctl enable test-network test-shell
systemctl mask getty.target timers.target e2scrub_reap ldconfig systemd-logind
ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
echo "* $(cat /etc/ssh/ssh_host_ed25519_key.pub)" > /root/.ssh/known_hosts
"""


def make_disk(tree, disk):
    """Make a disk from a copy of the tree `machine`."""
    (tree / "etc/systemd/system/test-network.service").write_text(_NETWORK)
    (tree / "etc/systemd/system/test-shell.service").write_text(_SHELL_UNIT)
    (tree / "root/shell").write_text(_SHELL)
    (tree / "root/.ssh").mkdir(exist_ok=True)
    chroot(tree, _ACCESS)
    run("mke2fs", "-q", "-t", "ext4", "-d", tree, disk, "2G")


class Machine:
    def __init__(self, port, console):
        port.settimeout(PATIENCE)
        self._port = port
        self._lines = port.makefile(errors="replace")
        self._console = console

    def __call__(self, script):
        """Run a script in root's shell, and return what it prints. Each command must succeed."""
        self._port.sendall(base64.b64encode(script.encode()) + b"\n")
        output = self.ready()
        print(f"{time.strftime('%X')} {self._console.stem}$ {script}\n{output}")
        return output

    def ready(self):
        output = ""
        try:
            for line in self._lines:
                if line == f"{_READY}\n":
                    return output.strip()
                output += line
                if line.startswith(_READY):
                    break
        except TimeoutError:
            output += f"\nNo answer in {PATIENCE} s."
        raise AssertionError(f"{output}\nConsole:\n{self._console.read_text(errors='replace')}")

    def until(self, condition):
        """Wait for a command to succeed. The pause leaves the one CPU to what is waited for."""
        return self(f"until {condition}; do sleep 1; done")

    def reboot(self):
        """Return once the next boot's shell is ready."""
        self("exec systemctl --no-block start reboot.target")


@contextmanager
def booted(disk, addresses):
    """Yield the two machines by name. What they write does not reach the disk."""
    with ExitStack() as stack:
        machines = {
            name: stack.enter_context(_machine(disk, name, address, cable))
            for (name, address), cable in zip(addresses.items(), socket.socketpair(), strict=True)
        }
        for machine in machines.values():
            machine.ready()
        yield machines


@contextmanager
def _machine(disk, name, address, cable):
    ours, theirs = socket.socketpair()
    console = disk.with_name(f"{name}.console")
    kernel_options = f"{_KERNEL_OPTIONS} systemd.hostname={name} systemd.setenv=ADDRESS={address}"
    argv = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "qemu64,+rdrand", "-smp", "1", "-m", "1G"),
        *("-nodefaults", "-display", "none"),
        *("-kernel", DEBIAN / "vmlinuz", "-append", kernel_options),
        *("-drive", f"id=disk,if=none,format=raw,snapshot=on,file={disk}"),
        *("-device", "nvme,drive=disk,serial=disk"),
        *("-netdev", f"socket,id=cable,fd={cable.fileno()}"),
        *("-device", f"virtio-net-pci,netdev=cable,mac=02:00:00:00:00:0{address[-1]}"),
        *("-serial", f"file:{console}"),
        *("-chardev", f"socket,id=shell,fd={theirs.fileno()}", "-serial", "chardev:shell"),
    ]
    with cable, theirs:
        qemu = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, pass_fds=[cable.fileno(), theirs.fileno()]
        )
    with qemu, ours:
        try:
            yield Machine(ours, console)
        finally:
            qemu.kill()
